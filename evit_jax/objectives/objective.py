"""The interface between an objective and the trainer. docs/library.md shows how to write one."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from evit_jax.models.compact import CompactConfig
from evit_jax.models.encoder import EncoderConfig, Variables
from evit_jax.plugins import Kinds
from evit_jax.settings import Section

OBJECTIVES = Kinds("objective", "evit_jax.objectives", "moco", "arcface", "distil")
# A step runs on each device, and its collectives name this axis.
AXIS = "devices"

# The trainer's config, of which an objective reads what it needs, such as `model` and `batch_size`.
RunConfig = Any
Metrics = dict[str, Array]
Loss = Array | tuple[Array, Metrics]


class Batch(NamedTuple):
    """One device's share of a step's examples. With two sources, the second file makes the later views.

    Attributes:
        lengths: uint8 [batch, sources, 384, 128].
        huffman: int32 [batch, sources, 522].
        labels: int32 [batch]: the class under a supervised objective, or else the photo's row in the store.
        owners: int32 [batch, sources]: each file's class, or else its photo's number in the training set.
        arrays: What the loss finds in `head` for each example.
        ranks: int16 [batch, sources, 384], the blocks from flattest to busiest, if that is worked out.
        summaries: float32 [batch, sources, components], the encoder's summaries, if they are worked out.
    """

    lengths: Any
    huffman: Any
    labels: Any
    owners: Any = None
    arrays: dict[str, Any] = {}  # noqa: RUF012
    ranks: Any = None
    summaries: Any = None


class Files(NamedTuple):
    """The files that a run trains on: their `rows` in the store, their `ids`, and their photos' ids."""

    rows: np.ndarray
    ids: np.ndarray
    photo_ids: np.ndarray


class State(Protocol):
    """What an objective's `step` can ask of the trainer's state. `training/step.py` describes each."""

    @property
    def step(self) -> Array: ...
    @property
    def params(self) -> Variables: ...
    @property
    def memory(self) -> Variables: ...
    def train_step(self, config: RunConfig, batch: Batch, **shared: Any) -> tuple[Self, Metrics]: ...
    def encode(
        self, config: RunConfig, encoder: Variables, batch: Batch, view: int, streams: tuple[int, int]
    ) -> Array: ...
    def random_key(self, config: RunConfig, stream: int) -> Array: ...
    def remembering(self, memory: Variables) -> Self: ...


class ObjectiveConfig(Section):
    """The base of the frozen dataclasses that describe an objective. A subclass with a `kind` is registered.

    It needs only `loss`, or `example_loss`. Its fields are set in the config's section of that kind.

    Attributes:
        supervised: A batch's labels are classes. Otherwise they are the photos' rows in the store.
        views: How many times each example is encoded, with other randomness, and from other files of the
            photo or of its neighbours if there are any.
        neighbours: Views after the first may come from any of this many nearest training photos.
        encoder_copies: The entries of `memory` that hold encoder parameters.
        unsaved: The entries of `memory` that mean nothing to another run.
    """

    kind: ClassVar[str]
    supervised: ClassVar[bool] = True
    views: ClassVar[int] = 1
    neighbours: int = 0
    encoder_copies: ClassVar[tuple[str, ...]] = ()
    unsaved: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.section = getattr(cls, "kind", "")
        OBJECTIVES.add(cls)

    # Before the first step.

    def head(self, config: RunConfig, key: Array, classes: int) -> Variables:
        """Fresh parameters that are trained beside the encoder's."""
        return {}

    def memory(self, config: RunConfig, key: Array, encoder: Variables) -> Variables:
        """What else a step carries to the next, at step 0. `encoder` is the encoder's parameters."""
        return {}

    def arrays(self, config: RunConfig, files: Files) -> Mapping[str, np.ndarray]:
        """Arrays with an entry for each of `files`. A resumed run must get the same ones.

        The loss finds the batch's entries in `head`, as [batch, views, ...]. For a plan that has no data,
        `files` is empty.
        """
        return {}

    def fit_arrays(self, config: RunConfig, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Work on `arrays` that may round otherwise on another machine, and so is not compared."""
        return arrays

    # In each step.

    def alter(self, lengths: Array, huffman: Array, keys: Array) -> tuple[Array, Array]:
        """An augmentation that belongs to this objective. It comes before the config's own."""
        return lengths, huffman

    def loss(
        self,
        config: RunConfig,
        head: Variables,
        encoded: Float[Array, "batch views width"],
        labels: Int[Array, " batch"],
    ) -> Loss:
        """The loss of the whole batch, from all devices, alone or with a dict of scalars to log.

        `encoded` is not normalised. `head` holds the objective's parameters and its `arrays`.
        """
        return jax.tree.map(jnp.mean, self.example_loss(config, head, encoded, labels))

    def example_loss(self, config: RunConfig, head: Variables, encoded: Array, labels: Array) -> Loss:
        """In place of `loss`: [batch] losses, none of which depends on another example's embedding.

        Devices then exchange only gradients, and a step that is taken in parts encodes nothing twice.
        """
        raise NotImplementedError(f"{type(self).__name__} defines neither loss nor example_loss")

    def step(self, config: RunConfig, state: State, batch: Batch) -> tuple[State, Metrics]:
        """One device's step. Wrap it to keep `memory` up to date."""
        return state.train_step(config, batch)

    # What the trainer asks.

    @property
    def separable(self) -> bool:
        """Whether the loss is a mean over examples, and so may be taken over any part of the batch."""
        return type(self).loss is ObjectiveConfig.loss

    @property
    def reads_lengths(self) -> bool:
        """Whether `step` may read or change a batch's lengths, as any but ours may."""
        return not type(self).step.__module__.startswith(f"{__package__}.")

    @property
    def trained_views(self) -> int:
        """The views that `encoded` holds."""
        return self.views

    def streams(self, view: int) -> tuple[int, int]:
        """Which of a step's random streams the encoder and the augmentation use for a view."""
        return 2 * view, 2 * view + 1

    @property
    def passes(self) -> int:
        """An example's forward passes through the encoder, counting a backward pass as two."""
        return 3 * self.trained_views

    def guide(self, encoder: EncoderConfig) -> EncoderConfig:
        """The encoder whose summary finds `neighbours`."""
        return encoder if encoder.summary_width else CompactConfig()

    def cautions(self, config: RunConfig, has_views: bool | None) -> list[str]:
        """Why this run may learn little. `has_views` is None where the data cannot be seen."""
        return []

    def size_cautions(self, config: RunConfig, photos: int) -> list[str]:
        """The same, for so many training photos."""
        return []
