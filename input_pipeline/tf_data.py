"""tf.data, which fetches, parses and prefetches batches while the accelerator works."""

import atexit
import os
from collections.abc import Iterable, Iterator
from types import ModuleType

import numpy as np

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
    # Once glibc has freed a block this large, it keeps freed batches for reuse. Otherwise it hands each
    # back to the kernel, and faulting the pages in again takes a third of the time.
    np.empty(30 << 20, np.uint8)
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
    iterators = [dataset.as_numpy_iterator()]
    # A fetching thread that is still running when the interpreter ends would abort the process.
    atexit.register(stop := iterators.clear)
    try:
        while batch := next(iterators[0], None):
            yield Features(batch[0].reshape(-1, BLOCKS, LENGTHS), batch[1])
    finally:
        stop()
        atexit.unregister(stop)
    if failures:
        raise failures[0]
