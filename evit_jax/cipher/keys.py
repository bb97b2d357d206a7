"""The owner's key, the keys derived from it, and the files that hold them."""

import getpass
import hashlib
import json
import os
import secrets
import sys
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from evit_base.errors import EvitError
from evit_base.outputs import check_output, sync_folder
from evit_jax.jpeg.header import Header

KEY_FILE_VERSION = 1
PASSPHRASE_VARIABLE = "EVIT_PASSPHRASE"
MAX_KEY_FILE_BYTES = 256 << 20
# scrypt needs 2**cost KiB. The ceiling keeps a damaged file from asking for more than 1 GiB.
SCRYPT_COST, MAX_SCRYPT_COST = 17, 20
# Every AEAD key seals one message only.
ZERO_NONCE = bytes(12)


class WrongKeyError(EvitError):
    """The key at hand does not open this cipher file."""


def keyed_hash(key: bytes, *parts: bytes) -> bytes:
    """Keyed BLAKE2b-256 of the parts, each after its length."""
    state = hashlib.blake2b(key=key, digest_size=32)
    for part in parts:
        state.update(len(part).to_bytes(8))
        state.update(part)
    return state.digest()


def subkey(key: bytes, label: str) -> bytes:
    """The key for one use of `key`."""
    return hashlib.blake2b(f"evit/1/{label}".encode(), key=key, digest_size=32).digest()


def canonical(text: str) -> bytes:
    """A path or label as it is hashed, so that macOS and Linux agree about accents."""
    return unicodedata.normalize("NFC", text).encode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class OwnerKey:
    """The one secret from which every other key derives."""

    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(32))

    @cached_property
    def fingerprint(self) -> bytes:
        """Public. It tells a wrong key from a damaged file."""
        return subkey(self.secret, "fingerprint")[:8]

    def hash(self, use: str, *parts: bytes) -> bytes:
        """The keyed hash of `parts` under the subkey for `use`."""
        return keyed_hash(subkey(self.secret, use), *parts)

    def image_key(self, header: Header) -> bytes:
        if header.fingerprint != self.fingerprint:
            raise WrongKeyError(
                f"wrong key: encrypted under key {header.fingerprint.hex()}, "
                f"not {self.fingerprint.hex()}; pass that key's file as --key"
            )
        return self.hash("image", header.nonce)


@dataclass(frozen=True)
class SharedKeys:
    """The keys of chosen images, by nonce. They open nothing else."""

    keys: Mapping[bytes, bytes] = field(repr=False)

    def image_key(self, header: Header) -> bytes:
        if header.nonce not in self.keys:
            raise WrongKeyError("not among the images shared with you: ask the owner to share it")
        return self.keys[header.nonce]


Key = OwnerKey | SharedKeys


def ask_passphrase(*, confirm: bool = False, prompt: str = "Passphrase: ") -> str:
    """The passphrase in the environment, or else one typed at the terminal."""
    passphrase = os.environ.get(PASSPHRASE_VARIABLE)
    if passphrase is None:
        if not sys.stdin.isatty():
            raise EvitError(f"a passphrase is needed and there is no terminal: set {PASSPHRASE_VARIABLE}")
        try:
            passphrase = getpass.getpass(prompt)
            if confirm and getpass.getpass("Once more: ") != passphrase:
                raise EvitError("the two passphrases differ: try again")
        except EOFError:
            passphrase = ""
    if not passphrase:
        raise EvitError("the passphrase is empty: give one")
    return passphrase


def _wrapper(passphrase: str, salt: bytes, cost: int) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(Scrypt(salt, length=32, n=1 << cost, r=8, p=1).derive(canonical(passphrase)))


def check_new(path: Path) -> None:
    """Raises if there is anything at `path`, or no file can be made there."""
    if os.path.lexists(path):
        raise EvitError(f"{path} already exists, and a key file is never overwritten: choose another name")
    check_output(path)


def save_key(key: Key, path: str | Path, passphrase: str | None = None) -> None:
    """Writes a new file that only its owner can read, wrapped under `passphrase` if there is one."""
    path = Path(path)
    check_new(path)
    if isinstance(key, OwnerKey):
        kind, payload = "evit-key", key.secret
    else:
        kind, payload = "evit-share", b"".join(nonce + key.keys[nonce] for nonce in sorted(key.keys))
    content: dict[str, Any] = {"format": kind, "version": KEY_FILE_VERSION}
    if passphrase is None:
        content |= {"secret": payload.hex(), "check": hashlib.sha256(payload).hexdigest()[:8]}
    else:
        salt = secrets.token_bytes(16)
        wrapped = _wrapper(passphrase, salt, SCRYPT_COST).encrypt(ZERO_NONCE, payload, kind.encode())
        content |= {"salt": salt.hex(), "cost": SCRYPT_COST, "wrapped": wrapped.hex()}
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not written aside and renamed: a rename would replace a key that appeared meanwhile.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(json.dumps(content, indent=2) + "\n")
            file.flush()
            os.fsync(descriptor)
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError):
            cause = f"{error.strerror}: make room, or choose another disk"
            raise OSError(error.errno, cause, str(path)) from None
        raise
    sync_folder(path.parent)


def generate_key(path: str | Path, passphrase: str | None = None) -> OwnerKey:
    """Makes an owner's key and saves it as `save_key` does."""
    key = OwnerKey.generate()
    save_key(key, path, passphrase)
    return key


def _payload(content: dict[str, Any], passphrase: str | None, name: str) -> bytes:
    if "wrapped" not in content:
        payload = bytes.fromhex(content["secret"])
        if hashlib.sha256(payload).hexdigest()[:8] != content["check"]:
            raise ValueError("check")
        return payload
    salt, cost, wrapped = bytes.fromhex(content["salt"]), content["cost"], bytes.fromhex(content["wrapped"])
    if cost not in range(1, MAX_SCRYPT_COST + 1):
        raise ValueError("cost")
    if passphrase is None:
        passphrase = ask_passphrase(prompt=f"Passphrase of {name}: ")
    wrapper = _wrapper(passphrase, salt, cost)
    try:
        return wrapper.decrypt(ZERO_NONCE, wrapped, content["format"].encode())
    except InvalidTag:
        raise EvitError("wrong passphrase, or a damaged key file: try again") from None


def _parse_key(text: bytes, passphrase: str | None, name: str) -> Key:
    content = json.loads(text)
    if content["format"] not in ("evit-key", "evit-share") or content["version"] < 1:
        raise ValueError("format")
    if content["version"] > KEY_FILE_VERSION:
        raise EvitError(f"key file version {content['version']} is newer than this program: upgrade evit-jax")
    payload = _payload(content, passphrase, name)
    if content["format"] == "evit-key" and len(payload) == 32:
        return OwnerKey(payload)
    if content["format"] == "evit-share" and len(payload) % 64 == 0:
        return SharedKeys({payload[n : n + 32]: payload[n + 32 : n + 64] for n in range(0, len(payload), 64)})
    raise ValueError("length")


def load_key(path: str | Path, passphrase: str | None = None) -> Key:
    """Reads an owner's key or a share file. If it is wrapped, the passphrase defaults to `ask_passphrase`."""
    try:
        with open(path, "rb") as file:
            return _parse_key(file.read(MAX_KEY_FILE_BYTES), passphrase, str(path))
    except FileNotFoundError:
        raise EvitError(f"{path}: no such key file; check the path, or make one with evit keygen") from None
    except EvitError as error:
        raise EvitError(f"{path}: {error}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise EvitError(f"{path}: not a key file, or a damaged one; pass a file from evit keygen") from None


def load_owner_key(path: str | Path, passphrase: str | None = None) -> OwnerKey:
    """`load_key`, for the jobs that a share file cannot do."""
    key = load_key(path, passphrase)
    if not isinstance(key, OwnerKey):
        raise EvitError(f"{path} is a share file, which only decrypts: pass the owner's key")
    return key
