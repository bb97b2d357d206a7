"""Which photos train and which validate, which each step draws, and what is worked out from them once."""

import hashlib
import io
import logging
import math
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from evit_base.errors import EvitError
from evit_base.outputs import atomic_file
from evit_jax.models import posterior
from evit_jax.models.encoder import EncoderConfig, Variables, in_chunks
from evit_jax.models.fitting import nearest
from evit_jax.objectives.objective import Batch, Files
from evit_jax.training.cluster import from_leader, is_leader, shared_out, together
from evit_jax.training.config import Config, ValidationConfig
from input_pipeline.records import Catalogue, FeatureStore
from input_pipeline.sampler import batch_positions

logger = logging.getLogger(__name__)

# Ranking takes time in the square of the count, and more photos than this add no certainty that matters.
MOST_HELD_OUT = 10_000
# Fewer would choose the best model by chance.
FEWEST_HELD_OUT = 8
SMALLEST_CLASS = 8
STATISTICS_SAMPLE = 8192
SUMMARY_BYTES = 1 << 29
_READ_AT_ONCE = 1024


class Split(NamedTuple):
    """Rows of photos. A view goes wherever its photo goes. `validation` is empty if there is none."""

    train: np.ndarray
    validation: np.ndarray


def photos_in(catalogue: Catalogue, split: str) -> np.ndarray:
    """The rows of the photos in `split`. Without a split column, every photo is a training photo."""
    rows = catalogue.photo_rows
    if catalogue.splits is not None:
        rows = rows[catalogue.splits[rows] == split]
    elif split != "train":
        rows = rows[:0]
    if split == "train" and not len(rows):
        raise EvitError("the features have no train rows: extract them with another --split-column")
    return rows


def split_photos(catalogue: Catalogue, settings: ValidationConfig, seed: int) -> Split:
    """The data's own validation rows, or else a seeded cut from its train rows."""
    train, labels = photos_in(catalogue, "train"), catalogue.labels
    without = Split(train, train[:0])
    if not settings.fraction:
        return without
    if labels is None:
        logger.info("no validation, because the features have no labels: the last model is kept")
        return without
    held = photos_in(catalogue, "validation")
    held, fewest = held[labels[held] != ""], 0
    if not len(held):
        labelled = train[labels[train] != ""]
        cut = _cut_images if settings.by == "images" else _cut_classes
        fraction = min(settings.fraction, MOST_HELD_OUT / max(len(labelled), 1))
        classes = _shuffled_classes(labelled, labels[labelled], np.random.default_rng([seed, 3]))
        held, fewest = np.sort(np.concatenate([train[:0], *cut(classes, fraction)])), FEWEST_HELD_OUT
    sizes = np.unique(labels[held], return_counts=True)[1]
    if len(held) < fewest or len(sizes) < 2 or sizes.max() < 2:
        logger.info("no validation, because there are too few labelled photos: the last model is kept")
        return without
    return Split(np.setdiff1d(train, held), held)


def _shuffled_classes(rows: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """Each class's rows. Both the classes and their rows are in random order."""
    shuffled = random.permutation(len(rows))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    classes = np.split(rows[order], np.unique(labels[order], return_index=True)[1][1:])
    return [classes[index] for index in random.permutation(len(classes))]


def _cut_images(classes: list[np.ndarray], fraction: float) -> list[np.ndarray]:
    """The same share of each class. A lone photo has nothing to find, so some small classes give a pair."""
    held, small = [], []
    for rows in classes:
        count = min(round(fraction * len(rows)), len(rows) - 1)
        if count >= 2:
            held.append(rows[:count])
        elif len(rows) >= SMALLEST_CLASS:
            small.append(rows)
    wanted = max(fraction * sum(map(len, small)), FEWEST_HELD_OUT - sum(map(len, held)))
    return held + [rows[:2] for rows in small[: math.ceil(wanted / 2)]]


def _cut_classes(classes: list[np.ndarray], fraction: float) -> list[np.ndarray]:
    """Two classes or more, if that leaves two to train on."""
    count = min(max(round(fraction * len(classes)), 2), max(len(classes) - 2, 0))
    return [rows for rows in classes if len(rows) > 1][:count]


@dataclass(frozen=True)
class Examples:
    """The training photos, with their views and their neighbours. A slot is a place in `rows`.

    Attributes:
        classes: The class names, in the order of their numbers.
        rows: Store rows, grouped by photo: the photo's own and those of its views.
        starts: The slot at which each photo's group begins, and the one after the last.
        table: Each slot's label, owner, arrays and summary. The features stay in the store.
        digest: Of the objective's own arrays, if it has any.
        neighbours: [photos, count], the photos that may serve as each one's positive, itself included.
    """

    config: Config
    classes: np.ndarray
    rows: np.ndarray
    starts: np.ndarray
    table: Batch
    digest: str | None = None
    neighbours: np.ndarray | None = None

    @cached_property
    def photos(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def has_views(self) -> bool:
        return len(self.rows) > self.photos

    @property
    def neighbour_count(self) -> int:
        """In a small collection, a photo's nearest others are seldom of its kind."""
        return min(self.config.objective_config.neighbours, self.photos // 20)

    @cached_property
    def sources(self) -> int:
        """Rows read for one example: two if a later view may come from another file."""
        return 2 if self.config.objective_config.views > 1 and (self.has_views or self.neighbour_count) else 1

    @property
    def summary_width(self) -> int:
        """Of the summaries that are worked out before the first step. Zero where that would save no time."""
        config, width = self.config, self.config.model.summary_width
        reordered = config.augment.reorders and config.model.uses_positions
        useful = config.steps * config.batch_size > len(self.rows) and not reordered
        return width if useful and 4 * len(self.rows) * width <= SUMMARY_BYTES else 0

    def slots(self, rows: np.ndarray) -> np.ndarray:
        """The slots of these store rows."""
        order = np.argsort(self.rows)
        return order[np.searchsorted(self.rows, rows, sorter=order)]

    def draw(self, step: int) -> np.ndarray:
        """The slots [batch, sources] of the whole batch at `step`, from 0. They follow from the seed."""
        config = self.config
        photos = positives = batch_positions(config.seed, step, self.photos, config.batch_size)
        random = np.random.Generator(np.random.PCG64([config.seed, step, 1]))
        if self.neighbours is not None:
            positives = self.neighbours[photos, random.integers(self.neighbours.shape[1], size=len(photos))]
        chosen = np.array([photos, positives][: self.sources]).T
        first = self.starts[chosen]
        return random.integers(first, self.starts[chosen + 1]) if self.has_views else first


def training_examples(config: Config, catalogue: Catalogue, photo_rows: np.ndarray) -> Examples:
    """Gathers the photos at `photo_rows` and their views. No other row is ever read."""
    photo_rows = np.sort(photo_rows)
    classes, owners = np.array([], str), np.arange(len(photo_rows))
    if config.supervised:
        name = type(config.objective_config).__name__.removesuffix("Config")
        if catalogue.labels is None:
            raise EvitError(f"{name} needs labels: extract with --labels, or use a config that needs none")
        photo_rows = photo_rows[catalogue.labels[photo_rows] != ""]
        classes, owners = np.unique(catalogue.labels[photo_rows], return_inverse=True)
        if len(classes) < 2:
            raise EvitError(f"{name} needs training photos of two labels or more: check the labels file")
    if config.model.fits and config.model.fits_labels and catalogue.labels is None:
        raise EvitError("the model is set to fit its statistics to labels: extract with --labels")
    if len(photo_rows) < 2:
        raise EvitError(f"training needs two photos or more, and the train rows hold {len(photo_rows)}")
    rows = np.flatnonzero(np.isin(catalogue.photos, photo_rows))
    rows = rows[np.argsort(catalogue.photos[rows], kind="stable")]
    photos = catalogue.photos[rows]
    starts = np.append(np.searchsorted(photos, photo_rows), len(rows))
    owners = np.repeat(owners, np.diff(starts)).astype(np.int32)
    labels = owners if config.supervised else photos.astype(np.int32)
    arrays, digest = _own_arrays(config, Files(rows, catalogue.ids[rows], catalogue.ids[photos]))
    return Examples(config, classes, rows, starts, Batch(None, None, labels, owners, arrays), digest)


def assumed_examples(config: Config, photos: int, classes: int) -> Examples:
    """For a plan that has no data. Only their shapes mean anything."""
    rows, none = np.arange(photos, dtype=np.int32), np.array([], str)
    arrays = _own_arrays(config, Files(rows[:0], none, none))[0]
    arrays = {name: np.zeros((photos, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
    names = np.arange(classes * config.supervised).astype(str)
    return Examples(config, names, rows, np.arange(photos + 1), Batch(None, None, rows, rows, arrays))


def _own_arrays(config: Config, files: Files) -> tuple[dict[str, np.ndarray], str | None]:
    """The objective's arrays, in the types that a device has, and the digest of what they were made from."""
    objective, digest = config.objective_config, hashlib.sha256()
    given = objective.arrays(config, files) if config.model.learns else {}
    if not (given := {name: np.asarray(array) for name, array in given.items()}):
        return {}, None
    arrays = {name: np.asarray(array) for name, array in objective.fit_arrays(config, given).items()}
    for name, array in [*given.items(), *arrays.items()]:
        if array.shape[:1] != files.rows.shape or array.dtype.kind in "OSUMm":
            raise EvitError(
                f"the objective's array {name!r} is {array.dtype} {list(array.shape)}: "
                f"give numbers, with an entry for each of the {len(files.rows):,} files"
            )
    for name, array in sorted(given.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    narrowed = {name: each.astype(jax.dtypes.canonicalize_dtype(each.dtype)) for name, each in arrays.items()}
    return narrowed, digest.hexdigest()[:16]


def fit_statistics(examples: Examples, store: FeatureStore) -> Variables:
    """The encoder's statistics, fitted to a seeded sample of the training photos and of their views."""
    config, photo_of = examples.config, store.catalogue.photos
    if not config.model.fits:
        return {}
    rows = np.sort(np.concatenate(_sample(examples, store)))
    classes = None
    if config.supervised or config.model.fits_labels:
        classes = np.asarray(store.catalogue.labels)[rows]
    return config.model.fit_statistics(store.read(rows), np.searchsorted(rows, photo_of[rows]), classes)


def fit_vote(examples: Examples, store: FeatureStore, statistics: Variables) -> Variables | None:
    """The encoder's vote, if it has one. It follows from the seed, so no checkpoint holds it."""
    encoder, catalogue = examples.config.model, store.catalogue
    wanted = examples.config.supervised and encoder.posterior and encoder.vote
    if not wanted or len(examples.classes) > posterior.VOTE_CLASSES:
        return None
    photos, views = _sample(examples, store)
    rows = np.sort(np.concatenate([photos, views])[:STATISTICS_SAMPLE])
    vote: Variables = {}
    if encoder.summary_width:
        summaries = _summaries_at(examples, store, statistics, rows)
    else:
        vote["summary"], summaries = posterior.fit_own_summary(store.read(rows).lengths)
    labels = np.asarray(examples.table.labels)[examples.slots(rows)]
    owners = np.searchsorted(rows, catalogue.photos[rows])
    # The network sees every photo, so it counts for more as the voters become a smaller part of them.
    vote["share"] = np.float32(encoder.vote * len(photos) / examples.photos)
    return vote | posterior.fit_vote(summaries, owners, labels, len(examples.classes))


def _sample(examples: Examples, store: FeatureStore) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a seeded sample of the training photos, and of a sample of those photos' views."""
    photo_of, random = store.catalogue.photos, np.random.default_rng([examples.config.seed, 2])
    is_photo = photo_of[examples.rows] == examples.rows
    photos = random.permutation(examples.rows[is_photo])[:STATISTICS_SAMPLE]
    views = random.permutation(examples.rows[~is_photo & np.isin(photo_of[examples.rows], photos)])
    return photos, views[:STATISTICS_SAMPLE]


def prepared(
    examples: Examples, store: FeatureStore, statistics: Variables, path: epath.Path, run: str
) -> Examples:
    """Adds the summaries and the neighbours. Every host calls it, and does its share of the work.

    They are kept at `path`, where a restart finds them if it has the same `run` and statistics.
    """
    if not (examples.summary_width or examples.neighbour_count):
        return examples
    blank = {
        "summaries": np.zeros((len(examples.rows), examples.summary_width), np.float32),
        "neighbours": np.zeros((examples.photos, 1 + examples.neighbour_count), np.int32),
    }
    described = f"{run}{jax.tree.map(np.shape, blank)}".encode()
    key = hashlib.sha256(
        b"".join([described, *map(np.ndarray.tobytes, jax.tree.leaves(statistics))])
    ).hexdigest()
    kept = None
    # A file that is missing or damaged costs only the time to make it again.
    with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        if is_leader():
            with np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes())) as file:
                kept = {name: file[name] for name in blank} if file["key"] == key else None
    if from_leader(np.array(kept is not None)):
        return _holding(examples, **from_leader(kept or blank))

    summaries, neighbours = blank["summaries"], np.arange(examples.photos, dtype=np.int32)[:, None]
    if examples.summary_width:
        summaries = shared_out(partial(_summaries, examples.config.model, statistics, store), examples.rows)
    if count := examples.neighbour_count:
        vectors = _likenesses(_holding(examples, summaries, neighbours), store, statistics)
        others = shared_out(lambda own: nearest(vectors, count, own).astype(np.int32), neighbours[:, 0])
        neighbours = np.column_stack([neighbours, others])
    with together():
        if is_leader():
            with atomic_file(path) as out:
                np.savez(out, key=key, summaries=summaries, neighbours=neighbours)
    return _holding(examples, summaries, neighbours)


def _holding(examples: Examples, summaries: np.ndarray, neighbours: np.ndarray) -> Examples:
    table = examples.table._replace(summaries=summaries if summaries.size else None)
    return replace(examples, table=table, neighbours=neighbours if examples.neighbour_count else None)


def _likenesses(examples: Examples, store: FeatureStore, statistics: Variables) -> np.ndarray:
    """For each photo, a vector whose cosines find its neighbours."""
    config, rows = examples.config, store.catalogue.photos[examples.rows[examples.starts[:-1]]]
    guide = config.objective_config.guide(config.model)
    if guide is not config.model:
        table = examples.table._replace(summaries=None)
        examples = replace(examples, config=replace(config, model=guide), table=table)
        with together():
            statistics = fit_statistics(examples, store)
    return shared_out(
        lambda own: guide.likeness(statistics, _summaries_at(examples, store, statistics, own)), rows
    )


def _summaries_at(
    examples: Examples, store: FeatureStore, statistics: Variables, rows: np.ndarray
) -> np.ndarray:
    if examples.table.summaries is None:
        return _summaries(examples.config.model, statistics, store, rows)
    return examples.table.summaries[examples.slots(rows)]


def _summaries(
    encoder: EncoderConfig, statistics: Variables, store: FeatureStore, rows: np.ndarray
) -> np.ndarray:
    batches = store.stream(np.split(rows, range(_READ_AT_ONCE, len(rows), _READ_AT_ONCE)))
    summarise = encoder.summarise
    return np.concatenate([in_chunks(summarise, statistics, batch.lengths) for batch in batches])
