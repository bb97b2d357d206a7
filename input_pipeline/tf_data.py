"""tf.data, which fetches, parses and prefetches batches while the accelerator works."""

import os
from collections.abc import Iterable, Iterator
from types import ModuleType

from input_pipeline.records import BLOCKS, LENGTHS, Features

_BATCHES_AHEAD = 2


def import_tensorflow() -> ModuleType:
    """Imports TensorFlow without its start-up messages, and leaves the accelerators to JAX."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf


def parsed(batches: Iterable[list[bytes]]) -> Iterator[Features]:
    """Parses batches of serialised examples, in order. `batches` is drawn from in the background."""
    tf = import_tensorflow()
    failures: list[Exception] = []

    def fetch() -> Iterator[list[bytes]]:
        # TensorFlow would wrap an error in one of its own, with a traceback for its message.
        try:
            yield from batches
        except Exception as error:
            failures.append(error)

    def parse(records: object) -> tuple[object, object]:
        field = tf.io.FixedLenFeature([], tf.string)
        example = tf.io.parse_example(records, {"lengths": field, "huffman": field})
        return tf.io.decode_raw(example["lengths"], tf.uint8), tf.io.decode_raw(example["huffman"], tf.int32)

    dataset = tf.data.Dataset.from_generator(fetch, output_signature=tf.TensorSpec([None], tf.string))
    dataset = (
        dataset.prefetch(1).map(tf.autograph.experimental.do_not_convert(parse)).prefetch(_BATCHES_AHEAD)
    )
    for lengths, huffman in dataset.as_numpy_iterator():
        yield Features(lengths.reshape(-1, BLOCKS, LENGTHS), huffman)
    if failures:
        raise failures[0]
