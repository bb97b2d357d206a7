"""Brings the training rows to the devices: once, if they fit, or else batch by batch through tf.data.

Both ways give a step the same batch.
"""

import logging
import math
from collections.abc import Generator
from functools import partial
from typing import Any, Literal, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from evit_base.workers import read_ahead
from evit_jax.models.sampling import ranked_blocks
from evit_jax.objectives.objective import Batch
from evit_jax.training.cluster import gather, together
from evit_jax.training.config import Config
from evit_jax.training.data import Examples
from evit_jax.training.parallel import Parallel
from input_pipeline.records import BATCHES_AHEAD, BLOCKS, HUFFMAN, LENGTHS, FeatureStore
from input_pipeline.sampler import host_slice
from input_pipeline.tf_data import read_rows

logger = logging.getLogger(__name__)

# The steps whose row numbers are sent at once.
DRAWN_STEPS = 200
# Of an accelerator's memory. The rest is for the step.
ROWS_SHARE = 0.5
_LOADED_AT_ONCE = 256

# On the devices as they are; there with two lengths a byte; or on the host.
Storage = Literal["devices", "packed", "stream"]


@flax.struct.dataclass
class StoredLengths:
    """Stands for `table[slots]`, and reads no more of the table than it is indexed for."""

    table: jax.Array
    slots: jax.Array

    def __getitem__(self, index: tuple[Any, ...]) -> jax.Array:
        examples, sources, *blocks = index
        found = self.table[self.slots[examples, sources], *blocks]
        return found if found.shape[-1] == LENGTHS else jnp.concatenate([found & 15, found >> 4], axis=-1)


class Resident(NamedTuple):
    """All training rows, and this device's examples among them, as `slots` [batch, DRAWN_STEPS, sources]."""

    table: Batch
    slots: Any

    def batch(self, config: Config, step: jax.Array) -> Batch:
        slots = self.slots[:, step % DRAWN_STEPS]
        batch = _picked(config, self.table._replace(lengths=None), slots)
        return _for_objective(config, batch._replace(lengths=StoredLengths(self.table.lengths, slots)))


class Streamed(NamedTuple):
    """This device's examples of one step."""

    examples: Batch

    def batch(self, config: Config, step: jax.Array) -> Batch:
        return _for_objective(config, self.examples)


def _picked(config: Config, table: Batch, slots: Any) -> Batch:
    """The entries at `slots` [batch, sources] of a table that has one for each training row."""
    views = np.minimum(np.arange(config.objective_config.trained_views), slots.shape[1] - 1)
    return jax.tree.map(lambda array: array[slots], table._replace(labels=None, arrays={}))._replace(
        labels=table.labels[slots[:, 0]],
        arrays={name: array[slots[:, views]] for name, array in table.arrays.items()},
    )


def _for_objective(config: Config, batch: Batch) -> Batch:
    """A step that may change the lengths gets them as an array, and nothing that was worked out from them."""
    if not config.objective_config.reads_lengths:
        return batch
    return batch._replace(lengths=batch.lengths[:, :], ranks=None, summaries=None)


def feed(
    examples: Examples, store: FeatureStore, parallel: Parallel, start: int
) -> Generator[tuple[Resident | Streamed, int], None, None]:
    """Rows for `Parallel.steps`, each with the last step that they serve, from step `start` to the end."""
    config, device = examples.config, parallel.local_devices[0]
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    room = room_for_rows(config, device.platform, memory, len(parallel.local_devices))
    # Every host must run the same program.
    room = float(gather(np.array(room, np.float32)).min())
    storage, table = choose_storage(config, examples.table, room), None
    with together():
        if storage != "stream":
            table = _load(examples, store, parallel, storage)
    if table is not None:
        return _resident(examples, table, parallel, start)
    logger.info("the training rows stay on the host, and stream through tf.data")
    return _streamed(examples, store, parallel, start)


def room_for_rows(config: Config, platform: str, memory: float, local_devices: int) -> float:
    """The bytes that rows may take on a device of this `memory`. A host's CPU devices share its own."""
    return (config.input_memory << 20) / local_devices if platform == "cpu" else ROWS_SHARE * memory


def choose_storage(config: Config, table: Batch, room: float) -> Storage:
    """Where rows go that have the labels and arrays of `table`."""
    if config.feed != "auto":
        return config.feed
    choices: list[Storage] = ["devices", "packed"]
    return next((storage for storage in choices if table_bytes(table, storage) <= room), "stream")


def table_shapes(table: Batch, storage: Storage) -> Batch:
    """What a device holds: the labels and arrays of `table`, with each row's features and ranks."""
    rows, width = table.labels.shape[0], LENGTHS // 2 if storage == "packed" else LENGTHS
    return jax.eval_shape(lambda arrays: arrays, table)._replace(
        lengths=jax.ShapeDtypeStruct((rows, BLOCKS, width), np.uint8),
        huffman=jax.ShapeDtypeStruct((rows, HUFFMAN), np.int32),
        ranks=jax.ShapeDtypeStruct((rows, BLOCKS), np.int16),
    )


def table_bytes(table: Batch, storage: Storage) -> int:
    """On each device."""
    leaves = [] if storage == "stream" else jax.tree.leaves(table_shapes(table, storage))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def fed_shapes(config: Config, table: Batch, storage: Storage, share: int, sources: int) -> Any:
    """What `feed` gives a device that takes `share` of the examples, as shapes."""
    if storage != "stream":
        slots = jax.ShapeDtypeStruct((share, DRAWN_STEPS, sources), np.int32)
        return Resident(table_shapes(table, storage), slots)
    rows = table_shapes(table, storage)._replace(ranks=None)
    slots = jax.ShapeDtypeStruct((share, sources), np.int32)
    return Streamed(jax.eval_shape(partial(_picked, config), rows, slots))


def _load(examples: Examples, store: FeatureStore, parallel: Parallel, storage: Storage) -> Batch | None:
    """Fills each device's table, a few rows at a time. None if lengths that must be packed are too large."""
    count, shapes = len(examples.rows), table_shapes(examples.table, storage)

    def write(table: Batch, rows: Batch, first: jax.Array) -> Batch:
        rows = rows._replace(ranks=ranked_blocks(rows.lengths))
        if storage == "packed":
            low, high = jnp.split(rows.lengths, 2, axis=-1)
            rows = rows._replace(lengths=low | high << 4)
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, first, 0), table, rows
        )

    empty = parallel.on_each_device(lambda _, __: jax.tree.map(jnp.zeros_like, shapes))
    table, written = empty(None, parallel.copies(np.int32(0))), parallel.on_each_device(write)
    # The last piece overlaps the one before, so that all have one shape.
    size = min(_LOADED_AT_ONCE, count)
    pieces = [np.arange(size) + min(first, count - size) for first in range(0, count, size)]
    for slots, features in zip(pieces, store.stream(examples.rows[slots] for slots in pieces), strict=True):
        if storage == "packed" and features.lengths.max() > 15:
            return None
        rows = jax.tree.map(partial(np.take, indices=slots, axis=0), examples.table)
        placed = parallel.copies((rows._replace(**features._asdict()), np.int32(slots[0])))
        table = jax.block_until_ready(written(table, *placed))
    return table


def _own_slots(examples: Examples, steps: range) -> np.ndarray:
    """This host's examples in each of `steps`, as [batch, steps, sources]."""
    slots = np.stack([examples.draw(step) for step in steps], axis=1).astype(np.int32)
    return host_slice(slots, jax.process_index(), jax.process_count())


def _resident(
    examples: Examples, table: Batch, parallel: Parallel, start: int
) -> Generator[tuple[Resident, int], None, None]:
    for first in range(start - start % DRAWN_STEPS, examples.config.steps, DRAWN_STEPS):
        steps = range(first, min(first + DRAWN_STEPS, examples.config.steps))
        slots = np.pad(_own_slots(examples, steps), ((0, 0), (0, DRAWN_STEPS - len(steps)), (0, 0)))
        yield Resident(table, parallel.shares(slots)), steps.stop


def _streamed(
    examples: Examples, store: FeatureStore, parallel: Parallel, start: int
) -> Generator[tuple[Streamed, int], None, None]:
    config, steps = examples.config, range(start, examples.config.steps)

    def slots_of(step: int) -> np.ndarray:
        return _own_slots(examples, range(step, step + 1))[:, 0]

    def place(step: int) -> tuple[Streamed, int]:
        batch = _picked(config, examples.table, slots_of(step))._replace(**next(reader)._asdict())
        return Streamed(parallel.shares(batch)), step + 1

    reader = read_rows(store, (examples.rows[slots_of(step)] for step in steps))
    try:
        yield from read_ahead(place, steps, BATCHES_AHEAD)
    finally:
        reader.close()
