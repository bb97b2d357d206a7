"""The interface between an encoder and everything else."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from evit_jax.plugins import Kinds, outdated
from evit_jax.settings import Section
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features

Variables = dict[str, Any]

ENCODERS = Kinds("model kind", "evit_jax.models", "compact", "histogram", "resnet", vit="vit_recipe")
ONE_IMAGE = Features(np.zeros((1, BLOCKS, LENGTHS), np.uint8), np.zeros((1, HUFFMAN), np.int32))
_CPU_CHUNK, _ACCELERATOR_CHUNK = 16, 512


class EncoderConfig(Section):
    """The base of the frozen dataclasses that describe an encoder. A subclass with a `kind` is registered.

    It needs only `width` and `build`, which returns a module called as `module(lengths, huffman, keys=None)`.
    That gives float32 [batch, width], not normalised. `keys` holds one random key for each example and turns
    training on: all randomness comes from it, so an example is treated alike on any device and in any batch.

    Attributes:
        uses_positions: The order of the blocks matters, so the `shuffled` cipher is refused.
        learns: Without it there are only statistics to fit, and no steps.
        matches_on_counts: It would pair two views of a file by their equal Huffman counts.
        posterior, vote: A subclass makes these fields to embed class probabilities, as `posterior.py` does.
    """

    section: ClassVar[str] = "model"
    kind: ClassVar[str]
    uses_positions: ClassVar[bool] = False
    learns: ClassVar[bool] = True
    matches_on_counts: ClassVar[bool] = False
    width: int
    posterior: float = 0.0
    vote: float = 0.0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if outdated(cls, "pick_blocks", "build"):
            # Another module need not read the blocks that its base's does.
            cls.pick_blocks = EncoderConfig.pick_blocks  # type: ignore[method-assign]
        ENCODERS.add(cls)

    def build(self, dtype: Any = jnp.float32, remat: bool = False) -> nn.Module:
        """The module, computing in `dtype`. `remat` trades time for memory in the backward pass."""
        raise NotImplementedError

    @property
    def dims(self) -> tuple[int, ...]:
        """The prefix sizes trained to work alone (Matryoshka), ending with the whole width."""
        return (self.width,)

    @property
    def architecture(self) -> dict[str, Any]:
        """The fields that trained weights depend on: all that are not marked `free`."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {each.name: getattr(self, each.name) for each in fields if not each.metadata.get("free")}

    @property
    def signature(self) -> list[Any]:
        """What, beside the weights, decides an embedding. It goes into a model's fingerprint."""
        return list(self.architecture.values())

    def added_to(self, base: Any) -> list[Any]:
        """The architecture's values that the class `base` has no field for."""
        return [value for name, value in self.architecture.items() if name not in base.__dataclass_fields__]

    def training_flops(self) -> float:
        """Floating-point operations in one image's forward pass during training, for the log."""
        return 0.0

    @property
    def cpu_batch(self) -> int:
        """The most images that a CPU should train on at once, to stay in its cache. Zero is any number.

        With any other, a CPU also embeds one image at a time.
        """
        return 0

    @property
    def closing(self) -> tuple[float, "EncoderConfig"]:
        """The share of a run, at its end, that trains the same weights under another config, and that one."""
        return 0.0, self

    # What is fitted before step 1.

    def fit_statistics(
        self, sample: Features, photos: np.ndarray | None = None, classes: np.ndarray | None = None
    ) -> Variables:
        """The module's `statistics` collection: what is fitted to training images and then left alone.

        `photos` gives each view the position of its photo in `sample`, and each photo its own.
        `classes` names each image's class, if the run is supervised or `fits_labels` is true.
        """
        return {}

    @property
    def fits(self) -> bool:
        """Whether there is anything to fit. If not, the trainer need not read a sample."""
        return type(self).fit_statistics is not EncoderConfig.fit_statistics

    @property
    def fits_labels(self) -> bool:
        """Whether `fit_statistics` needs classes under any objective."""
        return False

    # What is cached: a summary of each image, which the module then takes as a fourth argument.

    @property
    def summary_width(self) -> int:
        """The columns that `summarise` gives. Zero if there is nothing to cache."""
        return 0

    def summarise(self, statistics: Variables, lengths: Array) -> Float[Array, "batch summary_width"]:
        """Work that needs no parameters. The module must do the same when it is given no summary."""
        raise NotImplementedError

    def likeness(self, statistics: Variables, summaries: np.ndarray) -> np.ndarray:
        """Vectors whose cosines say which training photos are neighbours."""
        return summaries

    # Which blocks a training step reads.

    def pick_blocks(
        self, ranks: Int[Array, "batch 384"], keys: Array, summarised: bool
    ) -> Int[Array, "batch blocks"] | None:
        """The places of the blocks that the module would pick under `keys`, or None if it needs them all.

        The module must then accept just those blocks too. `ranks` is `sampling.ranked_blocks` of the images,
        and `summarised` says that the module will be given their summaries.
        """
        return None

    # What is saved.

    @property
    def saved(self) -> "EncoderConfig":
        """The config of the saved model, which may lack what only helps training."""
        return self

    @property
    def portable(self) -> "EncoderConfig":
        """The config that gives the same output with nothing particular to one kind of hardware."""
        return self

    def to_saved(self, variables: Variables) -> Variables:
        """The variables with which `saved` gives the same output."""
        return variables

    def from_saved(self, variables: Variables, statistics: Variables) -> Variables:
        """The inverse of `to_saved`, given `statistics` that are fitted to the new run's data."""
        return variables

    def activations(self, intermediates: Variables) -> dict[str, Any]:
        """What `Model.activations` gives, from all that Flax's `capture_intermediates` found."""
        return intermediates


def config_class(kind: str) -> type[EncoderConfig]:
    """The dataclass that describes an encoder of this kind."""
    return ENCODERS[kind]


def encoder_config(described: dict[str, Any]) -> EncoderConfig:
    """The config that has this `kind` and these fields, as JSON gives them."""
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in described.items()}
    return config_class(str(fields.pop("kind")))(**fields)


def variable_shapes(config: EncoderConfig) -> Variables:
    """The module's collections, as shapes."""
    return dict(jax.eval_shape(lambda: config.build().init(jax.random.key(0), *ONE_IMAGE)))


def unit(vectors: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """Scales to unit length, with a finite gradient at zero."""
    return vectors * jax.lax.rsqrt(jnp.maximum(jnp.sum(vectors**2, axis=-1, keepdims=True), 1e-24))


def in_chunks(function: Callable[..., Array], fitted: Variables, lengths: np.ndarray) -> np.ndarray:
    """`function(fitted, lengths)` for any number of images, in chunks of one shape that fit the cache."""
    compiled, fitted = jax.jit(function), jax.device_put(fitted)
    size = _CPU_CHUNK if jax.local_devices()[0].platform == "cpu" else _ACCELERATOR_CHUNK
    starts = range(0, len(lengths), size)
    chunks = (np.take(lengths, range(start, start + size), axis=0, mode="clip") for start in starts)
    return np.concatenate([np.asarray(compiled(fitted, chunk)) for chunk in chunks])[: len(lengths)]
