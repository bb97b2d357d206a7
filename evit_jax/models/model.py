"""An encoder with its weights. The archive's commands import this module, so it loads JAX only on use."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from evit_base.errors import EvitError
from evit_base.locations import Location
from evit_jax.jpeg.header import DEFAULT_QUALITY
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features, FeatureStore, Tags

if TYPE_CHECKING:
    import flax.linen as nn
    from jaxtyping import Array, Float, UInt8

    from evit_jax.features.source import Picture
    from evit_jax.models.encoder import EncoderConfig, Variables

logger = logging.getLogger(__name__)

CURE = "copy the model again, or run the evit train that made it again"
CLASS_RANKS = "class_ranks"
_STATISTICS_SAMPLE = 8192


class DamagedModelError(EvitError):
    """A saved model is not as it was written."""


def damaged(file: Location, cause: object, cure: str = CURE) -> DamagedModelError:
    return DamagedModelError(f"{file} is damaged ({cause}): {cure}")


class Origin(NamedTuple):
    """Where a model was read, whether checksums vouched for it, and what to do should it prove damaged."""

    folder: Location
    vouched: bool
    cure: str = CURE


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """An encoder with its weights.

    Attributes:
        config: The architecture.
        variables: The Flax collections, `params` and `statistics`, and `classes` for a closed-set model.
        tags: The kind of features that it was trained on.
        head: What only further training needs: the objective's parameters and memory.
    """

    config: EncoderConfig
    variables: Variables
    tags: Tags
    head: Variables = dataclasses.field(default_factory=dict)

    @classmethod
    def trained(
        cls,
        config: EncoderConfig,
        params: Variables,
        statistics: Variables,
        tags: Tags,
        memory: Variables | None = None,
        vote: Variables | None = None,
    ) -> Self:
        """The model to save from a run's parameters, which are `encoder` and the objective's own."""
        head = {name: params[name] for name in params if name != "encoder"} | (memory or {})
        variables = config.to_saved({"params": params["encoder"], "statistics": statistics})
        if config.posterior and "centres" in head:
            variables["classes"] = {"centres": head["centres"]} | ({"vote": vote} if vote else {})
        return cls(config.saved, {name: tree for name, tree in variables.items() if tree}, tags, head)

    @property
    def module(self) -> nn.Module:
        """The Flax module: `model.module.apply(model.variables, lengths, huffman)` is not normalised."""
        return self.config.build()

    @property
    def saved(self) -> Model:
        """The model as it is saved: one that gives the same vectors without what only helps training."""
        if self.config == self.config.saved:
            return self
        return Model(self.config.saved, self.config.to_saved(self.variables), self.tags, self.head)

    def with_classes(self, classes: np.ndarray) -> Model:
        """The model of a run on these classes. If they are numbers, it notes each centre's place among them.

        A run orders its classes as text, so 10 before 2. The authors' code orders them by number.
        """
        if len(self.head.get("centres", ())) != len(classes) or not all(map(str.isdecimal, classes)):
            return self
        ranks = np.argsort(np.argsort([int(name) for name in classes]))
        return dataclasses.replace(self, head=self.head | {CLASS_RANKS: ranks}) if len(ranks) else self

    @property
    def centres_by_number(self) -> np.ndarray:
        """ArcFace's centres in the order of their classes' numbers, if those are known."""
        centres = np.asarray(self.head["centres"])
        return centres[np.argsort(self.head.get(CLASS_RANKS, np.arange(len(centres))))]

    def starting_point(self, classes: np.ndarray) -> Model:
        """The model from which a run on these classes goes on. A numbered class keeps its own centre."""
        if CLASS_RANKS not in self.head:
            return self.saved
        head = self.with_classes(classes).head
        return dataclasses.replace(
            self.saved, head=head | {"centres": self.centres_by_number[head[CLASS_RANKS]]}
        )

    @cached_property
    def origin(self) -> Origin | None:
        """Set by `load_model`. A model that was made or changed in memory has none."""
        return None

    def check_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Returns what this model gave. Finite weights that overflow are damage that no checksum caught."""
        if self.origin and not np.isfinite(vectors).all():
            raise damaged(self.origin.folder, "its vectors are not finite", self.origin.cure)
        return vectors

    def try_out(self) -> None:
        """Embeds one image with a model that has no checksums, before anything is built on it."""
        if self.origin and not self.origin.vouched:
            self.check_vectors(np.asarray(self._compiled(*made_up_images(1), dim=self.dims[-1])))

    @property
    def dims(self) -> tuple[int, ...]:
        """The embedding sizes that it was trained for. The last is the default."""
        return self.config.dims

    @property
    def description(self) -> dict[str, Any]:
        """The architecture and tags, as plain JSON values."""
        return {"encoder": {"kind": self.config.kind, **vars(self.config)}, "tags": vars(self.tags)}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the kind and the weights, which tells one model's vectors from another's."""
        from flax.traverse_util import flatten_dict

        model = self.saved
        digest = hashlib.sha256(json.dumps([model.config.kind, *model.config.signature]).encode())
        for name, array in sorted(flatten_dict(model.variables, sep="/").items()):
            digest.update(f"{name}{array.shape}".encode() + np.asarray(array, "<f4").tobytes())
        return digest.hexdigest()[:32]

    def check_dim(self, dim: int | None) -> int:
        """Returns `dim`, or the whole width for None. Refuses a size that was not trained."""
        if dim is not None and dim not in self.dims:
            trained = ", ".join(map(str, self.dims))
            raise EvitError(f"this model was not trained for --dim {dim}: choose from {trained}")
        return dim or self.dims[-1]

    def check_features(self, tags: Tags) -> None:
        """Refuses features on which this model would give wrong results; warns if it cannot tell."""
        check_positions(self.config, tags)
        if tags.scheme is None:
            logger.warning("warning: the features are untagged, so they cannot be checked against the model")
        elif self.tags.scheme is None:
            logger.warning("warning: the model was trained on untagged features, so they may not match these")
        elif tags.scheme != self.tags.scheme and {tags.scheme, self.tags.scheme} != {"paper", "shuffled"}:
            raise EvitError(
                f"the model was trained on {self.tags.scheme} features and these are {tags.scheme}, which "
                f"are counted differently: use {self.tags.scheme} features, or a model trained on these"
            )
        elif None not in (tags.quality, self.tags.quality) and tags.quality != self.tags.quality:
            raise EvitError(
                f"the model was trained at quality {self.tags.quality} and these files have quality "
                f"{tags.quality}: encrypt with --quality {self.tags.quality}, or train a model on them"
            )

    def embed(
        self,
        variables: Variables,
        lengths: UInt8[Array, "batch 384 128"],
        huffman: Array,
        dim: int | None = None,
        dtype: Any = np.float32,
    ) -> Float[Array, "batch dim"]:
        """Unit-length embeddings. Pure, so it can be compiled; pass `self.variables`."""
        import jax

        from evit_jax.models.encoder import unit
        from evit_jax.models.posterior import posterior_embedding

        encode: Callable[..., Any] = partial(self.config.build(dtype).apply, variables)

        def in_turn(*batch: Array) -> Array:
            """One image's activations stay in a CPU's cache; a batch's do not."""
            return jax.lax.map(lambda image: encode(image[0][None], image[1][None])[0], batch)

        if self.config.cpu_batch:
            encoded = jax.lax.platform_dependent(lengths, huffman, cpu=in_turn, default=encode)
        else:
            encoded = encode(lengths, huffman)
        if "classes" in variables:
            encoded = posterior_embedding(self.config, variables, encoded, lengths)
        return unit(encoded[:, : self.check_dim(dim)])

    def activations(self, lengths: UInt8[Array, "batch 384 128"], huffman: Array) -> dict[str, Any]:
        """What the encoder computes on the way to its output.

        A ViT gives `tokens`, [batch, 385, width] after the last norm, and `attention`, [layers, batch, heads,
        385, 385], whose rows are queries. Token 0 is the Huffman token. Other encoders give all that Flax's
        `capture_intermediates` finds.
        """
        return self._activations(self.variables, lengths, huffman)

    @cached_property
    def _activations(self) -> Callable[..., dict[str, Any]]:
        import jax

        def capture(*inputs: Any) -> dict[str, Any]:
            _, captured = self.config.portable.build().apply(*inputs, capture_intermediates=True)
            return self.config.activations(captured["intermediates"])

        return jax.jit(capture)

    def embed_images(self, images: Picture | Sequence[Picture], dim: int | None = None) -> np.ndarray:
        """Unit vectors of plain pictures, made in memory: [dim] for one, and [count, dim] for several.

        A picture is a PIL image, a uint8 array, or a file's path or bytes. Several are a list, or an array
        with four axes.
        """
        from evit_jax.features.source import picture_features

        several = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        pictures: Any = images if several else [images]
        quality, dim = self.tags.quality or DEFAULT_QUALITY, self.check_dim(dim)
        self.check_features(Tags("paper", quality))
        vectors = [self._compiled(*picture_features(picture, quality), dim=dim)[0] for picture in pictures]
        return self.check_vectors(np.array(vectors, np.float32)).reshape((-1, dim) if several else dim)

    @cached_property
    def _compiled(self) -> Callable[..., Array]:
        import jax

        return partial(jax.jit(self.embed, static_argnames="dim"), jax.device_put(self.variables))


def create_model(config: Any, features: Location | FeatureStore | None = None, seed: int = 0) -> Model:
    """An untrained model, for a training loop of your own.

    Args:
        config: What `read_config` gives, or an encoder's config such as its `model`.
        features: The encoder's `statistics`, such as its whitening, are fitted to a sample of their training
            photos. Without them the statistics are placeholders.
        seed: Fixes the weights and the sample.
    """
    import jax

    from evit_jax.models.encoder import ONE_IMAGE
    from input_pipeline.store import open_features

    encoder: EncoderConfig = getattr(config, "model", config)
    variables = dict(jax.jit(encoder.build().init)(jax.random.key(seed), *ONE_IMAGE))
    if features is None:
        return Model(encoder, variables, Tags())
    store = open_features(features) if isinstance(features, str | os.PathLike) else features
    check_positions(encoder, store.tags)
    if encoder.fits:
        labelled = encoder.fits_labels or getattr(config, "supervised", False)
        variables["statistics"] = encoder.fit_statistics(*_training_sample(store, labelled, seed))
    return Model(encoder, variables, store.tags)


def _training_sample(store: FeatureStore, labelled: bool, seed: int) -> tuple[Features, None, Any]:
    """The arguments of `fit_statistics`. Features without a split are all for training."""
    rows, splits = store.catalogue.photo_rows, store.catalogue.splits
    labels = store.catalogue.labels if labelled else None
    rows = rows if splits is None else rows[splits[rows] == "train"]
    rows = rows if labels is None else rows[labels[rows] != ""]
    if len(rows) < 2:
        raise EvitError(f"fitting needs two training photos or more, and the features hold {len(rows)}")
    rows = np.sort(np.random.default_rng(seed).permutation(rows)[:_STATISTICS_SAMPLE])
    return store.read(rows), None, None if labels is None else labels[rows]


def made_up_images(count: int) -> Features:
    """Features to try a model on. They are always the same."""
    random = np.random.default_rng(0)
    lengths = random.binomial(10, random.uniform(0.05, 0.6, (count, 1, LENGTHS)), (count, BLOCKS, LENGTHS))
    return Features(lengths.astype(np.uint8), random.integers(0, 200, (count, HUFFMAN), np.int32))


def check_positions(config: EncoderConfig, tags: Tags) -> None:
    """Refuses an encoder that depends on block order where the cipher has shuffled the blocks."""
    if config.uses_positions and tags.scheme == "shuffled":
        raise EvitError(
            f"the {config.kind} model uses block positions, which the shuffled scheme removes: "
            "encrypt with --scheme paper, or use a vit-* or compact-* config"
        )
