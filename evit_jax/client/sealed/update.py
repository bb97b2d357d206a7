"""Brings a sealed index up to date with a cipher folder."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from evit_base.text import printable_name
from evit_base.workers import Workers
from evit_jax.cipher.keys import Key, OwnerKey
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, VIEWS, Outcome, Report, attempt, counted, progress
from evit_jax.cipher.stored import Archive
from evit_jax.client.sealed.contents import Manifest, Row, quantised
from evit_jax.client.sealed.folder import index_folder, locked
from evit_jax.client.sealed.opening import checked_manifest, owner_key
from evit_jax.client.sealed.queries import encoder_of
from evit_jax.client.sealed.reading import Photo, check_file, read_photo
from evit_jax.client.sealed.writer import PACK_ROWS, Writer
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import check_complete, photo_of
from evit_jax.jpeg.ids import check_id
from evit_jax.models.pretrained import Pretrained, load_pretrained
from evit_jax.search.parts import PartStore, digest_of, is_sealed_index
from evit_jax.search.protocol import peek, version_of

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "siglip"
# Work is committed this often, or less where that would take over a fiftieth of the time.
COMMIT_SECONDS = 5.0
_EMBEDDED_AT_ONCE = 2 * PACK_ROWS
_KEYLESS = "keyless"


@dataclass
class SealedReport:
    """How many photos an update touched. The unsearchable are sound files with no picture to decode."""

    added: int = 0
    replaced: int = 0
    removed: int = 0
    unchanged: int = 0
    unsearchable: int = 0
    failed: int = 0


def update_sealed_index(
    cipher: str | Path,
    index: str | Path,
    key: Key,
    model: str | Path | None = None,
    *,
    prune: bool = False,
    new_index: bool = False,
) -> SealedReport:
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
    _check_folders(archive, Path(index))
    index = index_folder(index)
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
            if (outcome := attempt(partial(check_file, archive, key), image)).state != DONE:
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
        report = SealedReport(removed=len(gone), unchanged=len(versions) - len(fresh))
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


def _check_folders(archive: Archive, index: Path) -> None:
    if archive.only is None:
        if is_sealed_index(archive.folder):
            raise EvitError(f"{archive.folder} is an index: the order is evit index CIPHER INDEX")
        if index.resolve().is_relative_to(archive.folder.resolve()):
            raise EvitError(f"{index} is inside the cipher folder: put the index beside it")
        check_complete(archive.folder)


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
        cause = (
            f"{printable_name(outcomes[0].name)}: {outcomes[0].note}"
            if outcomes
            else "give a folder that evit encrypt wrote"
        )
        raise EvitError(f"{archive.folder} holds no cipher file to index: {cause}")
    for outcome in outcomes:
        files.add(outcome)
    if keyless := files.done[_KEYLESS]:
        logger.warning(
            "warning: %s would show a server which photos are alike, whatever the index: "
            "encrypt with --scheme sealed to hide that",
            counted(keyless, "keyless file"),
        )
    return versions, set(ids)


def _open(index: Path, key: OwnerKey, encoder: Pretrained | None, new_index: bool) -> Writer:
    if (sealed := PartStore(index).manifest()) is not None:
        manifest = checked_manifest(os.path.realpath(index), sealed, key, new_index=new_index)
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


def _embed(
    writer: Writer, encoder: Pretrained, archive: Archive, key: OwnerKey, ids: list[str], files: Report
) -> Iterator[str]:
    """Yields the id of each photo that has gone in."""
    work, due = (
        partial(attempt, partial(read_photo, archive, key, encoder)),
        time.monotonic() + COMMIT_SECONDS,
    )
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


def _add(writer: Writer, encoder: Pretrained, photos: list[Photo]) -> None:
    vectors = encoder.embed_pixels(np.stack([photo.pixels for photo in photos]))
    for start in range(0, len(photos), PACK_ROWS):
        some = slice(start, start + PACK_ROWS)
        pack = writer.pack({photo.id: photo.thumbnail for photo in photos[some]})
        pairs = zip(photos[some], quantised(vectors[some]), strict=True)
        writer.add([Row(p.id, p.version, p.path, p.date, pack, vector, p.sketch) for p, vector in pairs])
