"""Carries a source's deletions and moves to its cipher folder, by way of the trash."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from evit_base.atomic import writing_into
from evit_base.guard import check_writable
from evit_base.text import printable_name
from evit_base.trash import Trash
from evit_jax.cipher.codec import Record
from evit_jax.cipher.encryption import Encryption
from evit_jax.cipher.keys import canonical
from evit_jax.cipher.label_file import check_replaceable, trash_rows
from evit_jax.cipher.origins import Origin, SeenFiles, read_origins, short_digest, write_origin
from evit_jax.cipher.report import DONE, FAILED, Outcome, Report, attempt, counted
from evit_jax.cipher.sources import Source
from evit_jax.cipher.stored import Archive, read_record
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import deletion_mark, photo_of, short_id

logger = logging.getLogger(__name__)

PRUNED = "moved to the trash"

_GONE = "gone"
_UNRECORDED = "of no recorded source"
_FOREIGN = "of other sources, or of other cards at this path"
_PASSED_OVER = "excluded or skipped"
_WHOLE = "with originals, which --search-only never prunes"


def check_prunable(job: Encryption, is_recorded: bool) -> None:
    """Raises, before any work, if the run could not be trusted to prune."""
    if not is_recorded:
        raise EvitError(
            "--prune must see a whole folder of photos, and a shard, a single file or a dataset is not one: "
            "run it on the folder with no --shard, or encrypt into a new cipher folder"
        )
    check_replaceable(job)
    read_origins(job.out, job.key, strict=True)


def _entries(origin: Origin) -> list[tuple[int, int]]:
    return origin.entries[["id", "content"]].tolist()


class _Fate:
    """Says of each cipher file that a run did not meet whether it goes, or why it stays."""

    def __init__(self, job: Encryption, own: Origin, report: Report) -> None:
        self._job = job
        self._own = dict(_entries(own))
        self._others: dict[int, list[int]] = {}
        for origin in read_origins(job.out, job.key, strict=True):
            for short, content in _entries(origin) if origin[:2] != own[:2] else ():
                self._others.setdefault(short, []).append(content)
        self._present = {hash(canonical(name)) for name in _names(job.source, report)}

    def __call__(self, image_id: str) -> Outcome:
        if (short := short_id(image_id)) not in self._own:
            return Outcome(image_id, DONE, _FOREIGN if short in self._others else _UNRECORDED)
        header, record = read_record(Path(self._job.out, image_id), self._job.key)
        return Outcome(image_id, DONE, self._verdict(short, record, header.search_only), record.path)

    def _verdict(self, short: int, record: Record, search_only: bool) -> str:
        job, content = self._job, self._own[short]
        # A folder above may now be a link, or a broken one, as to a disk that is not mounted.
        paths = itertools.accumulate(record.path.split("/"), "{}/{}".format)
        if job.source.passes_over(record.path) or any(hash(canonical(p)) in self._present for p in paths):
            return _PASSED_OVER
        if content != short_digest(record.digest) or content in self._others.get(short, ()):
            return _FOREIGN
        # A file that was only moved would be left with no backup.
        return _WHOLE if job.options.search_only and not search_only else _GONE


def _names(source: Source, report: Report) -> Iterator[str]:
    for entry in source.walk():
        if isinstance(entry, Outcome) and entry.state == FAILED:
            report.add(entry)
        yield entry if isinstance(entry, str) else entry.name


def _survey(job: Encryption, own: Origin, seen: SeenFiles, report: Report) -> dict[str, list[Outcome]]:
    """The cipher files that the run did not meet, by verdict."""
    archive, met = Archive(Path(job.out)), set(seen.entries["id"].tolist())
    archive.count(report)
    fate_of, verdicts = _Fate(job, own, report), dict[str, list[Outcome]]()
    for image_id in archive.ids():
        if photo_of(image_id) is None and short_id(image_id) not in met:
            outcome = attempt(fate_of, image_id)
            if outcome.state == DONE:
                verdicts.setdefault(outcome.note, []).append(outcome)
            else:
                report.add(outcome)
    return verdicts


def _remove(job: Encryption, ids: list[str]) -> None:
    """A photo's own file goes last, so that a run which is killed leaves nothing that the next overlooks."""
    for folder in {Path(job.out, image_id).parent for image_id in ids}:
        check_writable(folder)
    trash = Trash(job.out)
    trash_rows(job, set(ids), trash)
    for image_id in ids:
        for view in list(job.views_of(image_id)):
            trash.put(view)
        (mark := deletion_mark(job.out, image_id)).parent.mkdir(exist_ok=True)
        mark.touch()
        trash.put(image_id)
        job.unrendered.discard(image_id)


def prune_source(job: Encryption, own: Origin | None, seen: SeenFiles, report: Report, *, yes: bool) -> None:
    """Lists the cipher files whose photos have left the source and, with `yes`, moves them to the trash.

    Args:
        own: The source's record, which already holds what this run has `seen`.
    """
    verdicts = _survey(job, own, seen, report) if own and report.ok else {}
    if own is None or not report.ok:
        logger.warning("nothing is pruned after a failure: put it right, or --exclude it, and run again")
        return
    gone = sorted(verdicts.pop(_GONE, []), key=lambda outcome: outcome.value)
    # A file that another source has too is left to that source alone.
    forgotten = {short_id(outcome.name) for outcome in gone + verdicts.get(_FOREIGN, []) if outcome.value}
    if yes and forgotten:
        with writing_into(Path(job.out)):
            _remove(job, [outcome.name for outcome in gone])
            entries = own.entries[[short not in forgotten for short in own.entries["id"].tolist()]]
            write_origin(job.out, job.key, own._replace(entries=entries))
    for outcome in gone:
        fate = PRUNED if yes else "would go to the trash"
        logger.warning(
            "%s: gone from the source; %s %s", *map(printable_name, (outcome.value, outcome.name)), fate
        )
    if verdicts:
        left = "; ".join(f"{counted(len(files), 'file')} {why}" for why, files in sorted(verdicts.items()))
        logger.warning("--prune leaves %s", left)
    if not gone:
        logger.info("nothing to prune")
    elif yes:
        report.done[PRUNED] = len(gone)
    else:
        logger.warning("%s would go to the trash: run again with --yes", counted(len(gone), "file"))
