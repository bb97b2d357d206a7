"""Changes a sealed index in a folder. Nothing shows until the manifest is committed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from evit_base.atomic import PARTIAL_PREFIX
from evit_jax.cipher.keys import OwnerKey
from evit_jax.client.sealed.boxes import Boxes
from evit_jax.client.sealed.contents import Batch, Manifest, Row, open_batch, open_pack, seal_batch, seal_pack
from evit_jax.client.sealed.memory import remember
from evit_jax.client.sealed.places import Folder
from evit_jax.search.parts import PARTS, Outline, PartStore, digest_of

# A client fetches a whole batch again for one new photo, and a whole pack for one thumbnail.
BATCH_ROWS, PACK_ROWS = 1024, 16


class Writer:
    """For one thread, in a folder that no other writer has.

    Args:
        digest: The SHA-256 of the manifest that is in place; None for a new index.
    """

    def __init__(self, folder: Path, key: OwnerKey, manifest: Manifest, digest: str | None = None) -> None:
        self.manifest = self._committed = manifest
        self._key, self._digest = key, digest
        self._place, self._store = Folder(folder), PartStore(folder)
        self._boxes = Boxes(key, manifest.outline.id)
        self._pending: list[Row] = []

    def _rows(self, batch: Batch) -> list[Row]:
        return open_batch(self._boxes, self._place.part(batch.digest), batch, self.manifest.dim).rows()

    def _write(self, rows: Sequence[Row]) -> Batch:
        part, packs = seal_batch(self._boxes, rows)
        return Batch(self._store.put(part), packs, [row.id for row in rows], [row.version for row in rows])

    def damaged(self) -> set[str]:
        """The ids whose batch or pack is missing or damaged."""
        ids: set[str] = set()
        for batch in self.manifest.batches:
            if self._store.missing([batch.digest]):
                ids.update(batch.ids)
            elif packs := set(self._store.missing(batch.packs)):
                ids.update(row.id for row in self._rows(batch) if row.pack in packs)
        return ids

    def remove(self, ids: Collection[str]) -> None:
        """Writes the batches and packs that held them again, so that nothing of those photos stays."""
        batches = []
        for batch in self.manifest.batches:
            if not any(image_id in ids for image_id in batch.ids):
                batches.append(batch)
            elif any(image_id not in ids for image_id in batch.ids):
                batches.append(self._write(self._without(self._rows(batch), ids)))
        unsearchable = {
            image: version for image, version in self.manifest.unsearchable.items() if image not in ids
        }
        self.manifest = replace(self.manifest, batches=batches, unsearchable=unsearchable)

    def _without(self, rows: list[Row], ids: Collection[str]) -> list[Row]:
        kept, packs = [row for row in rows if row.id not in ids], {}
        for pack in {row.pack for row in rows if row.id in ids} & {row.pack for row in kept}:
            thumbnails = open_pack(self._boxes, self._place.part(pack))
            packs[pack] = self.pack({image: jpeg for image, jpeg in thumbnails.items() if image not in ids})
        return [row._replace(pack=packs.get(row.pack, row.pack)) for row in kept]

    def pack(self, thumbnails: Mapping[str, bytes]) -> str:
        """Stores thumbnails by id, and returns what their rows' `pack` is."""
        return self._store.put(seal_pack(self._boxes, thumbnails))

    def add(self, rows: Sequence[Row]) -> None:
        """Takes the rows of one pack."""
        if len(self._pending) + len(rows) > BATCH_ROWS:
            self._flush()
        self._pending += rows

    def pass_over(self, versions: Mapping[str, str]) -> None:
        """Records sound files that cannot be searched."""
        if versions:
            self.manifest = replace(self.manifest, unsearchable={**self.manifest.unsearchable, **versions})

    def _flush(self) -> None:
        rows, batches = self._pending, self.manifest.batches
        if rows and batches and len(batches[-1].ids) + len(rows) <= BATCH_ROWS:
            rows, batches = self._rows(batches[-1]) + rows, batches[:-1]
        if rows:
            self.manifest, self._pending = replace(self.manifest, batches=[*batches, self._write(rows)]), []

    def commit(self) -> None:
        """Does nothing if nothing has changed."""
        self._flush()
        if self._digest and self.manifest == self._committed:
            return
        if self._digest:
            self.manifest = replace(self.manifest, outline=self.manifest.outline.after(self._digest))
        sealed = self.manifest.seal(self._key)
        self._store.commit(sealed, self._digest)
        self._committed, self._digest = self.manifest, digest_of(sealed)
        remember(self._place.name, sealed)

    def sweep(self) -> None:
        """After a commit, removes what a killed run left: partial files, and parts that no manifest lists."""
        folder, listed = self._store.folder, set(Outline.read(self._store.manifest() or b"").parts)
        for path in (*folder.glob(f"{PARTIAL_PREFIX}*"), *(folder / PARTS).glob("*")):
            if path.name not in listed:
                path.unlink(missing_ok=True)
