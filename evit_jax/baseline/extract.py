"""Plain photos to features of the baseline's kind, for the models that were trained on those."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from evit_base.workers import Workers
from evit_jax.baseline.coding import baseline_features, fills_the_blocks
from evit_jax.baseline.stores import check_npz_target, label_columns, write_store
from evit_jax.cipher.report import DONE, Outcome, Report, attempt, progress
from evit_jax.cipher.sources import Source
from evit_jax.errors import EvitError
from evit_jax.jpeg.formats import is_named_as_picture
from evit_jax.jpeg.rendition import decode
from input_pipeline.records import Tags

AS_THEY_ARE, RESIZED = "taken at their own size", "resized to 384 blocks"


def extract_features(
    photos: str | Path,
    out: str | Path,
    labels: str | Path | None = None,
    split_column: str | None = None,
    seed: int = 0,
    jobs: int | None = None,
    *,
    exclude: Iterable[str] = (),
) -> Report:
    """Writes an `.npz` tagged as the baseline's. A photo that cannot be read is named, and left out.

    Args:
        photos: A photo, or a tree of them. Ids are the paths inside it, and rows are in their order.
        out: The file to write.
        labels: A label file, whose `file` column holds ids, with or without their extensions.
        split_column: Its column of train, validation and test.
        seed: With a photo's pixels, it decides the order of that photo's blocks.
        jobs: Photos to work on at once; by default, one for each core.
        exclude: Patterns to leave out, besides thumbnail caches, as `evit encrypt --exclude` takes them.
    """
    source, workers, report = Source.open(photos, globs=exclude), Workers(jobs), Report()
    check_npz_target(out)
    names = sorted(_candidates(source, report))
    if not names:
        raise EvitError(f"{photos} holds no plain photo: give photos, and not their cipher files")
    columns = label_columns(names, labels, split_column)

    def images() -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        work = partial(attempt, partial(_extract, source, seed))
        with closing(workers.map(work, names, len(names))) as outcomes:
            for row, outcome in enumerate(progress(outcomes, len(names), "extracting")):
                report.add(outcome)
                if outcome.state == DONE:
                    yield row, outcome.value.lengths[0], outcome.value.huffman[0]
        if not report.done:
            raise EvitError(f"no plain photo in {photos} could be read: give photos that a viewer opens")

    write_store(out, names, images(), Tags("baseline"), *columns)
    return report


def _candidates(source: Source, report: Report) -> Iterator[str]:
    """The files that are meant as pictures, by name or by content. `report` gets the others."""

    def judge(name: str) -> Outcome:
        named = is_named_as_picture(name) and "/._" not in f"/{name}"
        found = None if named else source.read(name)
        return found if isinstance(found, Outcome) else Outcome(name, DONE, "")

    for found in source.walk():
        outcome = found if isinstance(found, Outcome) else attempt(judge, found)
        if outcome.state == DONE:
            yield outcome.name
        else:
            report.add(outcome)


def _extract(source: Source, seed: int, name: str) -> Outcome:
    if isinstance(found := source.read(name), Outcome):
        return found
    image = decode(found[0])
    note = AS_THEY_ARE if fills_the_blocks(image) else RESIZED
    return Outcome(name, DONE, note, baseline_features(image, seed))
