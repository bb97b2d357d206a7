"""Writes a sealed index, and brings it up to date with a cipher folder."""

import io
import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from evit_base.errors import EvitError, printable_name
from evit_base.outputs import PARTIAL_PREFIX
from evit_base.workers import Workers
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, VIEWS, Outcome, Report, attempt, counted, progress
from evit_jax.cipher.sources import has_photo_name
from evit_jax.cipher.stored import Archive, decrypt_photo
from evit_jax.client.results import date_of, small_jpeg
from evit_jax.client.sealed.index import checked_manifest, encoder_of, owner_key, sketch_of
from evit_jax.client.sealed.storage import (
    Batch,
    Folder,
    Manifest,
    Row,
    Sealer,
    Sketch,
    check_index_folder,
    open_batch,
    open_pack,
    quantised,
    seal_batch,
    seal_pack,
)
from evit_jax.jpeg.folder import CipherFiles, check_complete, check_id, photo_of
from evit_jax.jpeg.rendition import decode, is_picture
from evit_jax.models.pretrained import Pretrained, load_pretrained
from evit_jax.search.protocol import ManifestHeader, Tally, digest_of, peek, version_of
from evit_jax.search.store import PartStore, is_sealed_index

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "siglip"
# A client fetches a whole batch again for one new photo, and a whole pack for one thumbnail.
BATCH_ROWS, PACK_ROWS = 1024, 16
# Work is committed this often, or less where that would take over a fiftieth of the time.
COMMIT_SECONDS = 5.0
_EMBEDDED_AT_ONCE = 2 * PACK_ROWS
_THUMBNAIL_SIDE = 256
_KEYLESS = "keyless"


@contextmanager
def locked(index: Path) -> Iterator[None]:
    """Makes the folder, and keeps other writers out of it."""
    index.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(index / ".evit-updating", timeout=0):
            yield
    except Timeout:
        raise EvitError(f"another evit index is updating {index}: wait for it to end") from None


class Writer:
    """Changes an index whose folder is `locked`. Nothing shows until the manifest is committed.

    Args:
        digest: The SHA-256 of the manifest that is in place; None for a new index.
    """

    def __init__(self, folder: Path, key: OwnerKey, manifest: Manifest, digest: str | None = None) -> None:
        self.manifest = self._committed = manifest
        self._key, self._digest = key, digest
        self._place, self._store = Folder(folder), PartStore(folder)
        self._sealer = Sealer(key, manifest.header.id)
        self._pending: list[Row] = []

    def _rows(self, batch: Batch) -> list[Row]:
        return open_batch(self._sealer, self._place.part(batch.digest), batch, self.manifest.dim).rows()

    def _write(self, rows: Sequence[Row]) -> Batch:
        part, packs = seal_batch(self._sealer, rows)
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
            thumbnails = open_pack(self._sealer, self._place.part(pack))
            packs[pack] = self.pack({image: jpeg for image, jpeg in thumbnails.items() if image not in ids})
        return [row._replace(pack=packs.get(row.pack, row.pack)) for row in kept]

    def pack(self, thumbnails: Mapping[str, bytes]) -> str:
        """Stores thumbnails by id, and returns what their rows' `pack` is."""
        return self._store.put(seal_pack(self._sealer, thumbnails))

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
            self.manifest = replace(self.manifest, header=self.manifest.header.after(self._digest))
        sealed = self.manifest.seal(self._key)
        self._store.commit(sealed, self._digest)
        self._committed, self._digest = self.manifest, digest_of(sealed)
        self._place.history.remember(sealed)

    def sweep(self) -> None:
        """After a commit, removes what a killed run left: partial files, and parts that no manifest lists."""
        self._store.prune(set(ManifestHeader.read(self._store.manifest() or b"").parts))
        for path in self._store.folder.glob(f"{PARTIAL_PREFIX}*"):
            path.unlink(missing_ok=True)


def update_sealed_index(
    cipher: str | Path,
    index: str | Path,
    key: Key,
    model: str | Path | None = None,
    *,
    prune: bool = False,
    new_index: bool = False,
) -> Tally:
    """Makes or updates a sealed index, decrypting and embedding in memory only what is new or changed.

    Photos whose files have gone from the folder are removed, unless some of it cannot be read, and damaged
    parts of the index are made again. A bad file is logged and left out. An interrupted update keeps what
    it has done.

    Args:
        cipher: What `evit encrypt` wrote, under any scheme, or one file of it; or a server's folder.
        index: The index's folder.
        key: The owner's.
        model: For a new index: `siglip`, which is the default, `dinov2`, or a folder of either's files.
        prune: Lets another folder than the last one remove photos.
        new_index: Accepts an index that does not follow the one that this machine last saw there.
    """
    key, archive = owner_key(key), Archive.open(cipher)
    if archive.only is None:
        if is_sealed_index(archive.folder):
            raise EvitError(f"{archive.folder} is an index: the order is evit index CIPHER INDEX")
        if Path(index).resolve().is_relative_to(archive.folder.resolve()):
            raise EvitError(f"{index} is inside the cipher folder: put the index beside it")
        check_complete(archive.folder)
    index = check_index_folder(index)
    files = Report()
    versions, present = _survey(archive, key, files)
    encoder = None if PartStore(index).manifest() is not None else load_pretrained(model or DEFAULT_MODEL)
    with locked(index):
        writer = _open(index, key, encoder, new_index)
        if model is not None:
            encoder = encoder or encoder_of(writer.manifest.model, writer.manifest.revision, model)
        held = writer.manifest.versions()
        gone = set(held) - present if archive.only is None else set()
        _relocate(writer, archive, index, len(gone), prune)
        if gone and not archive.is_whole:
            logger.warning("warning: %s not found, and kept", counted(len(gone), "indexed file"))
            gone = set()
        # A photo's row gives way only to a file that verifies.
        for image in [image for image, version in versions.items() if held.get(image, version) != version]:
            if (outcome := attempt(partial(_verified, archive, key), image)).state != DONE:
                files.add(outcome)
                del versions[image]
        if damaged := writer.damaged():
            logger.warning(
                "warning: %s was damaged: embedding %s again", index, counted(len(damaged), "photo")
            )
        fresh = [
            image for image, version in versions.items() if held.get(image) != version or image in damaged
        ]
        if fresh:
            encoder = encoder or encoder_of(writer.manifest.model, writer.manifest.revision)
        if encoder:
            writer.manifest = replace(writer.manifest, model=encoder.name)
        writer.remove(gone | damaged | set(fresh))
        report = Tally(removed=len(gone), unchanged=len(versions) - len(fresh))
        writer.commit()
        writer.sweep()
        if encoder and fresh:
            for image in _embed(writer, encoder, archive, key, fresh, files):
                report.replaced += image in held
                report.added += image not in held
    report.unsearchable = len(writer.manifest.unsearchable)
    report.unchanged -= len((writer.manifest.unsearchable.keys() & versions.keys()) - set(fresh))
    report.failed = len(files.failed) + sum(map(len, files.locked.values()))
    Report(locked=files.locked).log()
    return report


def _version(archive: Archive, key: OwnerKey, image_id: str) -> Outcome:
    header = peek(archive.path(check_id(image_id)))
    key.image_key(header)
    if header.is_view:
        return Outcome(image_id, SKIPPED, VIEWS)
    return Outcome(image_id, DONE, header.scheme if header.is_sealed else _KEYLESS, version_of(header))


def _survey(archive: Archive, key: OwnerKey, files: Report) -> tuple[dict[str, str], set[str]]:
    """The version of each file that looks sound, and the ids of all."""
    ids = sorted(image for image in archive.ids() if not photo_of(image))
    work = partial(attempt, partial(_version, archive, key))
    outcomes = list(progress(map(work, ids), len(ids), "comparing"))
    outcomes += [Outcome(name, FAILED, str(error)) for name, error in archive.failures()]
    versions = {outcome.name: outcome.value for outcome in outcomes if outcome.state == DONE}
    if not versions:
        causes = (f"{printable_name(outcome.name)}: {outcome.note}" for outcome in outcomes)
        cause = next(causes, "give a folder that evit encrypt wrote")
        raise EvitError(f"{archive.folder} holds no cipher file to index: {cause}")
    for outcome in outcomes:
        files.add(outcome)
    if keyless := files.done[_KEYLESS]:
        logger.warning(
            "warning: %s would show a server which photos are alike, whatever the index: "
            "encrypt with --scheme sealed --overwrite to hide that",
            counted(keyless, "keyless file"),
        )
    return versions, set(ids)


def _open(index: Path, key: OwnerKey, encoder: Pretrained | None, new_index: bool) -> Writer:
    if (sealed := PartStore(index).manifest()) is not None:
        manifest = checked_manifest(Folder(index), sealed, key, new_index=new_index)
        return Writer(index, key, manifest, digest_of(sealed))
    if encoder is None or (is_sealed_index(index) and not new_index):
        raise EvitError(f"{index} has lost its manifest: restore it, or pass --new-index to start again")
    return Writer(
        index, key, Manifest.new(key, encoder.name, encoder.revision, encoder.dim, encoder.reads_words)
    )


def _relocate(writer: Writer, archive: Archive, index: Path, gone: int, prune: bool) -> None:
    """An index serves one folder. Another may take its place if it holds the same photos.

    So may one that holds most of them when the first is no more, as after a move or a restore.
    """
    folder, here, old = os.path.realpath(archive.folder), os.path.realpath(index), writer.manifest.folders
    earlier = [os.path.normpath(os.path.join(here, path)) for path in old]
    has_moved = not any(map(os.path.exists, earlier)) and 2 * gone < len(writer.manifest.versions())
    if old and folder not in earlier and (archive.only or (gone and not prune and not has_moved)):
        raise EvitError(
            f"{index} is the index of {old[-1]}, and would lose its photos to {archive.folder}: "
            "make another index, or give a whole folder with --prune"
        )
    writer.manifest = replace(writer.manifest, folders=[os.path.relpath(folder, here), folder])


class _Photo(NamedTuple):
    """`pixels` are ready for the model."""

    id: str
    version: str
    path: str
    date: str
    thumbnail: bytes
    sketch: Sketch
    pixels: np.ndarray


def _verified(files: CipherFiles, key: OwnerKey, image_id: str) -> Outcome:
    return Outcome(image_id, DONE, "", decrypt_photo(files, image_id, key))


def _read_photo(files: CipherFiles, key: OwnerKey, encoder: Pretrained, image_id: str) -> Outcome:
    """A `_Photo` that is done; or the version of a sound file that is skipped, with a picture's cause."""
    photo = decrypt_photo(files, image_id, key)
    version = version_of(photo.header)
    if not is_picture(io.BytesIO(photo.data)) and not has_photo_name(photo.path):
        return Outcome(image_id, SKIPPED, "", version)
    try:
        picture = decode(photo.data)
    except EvitError as error:
        return Outcome(image_id, SKIPPED, f"{printable_name(photo.path)} is not searchable: {error}", version)
    shown = small_jpeg(picture, _THUMBNAIL_SIDE, quality=70), sketch_of(picture), encoder.prepare(picture)
    return Outcome(image_id, DONE, "", _Photo(image_id, version, photo.path, date_of(photo), *shown))


def _embed(
    writer: Writer, encoder: Pretrained, archive: Archive, key: OwnerKey, ids: list[str], files: Report
) -> Iterator[str]:
    """Yields the id of each photo that has gone in."""
    work = partial(attempt, partial(_read_photo, archive, key, encoder))
    due = time.monotonic() + COMMIT_SECONDS
    with closing(Workers().map(work, ids, len(ids))) as read:
        outcomes = progress(read, len(ids), "embedding")
        while group := list(islice(outcomes, _EMBEDDED_AT_ONCE)):
            for outcome in group:
                if outcome.state == SKIPPED and outcome.note:
                    logger.warning("warning: %s", outcome.note)
                elif outcome.state not in (DONE, SKIPPED):
                    files.add(outcome)
            writer.pass_over({outcome.name: outcome.value for outcome in group if outcome.state == SKIPPED})
            if photos := [outcome.value for outcome in group if outcome.state == DONE]:
                _add(writer, encoder, photos)
                yield from (photo.id for photo in photos)
            if (start := time.monotonic()) >= due:
                writer.commit()
                due = start + max(COMMIT_SECONDS, 50 * (time.monotonic() - start))
    writer.commit()


def _add(writer: Writer, encoder: Pretrained, photos: list[_Photo]) -> None:
    vectors = quantised(encoder.embed_pixels(np.stack([photo.pixels for photo in photos])))
    for start in range(0, len(photos), PACK_ROWS):
        some = slice(start, start + PACK_ROWS)
        pack = writer.pack({photo.id: photo.thumbnail for photo in photos[some]})
        pairs = zip(photos[some], vectors[some], strict=True)
        writer.add([Row(p.id, p.version, p.path, p.date, pack, vector, p.sketch) for p, vector in pairs])
