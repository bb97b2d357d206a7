"""A gallery on disk: a manifest, and the blocks and legend that it lists, which never change once written."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from evit_base.atomic import atomic_file
from evit_jax.errors import EvitError
from evit_jax.shield.envelope import Reader, Writer, open_envelope
from evit_jax.shield.geometry import MAX_DIM

MANIFEST = "manifest"
BLOCK_NAME = re.compile(r"[0-9a-f]{32}\.block")
LEGEND_NAME = re.compile(r"[0-9a-f]{32}\.legend")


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
    if not all(BLOCK_NAME.fullmatch(block.name) for block in blocks):
        raise reader.damaged()
    if legend and not LEGEND_NAME.fullmatch(legend):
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
