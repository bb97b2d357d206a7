"""What the server and its clients agree on, in a module that is quick to import."""

import hashlib
import ipaddress
import json
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from evit_base.errors import EvitError
from evit_jax.jpeg.header import Header, check_length, read_file_header

API_VERSION = 1
MAX_K = 1000
MAX_BATCH = 1000
#: Begins the version of a recorded deletion.
DELETED = "deleted-"
TOKEN_VARIABLE = "EVIT_TOKEN"
_ROLES = {"read-only": False, "read-write": True}
_MAX_TOKEN_FILE_BYTES = 1 << 20

# Of a sealed index, which a server sees as a manifest and opaque parts that are named by their SHA-256.
MANIFEST_FORMAT, _MANIFEST_VERSION = "evit-sealed-index", 1
MAX_PART_BYTES, MAX_MANIFEST_BYTES = 64 << 20, 256 << 20
DIGEST = "[0-9a-f]{64}"
_MARK_DIGITS = 16

Tokens = dict[str, bool]
"""Each token, and whether it may write."""


class ConflictError(EvitError):
    """What was to be replaced is no longer what is in place."""


class DamagedManifestError(EvitError):
    """A sealed index's manifest is no manifest of any version, so a sound one may replace it."""


class Hit(NamedTuple):
    """An image's id, and the cosine between its embedding and the query's, or its re-ranked score."""

    id: str
    score: float


def check_k(k: int) -> None:
    if k < 1:
        raise EvitError(f"-k is the number of results, so it cannot be {k}: give 1 or more")


def unit_query(vector: np.ndarray, dim: int) -> np.ndarray:
    """`vector` as float32. Raises unless it has `dim` numbers and unit length."""
    query = np.ascontiguousarray(vector, np.float32)
    if query.shape != (dim,) or not abs(float(query @ query) - 1) < 0.02:
        raise EvitError(f"a query must be a unit vector of {dim} finite numbers")
    return query


class FileState(NamedTuple):
    """What a server holds under an id: a file, or the record that one was deleted.

    Attributes:
        size: None for a deletion, and for an old entry whose file is lost.
        sha256: Recorded on arrival; None if it never was.
        search_only: Whether the file holds a rendition and no original.
        key: The fingerprint of the owner's key, in hex.
        found: The SHA-256 of the bytes now, or None if they were not read. It is "" if the file is lost,
            cannot be read, or has another header or length than it arrived with.
        stored: False if the index only notes where the file is, in a folder on the same machine.
    """

    id: str
    version: str
    size: int | None = None
    sha256: str | None = None
    search_only: bool | None = None
    key: str | None = None
    found: str | None = None
    stored: bool = True
    sealed: bool = False

    @property
    def deleted(self) -> bool:
        return self.version.startswith(DELETED)

    @property
    def deleted_version(self) -> str:
        """That of the file which a deletion removed."""
        return self.version.split("-")[1]


class Trashed(NamedTuple):
    """A file in a server's trash. It was that of `id` until `time`, which is ISO 8601, in UTC."""

    name: str
    id: str
    version: str
    size: int | None
    sha256: str | None
    key: str | None
    time: str


class Step(StrEnum):
    """What became of the copy at the receiving end. Each is a field of `Tally`."""

    ADDED = "added"
    REPLACED = "replaced"
    REPAIRED = "repaired"
    REMOVED = "removed"
    UNCHANGED = "unchanged"
    NEWER = "newer"


@dataclass
class Tally:
    """What a push, a pull or an update of an index did with each file, at the receiving end.

    Attributes:
        repaired: A damaged or lost copy gave way to a sound one.
        newer: The receiver's copy, or its deletion, is the later one, and stays.
        unsearchable: Files that an index passes over: sealed ones if it is keyless, or those with no picture.
        failed: Bad files, conflicts and other faults. Each has been logged.
        parts: How many parts of a sealed index were sent or fetched.
    """

    added: int = 0
    replaced: int = 0
    repaired: int = 0
    removed: int = 0
    unchanged: int = 0
    newer: int = 0
    unsearchable: int = 0
    failed: int = 0
    parts: int = 0

    def count(self, step: Step) -> None:
        vars(self)[step] += 1

    @property
    def written(self) -> int:
        return self.added + self.replaced + self.repaired

    def summary(self, verb: str, place: str) -> str:
        """One line for a transfer, such as "3 fetched, 2 already here"."""
        kinds = {"replaced another file": self.replaced, "repaired": self.repaired}
        rest = {f"of them newer {place}": self.newer, "deleted": self.removed, "failed": self.failed}
        among, tail = ([f"{n} {name}" for name, n in counts.items() if n] for counts in (kinds, rest))
        head = f"{self.written} {verb}" + (f" ({', '.join(among)})" if among else "")
        return ", ".join([head, f"{self.unchanged + self.newer} already {place}", *tail])


def version_of(header: Header) -> str:
    """Tells two cipher files apart without reading them: the nonce is a hash of all that one holds."""
    return header.nonce[:16].hex()


def new_deletion(version: str) -> str:
    """The version under which to record that a file of this `version` was deleted. No two are the same."""
    return f"{DELETED}{version}-{secrets.token_hex(8)}"


def peek(path: Path, *, whole: bool = True) -> Header:
    """A cipher file's header. Unless `whole`, a keyless file may be its JPEG part alone."""
    with path.open("rb", buffering=0) as file:
        header, size = read_file_header(file), os.fstat(file.fileno()).st_size
    if whole or header.is_sealed or size != header.jpeg_length:
        check_length(header, size)
    return header


def refuse_view(header: Header) -> None:
    if header.is_view:
        raise EvitError("a training view, which never enters an index: give its photo's cipher file")


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def files_digest(versions: Mapping[str, str]) -> str:
    """Stands for a set of cipher files, given their versions by id."""
    return digest_of(json.dumps(sorted(versions.items()), separators=(",", ":")).encode())


def _is_hex(text: object, digits: int) -> bool:
    return isinstance(text, str) and len(text) == digits and re.fullmatch("[0-9a-f]*", text) is not None


class ManifestHeader(NamedTuple):
    """A manifest's first line, which needs no key to read, and which its seal vouches for.

    Attributes:
        key: The fingerprint of the owner's key.
        id: The index's own, drawn at random.
        earlier: The start of the SHA-256 of each manifest that came before, oldest first.
        parts: The SHA-256 of every batch and thumbnail pack.
        files: The `files_digest` of what was indexed.
    """

    key: str
    id: str
    earlier: list[str]
    parts: list[str]
    files: str = ""

    @property
    def counter(self) -> int:
        return len(self.earlier) + 1

    def after(self, digest: str) -> Self:
        """The header of the next manifest, if this one's has that SHA-256."""
        return self._replace(earlier=[*self.earlier, digest[:_MARK_DIGITS]])

    def follows(self, counter: int, digest: str) -> bool:
        """Whether this manifest grew from the one with that counter and SHA-256."""
        return self.earlier[counter - 1 : counter] == [digest[:_MARK_DIGITS]]

    def line(self) -> bytes:
        fields = {"format": MANIFEST_FORMAT, "version": _MANIFEST_VERSION, "counter": self.counter}
        return json.dumps(fields | self._asdict(), separators=(",", ":")).encode() + b"\n"

    @classmethod
    def read(cls, manifest: bytes) -> Self:
        line, newer = manifest[: manifest.find(b"\n") + 1], False
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            fields = json.loads(line)
            newer = fields["format"] == MANIFEST_FORMAT and fields["version"] > _MANIFEST_VERSION
            header = cls(
                fields["key"], fields["id"], list(fields["earlier"]), list(fields["parts"]), fields["files"]
            )
            if (
                header.line() == line
                and _is_hex(header.key, 16)
                and _is_hex(header.id, 32)
                and all(_is_hex(mark, _MARK_DIGITS) for mark in header.earlier)
                and all(_is_hex(part, 64) for part in (*header.parts, header.files))
            ):
                return header
        if newer:
            raise EvitError("its sealed index is of a newer format than this program's: upgrade evit-jax")
        raise DamagedManifestError(
            "its manifest is damaged: restore the index from a copy, or make a new one"
        )


def is_loopback(host: str) -> bool:
    """Whether only this machine can be meant. No name is looked up: its answer could change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def server_tokens(token_file: Path | None) -> Tokens:
    """The tokens of `token_file` and of `EVIT_TOKEN`. Where both name one, the file sets its role."""
    return _from_variable() | (_from_file(token_file) if token_file else {})


def client_token(token_file: Path | None) -> str | None:
    """The token of `token_file`, or else of `EVIT_TOKEN`. Of several, the first that may write."""
    tokens = _from_file(token_file) if token_file else _from_variable()
    return max(tokens, key=tokens.__getitem__, default=None)


def _from_variable() -> Tokens:
    line = os.environ.get(TOKEN_VARIABLE, "").strip()
    return dict([_parse_token(line, TOKEN_VARIABLE)]) if line else {}


def _from_file(path: Path) -> Tokens:
    with path.open("rb") as file:
        data = file.read(_MAX_TOKEN_FILE_BYTES + 1)
    if len(data) > _MAX_TOKEN_FILE_BYTES:
        raise EvitError(f"{path} is over 1 MiB, so it is no token file: give a file with one token a line")
    tokens: Tokens = {}
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            token, may_write = _parse_token(line, f"{path}, line {number}")
            if tokens.setdefault(token, may_write) != may_write:
                raise EvitError(f"{path}, line {number}: this token already has the other role; keep one")
    if not tokens:
        raise EvitError(f"{path} holds no token: write one with `openssl rand -hex 32`")
    return tokens


def _parse_token(line: str, where: str) -> tuple[str, bool]:
    """Messages never quote the line, which is a secret."""
    words = re.split(r"\s+#", line)[0].split()
    roles = [_ROLES[word.lower()] for word in words if word.lower() in _ROLES]
    tokens = [word for word in words if word.lower() not in _ROLES]
    # A role joined to its token by a comma or a colon must not become one read-write token.
    if len(tokens) != 1 or len(roles) > 1 or re.search("read-(only|write)", tokens[0], re.IGNORECASE):
        raise EvitError(f"{where}: write a token, then optionally a space and read-only or read-write")
    if not re.fullmatch("[!-~]+", tokens[0]):
        raise EvitError(f"{where}: a token has only printable ASCII characters; save the file as UTF-8")
    return tokens[0], all(roles)
