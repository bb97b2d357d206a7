"""Brings an index up to date with a cipher folder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from evit_base.atomic import sweep_beside
from evit_jax.errors import EvitError
from evit_jax.features.source import list_files, log_sealed, read_many
from evit_jax.jpeg.folder import CipherFiles, iter_cipher_ids, photo_of, server_folder
from evit_jax.search.bad_files import BadFiles
from evit_jax.search.creation import check_folder
from evit_jax.search.index import Index, ModelSource, resolve_model
from evit_jax.search.inventory import Inventory
from evit_jax.search.model_change import change_model
from evit_jax.search.neighbours import SNAPSHOT
from evit_jax.search.plan import Plan, Planner
from evit_jax.search.record import Record

logger = logging.getLogger(__name__)

_BATCH = 256


@dataclass
class UpdateReport:
    """How many images an update touched. The unchanged were not embedded, and `sealed` were passed over."""

    added: int = 0
    replaced: int = 0
    removed: int = 0
    unchanged: int = 0
    failed: int = 0
    sealed: int = 0
    mended: int = 0


def update_index(
    cipher: str | Path,
    index: str | Path,
    model: ModelSource = None,
    *,
    dim: int | None = None,
    copy: bool = False,
    prune: bool = False,
    overwrite: bool = False,
) -> UpdateReport:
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
        overwrite: Let a file replace a stored one that is not its own earlier version.
    """
    check_folder(index)
    source = server_folder(Path(cipher))
    if source and Index.exists(index) and source.samefile(index):
        change = change_model(index, model, dim=dim)
        return UpdateReport(replaced=change.embedded, unchanged=change.unchanged, failed=change.failed)
    copy = copy or source is not None
    files, ids = list_files(cipher, keyless=not copy)
    _check_places(files, Path(index), prune)
    photos, report, failures = [image for image in ids if not photo_of(image)], UpdateReport(), BadFiles()
    for failure in files.failures():
        failures(*failure)
    with ExitStack() as stack:
        opened = stack.enter_context(Index.open(index, model, dim)) if Index.exists(index) else None
        model = opened.model if opened else resolve_model(model)
        copied = _record(files, opened).versions if opened else {}
        plan = Planner(files, opened, model, copy=copy, overwrite=overwrite).plan(photos, copied, failures)
        failures.finish(bool(plan.refer or plan.copy or plan.unchanged))
        opened = opened or stack.enter_context(Index.open(index, model, dim, create=True))
        opened.open_store()
        sweep_beside(opened.path / SNAPSHOT)

        trashed, report.unchanged = opened.trash_files, len(plan.unchanged)
        if plan.moved:
            opened.relocate(plan.moved, files.folder.resolve())
        total = len(plan.copy) + sum(map(len, plan.refer.values()))
        with tqdm(total=total, unit="file", disable=None, leave=False) as progress:
            _refer(opened, files, plan, report, failures, progress)
            if copy or plan.copy:
                _copy(opened, files, plan, report, failures, progress)
        if files.is_whole:
            report.removed = _remove(opened, files, set(photos), plan, prune)
        opened.tidy()
        if (trashed := opened.trash_files - trashed) > 0:
            some = "1 stored file" if trashed == 1 else f"{trashed:,} stored files"
            logger.warning("%s went to the trash: evit trash %s lists or empties it", some, index)
    report.failed, report.sealed = failures.count, plan.sealed
    log_sealed(report.sealed)
    return report


def _check_places(files: CipherFiles, index: Path, prune: bool) -> None:
    if files.only is None and index.resolve().is_relative_to(files.folder.resolve()):
        raise EvitError(f"{index} is inside the cipher folder: put the index beside it")
    if files.served and index.is_dir() and not Index.exists(index) and any(iter_cipher_ids(index, [])):
        raise EvitError(f"{files.folder} is an index: the order is evit index CIPHER INDEX")
    if prune and files.only is not None:
        raise EvitError("--prune would remove every other image: give it a whole cipher folder")


def _record(files: CipherFiles, index: Index) -> Record:
    """It lies in the cipher folder, so it moves with that, and another folder at the same path lacks it."""
    return Record(files.folder, f"copied to {index.store_id}")


def _refer(
    index: Index, files: CipherFiles, plan: Plan, report: UpdateReport, fail: BadFiles, progress: tqdm
) -> None:
    for entries in plan.refer.values():
        for ids, features, tags in read_many(files, entries, _BATCH, fail):
            vectors = index.embedder(features)
            replaced = index.add(
                [entries[image] for image in ids], vectors, index.fingerprint, tags, trash=True
            )
            report.added += len(ids) - replaced
            report.replaced += replaced
            progress.update(len(ids))


def _copy(
    index: Index, files: CipherFiles, plan: Plan, report: UpdateReport, fail: BadFiles, progress: tqdm
) -> None:
    index.upgrade()
    index.check_files(plan.digests, read=True)
    with ExitStack() as stack:
        source = stack.enter_context(Inventory(files.folder)) if files.served else None
        record = _record(files, index)
        stack.callback(record.save)
        for image in record.versions.keys() - plan.copied.keys():
            record.note(image, None)
        for image, version in plan.unchanged.items():
            record.note(image, version)
        for image, (version, replaces, mends) in plan.copy.items():
            # A copy that has rotted in another index must not get a fresh digest here.
            digest = entry.sha256 if source and (entry := source.entry(image)) else None
            try:
                pieces = _pieces(files.path(image))
                index.put(image, pieces, replaces=replaces, sha256=digest or mends, trash=True)
            except EvitError as error:
                fail(image, error)
            else:
                record.note(image, version)
                report.added += not replaces
                report.replaced += bool(replaces and not mends)
                report.mended += bool(mends)
            progress.update()


def _pieces(path: Path) -> Iterator[bytes]:
    """A source that cannot be read is one bad file, while an OSError from the index stops the update."""
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                yield piece
    except OSError as error:
        raise EvitError(f"cannot be read ({error.strerror}): restore it from a copy") from error


def _remove(index: Index, files: CipherFiles, present: set[str], plan: Plan, prune: bool) -> int:
    folder, entries = files.folder.resolve(), index.entries() if files.only is None else ()
    gone = [entry.id for entry in entries if entry.id not in present and (prune or entry.folder == folder)]
    removed = index.delete(gone + plan.now_sealed, trash=True) if gone or plan.now_sealed else 0
    if plan.now_sealed:
        index.erase_deleted()
    return removed
