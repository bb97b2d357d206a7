"""The shield's files, as the host may read them.

Each has a version, a JSON header, and frames with running checksums. A gallery is a manifest, and the
blocks and legend that it lists, which never change once written.
"""

import hashlib
import json
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from evit_base import outputs
from evit_base.errors import EvitError
from evit_base.outputs import atomic_file

FORMAT_VERSION = 1
MAGIC = b"EVITSHLD"
MAX_FRAME_BYTES = 64 << 20
KINDS = {
    "secret": "a secret key",
    "public": "a public key",
    "manifest": "a gallery's manifest",
    "block": "a block of a gallery",
    "legend": "a gallery's legend",
    "queries": "encrypted queries",
    "scores": "encrypted scores",
}

_NUMBER = struct.Struct("<I")
_DIGEST_BYTES = hashlib.sha256().digest_size
_T = TypeVar("_T")

MAX_DIM = 4096
BABY_STEPS = 16

MANIFEST = "manifest"
BLOCK_NAME = re.compile(r"[0-9a-f]{32}\.block")
LEGEND_NAME = re.compile(r"[0-9a-f]{32}\.legend")


class Writer:
    """Writes frames. Each checksum covers all that came before, so frames cannot change places."""

    def __init__(self, file: IO[bytes], kind: str, header: Mapping[str, Any]) -> None:
        start = MAGIC + _NUMBER.pack(FORMAT_VERSION)
        file.write(start)
        self._file, self.checksum = file, hashlib.sha256(start)
        self.write(json.dumps({"kind": kind, **header}).encode())

    def write(self, *frames: bytes) -> None:
        for frame in frames:
            framed = _NUMBER.pack(len(frame)) + frame
            self.checksum.update(framed)
            self._file.write(framed)
            self._file.write(self.checksum.digest())


class Reader:
    """Reads frames, and hands over none that fails its checksum. `name` is what messages call the file."""

    def __init__(self, file: IO[bytes], kind: str, name: object) -> None:
        self._file, self.name = file, str(name)
        magic = file.read(len(MAGIC))
        if not MAGIC.startswith(magic):
            raise EvitError(f"{name} is not a shield file: give {KINDS[kind]} made by evit shield")
        version = self._exactly(_NUMBER.size)
        if (number := _NUMBER.unpack(version)[0]) > FORMAT_VERSION:
            raise EvitError(
                f"{name} has shield format {number}, newer than {FORMAT_VERSION}: upgrade evit-jax"
            )
        self.checksum = hashlib.sha256(magic + version)
        frame = self.read()
        try:
            self.header: dict[str, Any] = dict(json.loads(frame))
            found = KINDS[self.header["kind"]]
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise self.damaged() from error
        if found != KINDS[kind]:
            raise EvitError(f"{name} holds {found}, not {KINDS[kind]}: check the command's arguments")

    def field(self, name: str, kind: type[_T]) -> _T:
        """A value of the header, which a stranger may have written."""
        value = self.header.get(name)
        if type(value) is not kind:
            raise self.damaged()
        return value

    def count(self, name: str, most: int = 2**31) -> int:
        """A field of the header that lies between 1 and `most`."""
        if not 1 <= (value := self.field(name, int)) <= most:
            raise self.damaged()
        return value

    def read(self) -> bytes:
        prefix = self._exactly(_NUMBER.size)
        if (length := _NUMBER.unpack(prefix)[0]) > MAX_FRAME_BYTES:
            raise self.damaged()
        frame = self._exactly(length)
        self.checksum.update(prefix)
        self.checksum.update(frame)
        if self._exactly(_DIGEST_BYTES) != self.checksum.digest():
            raise self.damaged()
        return frame

    def finish(self) -> None:
        """Refuses bytes after the last frame, such as a second file joined on."""
        if self._file.read(1):
            raise self.damaged()

    def check_key(self, fingerprint: str, key_name: object) -> None:
        """Under a wrong key CKKS gives random numbers and no error, so files name their key."""
        if (found := self.field("key", str)) != fingerprint:
            raise EvitError(
                f"{self.name} was made with another key ({found[:16]!r}) than {key_name} ({fingerprint!r}): "
                "use the keys that it was made with"
            )

    def damaged(self) -> EvitError:
        return EvitError(f"{self.name} is damaged: copy or make it again")

    def _exactly(self, length: int) -> bytes:
        data = self._file.read(length)
        if len(data) < length:
            raise EvitError(f"{self.name} is cut short: copy or make it again")
        return data


@contextmanager
def open_envelope(path: Path, kind: str) -> Iterator[Reader]:
    with path.open("rb") as file:
        yield Reader(file, kind, path)


def check_output(path: Path, kind: str) -> None:
    """Allows a new or empty file, or one that holds an earlier output of the same `kind`."""

    def is_ours(path: Path) -> bool:
        with suppress(EvitError), open_envelope(path, kind):
            return True
        return False

    outputs.check_output(path, (), is_ours, f"does not hold {KINDS[kind]}")


class BlockLayout(NamedTuple):
    """A block of `items` vectors of `length` numbers, in ciphertexts of `slots` numbers.

    The slots form runs of `width`. Each run holds `diagonals` items, and a vector's parts lie `diagonals`
    slots apart. In a full block a slot is one item. A block with few items takes fewer ciphertexts.
    """

    slots: int
    length: int
    items: int

    @property
    def width(self) -> int:
        """`length` padded with zeros, so that copies of a query fill a ciphertext exactly."""
        return _power_of_two(self.length)

    @property
    def diagonals(self) -> int:
        """The number of ciphertexts."""
        return _power_of_two(-(-self.items * self.width // self.slots))

    @property
    def baby_steps(self) -> int:
        return min(self.diagonals, BABY_STEPS)

    @property
    def giant_steps(self) -> int:
        return self.diagonals // self.baby_steps


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Space(NamedTuple):
    """What vectors must share to be compared. `length` is `dim` after hashing."""

    dim: int
    length: int
    origin: dict[str, str]

    @classmethod
    def read(cls, reader: Reader) -> "Space":
        return cls(
            reader.count("dim", MAX_DIM), reader.count("length", MAX_DIM), reader.field("origin", dict)
        )

    def check(self, other: "Space", name: object, gallery: object) -> None:
        """Refuses the vectors `name`, which lie in `other`, unless they can be compared with a gallery's."""
        if (other.dim, other.length) != (self.dim, self.length):
            raise EvitError(
                f"{name} has {other.dim} dimensions and {gallery} has {self.dim}: "
                "embed and compress both alike"
            )
        for part in self.origin.keys() & other.origin.keys():
            if self.origin[part] != other.origin[part]:
                raise EvitError(
                    f"{name} was made with another {part} than {gallery}: use one {part} for both"
                )


class Block(NamedTuple):
    """Its file has sealed ids, sealed digests of the vectors, the diagonals, and a seal over all of it."""

    name: str
    items: int


class Manifest(NamedTuple):
    """`legend` names the file, if there is one, that tells the owner how to search."""

    key: str
    space: Space
    blocks: list[Block]
    legend: str = ""

    @property
    def files(self) -> list[str]:
        return [*(block.name for block in self.blocks), *filter(None, [self.legend])]

    @property
    def items(self) -> int:
        return sum(block.items for block in self.blocks)


class Gallery(NamedTuple):
    """A gallery as it was when opened. Its files are held open, so an enrolment meanwhile does no harm."""

    name: str
    manifest: Manifest
    files: dict[str, IO[bytes]]

    def reader(self, block: Block) -> Reader:
        file = self.files[block.name]
        file.seek(0)
        reader = Reader(file, "block", f"{self.name}/{block.name}")
        if reader.header != {"kind": "block", "key": self.manifest.key, **block._asdict()}:
            raise reader.damaged()
        return reader

    def sealed_legend(self) -> bytes:
        """The legend's file, or nothing."""
        if not self.manifest.legend:
            return b""
        file = self.files[self.manifest.legend]
        file.seek(0)
        return file.read()


def read_manifest(folder: Path, fingerprint: str, key_name: str, name: str | None = None) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise EvitError(f"{name or folder} is not a gallery, as it has no manifest: make one with enroll")
    with open_envelope(folder / MANIFEST, "manifest") as reader:
        reader.finish()
    reader.name = name or str(folder)
    reader.check_key(fingerprint, key_name)
    blocks = [Block(*entry) for entry in reader.field("blocks", list)]
    legend = reader.field("legend", str) if "legend" in reader.header else ""
    if not all(BLOCK_NAME.fullmatch(b.name) for b in blocks) or (
        legend and not LEGEND_NAME.fullmatch(legend)
    ):
        raise reader.damaged()
    return Manifest(fingerprint, Space.read(reader), blocks, legend)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """The one step that changes what a gallery holds."""
    header = {"key": manifest.key, **manifest.space._asdict(), "blocks": manifest.blocks}
    with atomic_file(folder / MANIFEST) as file:
        Writer(file, "manifest", header | {"legend": manifest.legend})


@contextmanager
def open_gallery(folder: Path, fingerprint: str, key_name: str, name: str | None = None) -> Iterator[Gallery]:
    """Needs no lock and no right to write. Messages call the gallery `name`, or else by its path."""
    manifest = read_manifest(folder, fingerprint, key_name, name)
    name = name or str(folder)
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        while missing := [part for part in manifest.files if part not in files]:
            try:
                for part in missing:
                    files[part] = stack.enter_context((folder / part).open("rb"))
            except FileNotFoundError as error:
                # An enrolment may have replaced it since the manifest was read.
                if manifest == (manifest := read_manifest(folder, fingerprint, key_name, name)):
                    kind = part.rpartition(".")[2]
                    raise EvitError(f"{name} lacks its {kind} {part}: copy the whole folder") from error
        yield Gallery(name, manifest, files)
