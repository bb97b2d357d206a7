"""Brings an index up to date with a cipher folder."""

import logging
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from tqdm import tqdm

from evit_base.errors import EvitError, printable
from evit_base.outputs import sweep_beside
from evit_jax.features.source import list_files, log_sealed, read_many
from evit_jax.jpeg.folder import (
    SEALED_LABELS,
    CipherFiles,
    check_id,
    iter_cipher_ids,
    photo_of,
    server_folder,
)
from evit_jax.jpeg.header import Header
from evit_jax.models.model import Model
from evit_jax.search.database import Entry
from evit_jax.search.index import Index, ModelSource, check_folder, check_quality, resolve_model
from evit_jax.search.model_change import change_model
from evit_jax.search.neighbours import SNAPSHOT
from evit_jax.search.protocol import Tally, peek, refuse_view, version_of
from evit_jax.search.sync import BadFiles, LocalFolder, Sender
from input_pipeline.records import Tags

logger = logging.getLogger(__name__)

_BATCH = 256


def update_index(
    cipher: str | Path,
    index: str | Path,
    model: ModelSource = None,
    *,
    dim: int | None = None,
    copy: bool = False,
    prune: bool = False,
    overwrite: bool = False,
) -> Tally:
    """Makes or updates an index from a cipher file or folder, embedding only what is new or changed.

    Images whose files have gone from that folder, or are now sealed, are removed. A bad file or a conflict is
    logged and left out. A stored file that is given up goes to the trash. An interrupted update keeps what
    it has done.

    Args:
        cipher: What `evit encrypt` wrote, whose views are passed over; or another index, whose files are
            always copied; or `index` itself, which is `change_model`.
        index: The index's folder.
        model: For a new index: a model, or what `load_model` takes.
        dim: For a new index: one of the model's smaller sizes.
        copy: Keep the files inside the index, sealed ones too, and mend the copies that are damaged.
        prune: Also remove the images that came from other folders or by upload.
        overwrite: Settles each conflict with a stored file for ours.
    """
    check_folder(index)
    source = server_folder(Path(cipher))
    if source and Index.exists(index) and source.samefile(index):
        return change_model(index, model, dim=dim)
    copy = copy or source is not None
    files, ids = list_files(cipher, keyless=not copy)
    _check_places(files, Path(index), prune)
    photos, report, failures = [image for image in ids if not photo_of(image)], Tally(), BadFiles()
    for failure in files.failures():
        failures(*failure)
    with ExitStack() as stack:
        opened = stack.enter_context(Index.open(index, model, dim)) if Index.exists(index) else None
        model = opened.model if opened else resolve_model(model)
        headers = _headers(files, photos, model, opened.tags if opened else Tags(), copy, failures)
        failures.finish(any(copy or not header.is_sealed for header in headers.values()))
        opened = opened or stack.enter_context(Index.open(index, model, dim, create=True))
        opened.open_disk()
        opened.upgrade()
        sweep_beside(opened.path / SNAPSHOT)

        trashed, folder = opened.trash_files, LocalFolder(files, str(opened.store_id))
        to_store = list(headers) if copy else _follow(opened, files, headers, report, failures)
        to_store += [SEALED_LABELS] if copy and files.only is None and files.holds(SEALED_LABELS) else []
        sender = Sender(folder, opened, "the index", failures, overwrite)
        for step in sender.run(tqdm(to_store, unit="file", disable=None, leave=False, delay=1)):
            report.count(step)
        if files.only is None and files.is_whole:
            report.removed += _remove(opened, folder, set(photos), copy, prune)
        opened.tidy()
        if (trashed := opened.trash_files - trashed) > 0:
            some = "1 stored file" if trashed == 1 else f"{trashed:,} stored files"
            logger.info("%s went to the trash: evit trash %s lists or empties it", some, index)
    report.failed = failures.count
    log_sealed(report.unsearchable)
    return report


def _check_places(files: CipherFiles, index: Path, prune: bool) -> None:
    if files.only is None and index.resolve().is_relative_to(files.folder.resolve()):
        raise EvitError(f"{index} is inside the cipher folder: put the index beside it")
    if files.served and index.is_dir() and not Index.exists(index) and any(iter_cipher_ids(index, [])):
        raise EvitError(f"{files.folder} is an index: the order is evit index CIPHER INDEX")
    if prune and files.only is not None:
        raise EvitError("--prune would remove every other image: give it a whole cipher folder")


def _headers(
    files: CipherFiles, photos: list[str], model: Model, held: Tags, whole: bool, fail: BadFiles
) -> dict[str, Header]:
    """Those of the files that suit the model, and the quality that is `held` or else comes first."""
    headers, check_model = {}, cache(model.check_features)
    for image in tqdm(photos, desc="comparing", unit="file", disable=None, leave=False, delay=1):
        try:
            header = peek(files.path(check_id(image)), whole=whole)
            if not header.is_sealed:
                refuse_view(header)
                check_model(tags := Tags(header.scheme, header.quality))
                check_quality(held, tags)
                held = held if held.quality else tags
            headers[image] = header
        except (EvitError, OSError) as error:
            fail(image, error)
    return headers


def _follow(
    index: Index, files: CipherFiles, headers: dict[str, Header], report: Tally, fail: BadFiles
) -> list[str]:
    """Notes where each keyless file is, and embeds the new ones. The folder wins, since no file is lost so.

    Returns the ids under which the index stores another file. Those are backups, and remain so.
    """
    folder, stored, moved, now_sealed = files.folder.resolve(), [], [], []
    fresh: dict[Tags, dict[str, Entry]] = {}
    for image, header in headers.items():
        entry, has_vector = index.entry(image), index.has_vector(image)
        if header.is_sealed and not has_vector:
            report.unsearchable += 1
        elif entry and has_vector and entry.version == version_of(header):
            report.unchanged += 1
            moved += [image] if entry.folder not in (None, folder) else []
        elif entry and entry.stored:
            stored.append(image)
        elif header.is_sealed:
            report.unsearchable += 1
            now_sealed.append(image)
        else:
            if entry and entry.folder not in (None, folder):
                logger.info("%s: replaces the one in %s", printable(image), printable(str(entry.folder)))
            entries = fresh.setdefault(Tags(header.scheme, header.quality), {})
            entries[image] = Entry(image, folder=folder).described(header)
    index.relocate(moved, folder)
    if now_sealed:
        report.removed = index.forget(now_sealed)
        index.erase_deleted()
    with tqdm(total=sum(map(len, fresh.values())), unit="file", disable=None, leave=False) as progress:
        for entries in fresh.values():
            for ids, features, tags in read_many(files, entries, _BATCH, fail):
                vectors = index.embedder(features)
                replaced = index.add([entries[i] for i in ids], vectors, index.fingerprint, tags, trash=True)
                report.added += len(ids) - replaced
                report.replaced += replaced
                progress.update(len(ids))
    return stored


def _remove(index: Index, folder: LocalFolder, present: set[str], copy: bool, prune: bool) -> int:
    """Only an index that keeps copies records its deletions."""
    here, kept = folder.path.resolve(), {*present, SEALED_LABELS}
    gone = [entry.id for entry in index.entries() if entry.id not in kept and (prune or entry.folder == here)]
    if not copy:
        return index.forget(gone)
    index.delete(gone, trash=True)
    for deletion in index.check_files(dict.fromkeys(gone, ""), deleted=True):
        folder.agree(deletion.id, deletion.version)
    return len(gone)
