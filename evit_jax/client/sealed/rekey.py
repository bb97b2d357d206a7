"""Seals an index again under another key. Nothing is embedded, so it needs no model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from tqdm import tqdm

from evit_base.atomic import PARTIAL_PREFIX
from evit_jax.cipher.keys import OwnerKey
from evit_jax.client.sealed.boxes import Boxes
from evit_jax.client.sealed.contents import Manifest, Row, open_batch, open_pack
from evit_jax.client.sealed.folder import index_folder, locked
from evit_jax.client.sealed.opening import checked_manifest
from evit_jax.client.sealed.places import Folder
from evit_jax.client.sealed.writer import Writer
from evit_jax.errors import EvitError
from evit_jax.search.parts import MANIFEST, PARTS, PartStore, digest_of

#: From the id and version of each old file to those of the new.
Renamed = Mapping[tuple[str, str], tuple[str, str]]


def _is_index_of(index: Path, manifest: Manifest, folder: Path) -> bool:
    return os.path.realpath(folder) in (os.path.realpath(index / path) for path in manifest.folders)


def indexes_beside(folder: Path, key: OwnerKey, ids: set[str]) -> list[Path]:
    """The sealed indexes under `key`, beside a cipher folder or in the current one, with any of `ids`."""
    found: dict[str, Path] = {}
    for parent in (Path(), Path(os.path.normpath(folder / os.pardir))):
        for index in sorted(parent.glob("*")):
            with suppress(EvitError, OSError):
                sealed = PartStore(index).manifest()
                if sealed and not ids.isdisjoint(Manifest.open(sealed, key).versions()):
                    found.setdefault(os.path.realpath(index), index)
    return list(found.values())


class IndexRekeying:
    """Making one checks both indexes, so that a mistake is known before any file is written.

    Args:
        folder: The new cipher folder.
        ids: Those of the old one.
    """

    def __init__(
        self, old: Path, new: Path, old_key: OwnerKey, new_key: OwnerKey, folder: Path, ids: set[str]
    ) -> None:
        self.old, self.new, self._key, self._folder = old, index_folder(new), new_key, folder
        self._place, self._from = Folder(old), None
        if (sealed := self._place.manifest()) is not None:
            self._from = checked_manifest(self._place.name, sealed, old_key)
            self._boxes = Boxes(old_key, self._from.outline.id)
            if ids.isdisjoint(self._from.versions()):
                raise EvitError(
                    f"{old} has none of these cipher files: give --index the index of this folder"
                )
        self._open()

    def _open(self) -> Writer:
        """The old index may be gone if there is a new one, as after a run that was killed while deleting."""
        old = self._from
        if (sealed := PartStore(self.new).manifest()) is not None:
            manifest = checked_manifest(os.path.realpath(self.new), sealed, self._key)
            if (
                _is_index_of(self.new, manifest, self._folder)
                and manifest.revision == (old or manifest).revision
            ):
                return Writer(self.new, self._key, manifest, digest_of(sealed))
            raise EvitError(f"{self.new} is another index: give --new-index a new or empty folder")
        if old is None:
            raise EvitError(
                f"{self.old} is not a sealed index: give --index what evit index --key wrote; "
                "a keyless index is made again with evit index"
            )
        real = os.path.realpath(self._folder)
        manifest = Manifest.new(self._key, old.model, old.revision, old.dim, old.reads_words)
        folders = [os.path.relpath(real, os.path.realpath(self.new)), real]
        return Writer(self.new, self._key, replace(manifest, folders=folders))

    def run(self, renamed: Renamed) -> set[str]:
        """Carries over what the new index lacks of these files, reads it back, and returns all of its ids.

        A photo stays behind if its file has changed since it was indexed, or its part is damaged.
        """
        with locked(self.new):
            writer = self._open()
            held = writer.manifest.versions()
            stale = {image for image, version in renamed.values() if held.get(image, version) != version}
            writer.remove(writer.damaged() | stale)
            writer.commit()
            if self._from:
                held = writer.manifest.versions()
                lacking = {old: new for old, new in renamed.items() if new[0] not in held}
                writer.pass_over(
                    dict(lacking[old] for old in self._from.unsearchable.items() if old in lacking)
                )
                for rows, thumbnails in self._packs(self._from, lacking):
                    pack = writer.pack(thumbnails)
                    writer.add([row._replace(pack=pack) for row in rows])
            writer.commit()
            writer.sweep()
            if (written := self._open()).damaged():
                raise EvitError(
                    f"{self.new} does not read back as it was written: check the disk, and run again"
                )
        return set(written.manifest.versions())

    def _packs(self, old: Manifest, renamed: Renamed) -> Iterator[tuple[list[Row], dict[str, bytes]]]:
        """The rows and thumbnails of each pack, with their new ids and versions."""
        for batch in tqdm(old.batches, "rekeying the index", unit="batch", disable=None, leave=False):
            try:
                rows = open_batch(self._boxes, self._place.part(batch.digest), batch, old.dim).rows()
            except EvitError:
                continue
            for pack, group in groupby((row for row in rows if row[:2] in renamed), lambda row: row.pack):
                try:
                    thumbnails = open_pack(self._boxes, self._place.part(pack))
                except EvitError:
                    continue
                moved = {row.id: Row._make((*renamed[row[:2]], *row[2:])) for row in group}
                yield list(moved.values()), {row.id: thumbnails[image] for image, row in moved.items()}

    def delete_old(self) -> None:
        """Whatever else its folder holds stays. The manifest goes last, so that a killed run can go on."""
        if self._from is None:
            return
        with locked(self.old):
            parts = (self.old / PARTS).glob("[0-9a-f]" * 64)
            for path in (*parts, *self.old.rglob(f"{PARTIAL_PREFIX}*"), self.old / MANIFEST):
                path.unlink()
        for path in self.old.glob(".evit-*"):
            path.unlink()
        for folder in (self.old / PARTS, self.old):
            with suppress(OSError):
                folder.rmdir()
