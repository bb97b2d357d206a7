"""Features as a `tf.data.Dataset`: for your own loop, and for the trainer's when the rows do not fit.

tf.data shuffles and batches row numbers, and only then are the rows read, so a shuffle is exact and holds
no features. TensorFlow has no operation that reads either kind of store by row: that one is the store's.
"""

import atexit
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from evit_base.errors import DataError
from evit_base.locations import Location
from input_pipeline.records import BATCHES_AHEAD, BLOCKS, HUFFMAN, LENGTHS, Catalogue, Features, FeatureStore
from input_pipeline.store import open_features

if TYPE_CHECKING:
    import tensorflow


def dataset(
    features: Location | FeatureStore,
    split: str | None = "train",
    batch_size: int = 128,
    seed: int | None = 0,
    *,
    drop_remainder: bool = False,
) -> "tensorflow.data.Dataset":
    """One epoch of a split, in batches. Each pass over it, as under `repeat`, is shuffled anew.

    Args:
        features: What `evit extract` wrote, or an open store.
        split: Such as `train` or `test`, or None for every row. Only `train` includes the photos' views.
            Features that have no split are all `train`.
        batch_size: The last batch may be smaller, unless `drop_remainder` leaves it out.
        seed: Decides the order. With None, rows come in the store's order.

    Returns:
        Dicts of `lengths` uint8 [batch, 384, 128], `huffman` int32 [batch, 522], `row` int64 [batch], the
        rows in the store, and `label` int32 [batch], a place in `catalogue.classes`, or -1 for no label.
    """
    store = features if isinstance(features, FeatureStore) else open_features(features)
    if batch_size < 1:
        raise DataError(f"batch_size is {batch_size}: it must be at least 1")
    rows, tf = _rows_in(store.catalogue, split), import_tensorflow()
    labels = tf.constant(store.catalogue.class_numbers, tf.int32)
    order = tf.data.Dataset.from_tensor_slices(rows)
    if seed is not None:
        order = order.shuffle(len(rows), seed)
    batches = _with_features(order.batch(batch_size, drop_remainder), store.read, store.readers(batch_size))
    labelled = tf.autograph.experimental.do_not_convert(
        lambda batch: batch | {"label": tf.gather(labels, batch["row"])}
    )
    return batches.map(labelled).prefetch(BATCHES_AHEAD)


def _rows_in(catalogue: Catalogue, split: str | None) -> np.ndarray:
    rows = np.arange(len(catalogue.ids)) if split in (None, "train") else catalogue.photo_rows
    splits = np.full(len(catalogue.ids), "train") if catalogue.splits is None else catalogue.splits
    rows = rows if split is None else rows[splits[rows] == split]
    if not len(rows):
        known = ", ".join(sorted(set(splits.tolist()) - {""})) or "none"
        raise DataError(f"the features have no rows in a split {split!r}: their splits are {known}")
    return rows


def read_rows(store: FeatureStore, rows: Iterable[np.ndarray]) -> Generator[Features, None, None]:
    """The features of each array of `rows`, in order. All have one shape. Another thread draws them."""
    rows = iter(rows)
    if (first := next(rows, None)) is None:
        return
    tf = import_tensorflow()
    # TensorFlow would print an error's traceback and raise one of its own, so errors are passed round it.
    failures: list[Exception] = []

    def numbers() -> Iterator[np.ndarray]:
        try:
            yield first
            yield from rows
        except Exception as error:
            failures.append(error)

    def read(batch: np.ndarray) -> Features:
        try:
            return store.read(batch)
        except Exception as error:
            failures.append(error)
            return Features.empty(batch.shape)

    order = tf.data.Dataset.from_generator(numbers, output_signature=tf.TensorSpec(np.shape(first), tf.int64))
    batches = _with_features(order, read, store.readers(np.size(first)))
    iterators = [batches.prefetch(BATCHES_AHEAD).as_numpy_iterator()]
    # A reading thread that is still running when the interpreter ends would abort the process.
    atexit.register(stop := iterators.clear)
    # By the time that an abandoned stream is closed, the interpreter may have emptied its modules.
    unregister = atexit.unregister
    try:
        while (batch := next(iterators[0], None)) and not failures:
            yield Features(batch["lengths"], batch["huffman"])
    finally:
        stop()
        unregister(stop)
    if failures:
        raise failures[0]


def _with_features(
    order: "tensorflow.data.Dataset", read: Callable[[np.ndarray], Features], readers: int
) -> "tensorflow.data.Dataset":
    """Reads each batch of row numbers, `readers` of them at once."""
    tf = import_tensorflow()

    @tf.autograph.experimental.do_not_convert
    def fetch(rows: Any) -> dict[str, Any]:
        lengths, huffman = tf.numpy_function(read, [rows], (tf.uint8, tf.int32), stateful=False)
        lengths.set_shape([*rows.shape, BLOCKS, LENGTHS])
        huffman.set_shape([*rows.shape, HUFFMAN])
        return {"lengths": lengths, "huffman": huffman, "row": rows}

    return order.map(fetch, readers, deterministic=True)


def import_tensorflow() -> ModuleType:
    """Imports TensorFlow without its start-up messages, and leaves the accelerators to JAX."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf
