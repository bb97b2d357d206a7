"""The config of the ViT, and what we add to the paper's equations to train them well and quickly.

A step shows the ViT a few of an image's blocks, and whitens its two inputs. The whitening is affine, so it
folds into the first dense layers: what is saved is the plain ViT of `vit.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, UInt8

from evit_base.errors import EvitError
from evit_jax.models.encoder import EncoderConfig, Variables
from evit_jax.models.fitting import empty_whitening, fit_whitening, whiten
from evit_jax.models.kernels import cudnn_obstacle, fast_attention, fast_dot_general
from evit_jax.models.sampling import LayerDropout, blocks_at, noise, ranked_blocks, varied_places
from evit_jax.models.vit import XAVIER, HuffmanToken, ViT
from evit_jax.settings import setting
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features

# About as many tokens as keep their activations in a CPU's cache.
CPU_TOKENS = 700
HUFFMAN_COMPONENTS = 96
# A block's weakest components are mostly noise. Evening them out with the strongest cost accuracy on
# validation photos, so the lengths are only centred, turned and scaled.
LENGTHS_POWER = 0.0
# The Huffman token starts quieter than the blocks, or the model leans on it and ignores them.
TOKEN_SCALE = 0.5

# For each whitening, the dense layer that reads it.
_LAYERS = {"lengths": ("blocks",), "huffman": ("huffman_token", "hidden")}

_free = partial(setting, free=True)
_recipe = partial(_free, late=True)


@dataclass(frozen=True)
class ViTConfig(EncoderConfig):
    """The paper's ViT, with the paper's defaults."""

    kind: ClassVar[str] = "vit"
    width: int = setting(256, "Of each token, and of the embedding.", above=0)
    depth: int = setting(6, "Transformer layers.", above=0)
    heads: int = setting(8, "Attention heads. They must divide the width.", above=0)
    mlp: int = setting(2048, "The hidden width of each layer's MLP.", above=0)
    huffman_token: bool = setting(True, "Without it, token 0 is a learned constant, as in a plain ViT.")
    huffman_width: int = setting(512, "The hidden width of the Huffman token's MLP.", above=0)
    huffman_activation: Literal["relu", "gelu"] = setting("relu", "The paper says ReLU; its code has GELU.")
    dropout: float = _free(0.1, "The rate.", below=1)
    dropout_layout: Literal["vit", "baseline"] = _free("vit", "Where it applies: see docs/baseline.md.")
    attention: Literal["auto", "xla", "cudnn"] = _free(
        "auto", "`auto` uses cuDNN if it can; `cudnn` insists."
    )
    pixels: bool = setting(False, "The input is cipher pixels, from `evit baseline pixels`.")
    positions: bool = setting(True, "Without them the model suits the default cipher too.", late=True)
    blocks: int = _recipe(
        BLOCKS, "Random blocks shown in training. Embedding uses all.", above=0, most=BLOCKS
    )
    precondition: bool = _recipe(False, "Trains on whitened inputs. The saved model has that folded in.")
    huffman_noise: float = _recipe(0.0, "The deviation of training noise on the whitened counts.")
    zero_branches: bool = _recipe(False, "Each layer starts as the identity.")
    batching: Literal["auto", "whole"] = _recipe("auto", "`whole` makes a CPU take an accelerator's step.")
    closing_share: float = _recipe(0.0, "The last part of the run that shows `closing_blocks`.", most=1)
    closing_blocks: int = _recipe(BLOCKS, "Takes the place of `blocks` in that part.", above=0, most=BLOCKS)
    posterior: float = _recipe(0.0, "If set, an ArcFace model embeds class probabilities, at this scale.")
    vote: float = _recipe(0.0, "The share of class probabilities that comes from ridge regression.", most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise EvitError(f"{self.heads} heads do not divide a width of {self.width}: change either")
        if self.huffman_noise and not self.precondition:
            raise EvitError("model.huffman_noise is for whitened counts: set model.precondition, or it to 0")
        if self.pixels and self.precondition:
            raise EvitError("model.precondition is for code lengths: set it to false with model.pixels")

    @property
    def signature(self) -> list[Any]:
        return [self.heads, self.huffman_activation, None, self.posterior or None, *self.added_to(ViTConfig)]

    @property
    def uses_positions(self) -> bool:  # type: ignore[override]
        return self.positions

    @property
    def cpu_batch(self) -> int:
        return CPU_TOKENS // (self.blocks + 1) if self.batching == "auto" else 0

    @property
    def closing(self) -> tuple[float, "ViTConfig"]:
        return self.closing_share, replace(self, blocks=self.closing_blocks)

    @property
    def layer_dropout(self) -> LayerDropout[float]:
        rate = self.dropout
        if self.dropout_layout == "vit":
            return LayerDropout(0.0, rate, rate, rate)
        # Two masks in a row are one mask that keeps what both keep.
        return LayerDropout(rate, 1 - (1 - rate) ** 2, rate, 0.0)

    def build(self, dtype: Any = jnp.float32, remat: bool = False) -> nn.Module:
        return RecipeViT(self, dtype, remat)

    def fit_statistics(
        self, sample: Features, photos: np.ndarray | None = None, classes: np.ndarray | None = None
    ) -> Variables:
        if not self.precondition:
            return {}
        return {"preconditioner": _fit_preconditioner(sample, self.huffman_width)}

    @property
    def fits(self) -> bool:
        return self.precondition or type(self).fit_statistics is not ViTConfig.fit_statistics

    def pick_blocks(self, ranks: Array, keys: Array, summarised: bool) -> Array | None:
        # With positions the module needs the places too, so it picks for itself.
        return None if self.positions or self.blocks == BLOCKS else varied_places(ranks, keys, self.blocks)

    @property
    def saved(self) -> "ViTConfig":
        plain = replace(self, blocks=BLOCKS, precondition=False, huffman_noise=0.0, zero_branches=False)
        plain = replace(plain, closing_share=0.0, closing_blocks=BLOCKS)
        return replace(plain, attention="auto") if self.attention == "cudnn" else plain

    @property
    def portable(self) -> "ViTConfig":
        return replace(self, attention="xla", batching="whole")

    @property
    def matches_on_counts(self) -> bool:  # type: ignore[override]
        return self.huffman_token

    def to_saved(self, variables: Variables) -> Variables:
        if not self.precondition:
            return variables
        others = dict(variables["statistics"])
        params = _fold(variables["params"], others.pop("preconditioner"))
        return {"params": params} | ({"statistics": others} if others else {})

    def from_saved(self, variables: Variables, statistics: Variables) -> Variables:
        if not self.precondition:
            return variables
        params, fitted = _unfold(variables["params"], statistics["preconditioner"])
        return {"params": params, "statistics": variables.get("statistics", {}) | {"preconditioner": fitted}}

    def activations(self, intermediates: Variables) -> dict[str, Array]:
        layers = (intermediates[f"layer_{index}"]["attention"][0] for index in range(self.depth))
        return {"tokens": intermediates["norm"]["__call__"][0], "attention": jnp.stack(list(layers))}

    def training_flops(self) -> float:
        """Counts what is computed, so the last layer has one query."""
        tokens = self.blocks + 1
        queries = (self.depth - 1) * tokens + 1
        per_query = 2 * self.width * (self.width + self.mlp + tokens)
        keys_and_values = self.depth * tokens * 2 * self.width**2
        return 2.0 * (self.blocks * LENGTHS * self.width + queries * per_query + keys_and_values)


class RecipeViT(nn.Module):
    """Prepares the inputs of a `ViT`, whose variables and intermediates appear as its own."""

    config: ViTConfig
    dtype: Any = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self, lengths: UInt8[Array, "batch blocks 128"], huffman: Array, keys: Array | None = None
    ) -> Float[Array, "batch width"]:
        # The weights do not depend on the form of attention, so the plainest makes them.
        c = self.config.portable if self.is_initializing() else self.config
        training, whole = keys is not None, lengths.shape[1] == BLOCKS

        # The trainer picks the blocks itself where it can, to save reading the rest.
        places = None
        if keys is not None and whole and c.blocks < BLOCKS:
            places = varied_places(ranked_blocks(lengths), keys, c.blocks)
            lengths = blocks_at(lengths, places)
        tokens = lengths.shape[1] + 1
        if self._needs_filler(c, tokens, training):
            places = jnp.arange(tokens - 1)[None] if places is None else places
            lengths, places = jnp.pad(lengths, ((0, 0), (0, 1), (0, 0))), jnp.pad(places, ((0, 0), (0, 1)))

        blocks = lengths.astype(self.dtype)
        token: Callable[..., HuffmanToken] = HuffmanToken
        if c.pixels:
            blocks = blocks / 64 - 2
        if c.precondition:
            empty = partial(_empty_preconditioner, c.huffman_width)
            fitted = self.variable("statistics", "preconditioner", empty).value
            centred = (lengths - fitted["lengths"]["mean"][None, None]).astype(self.dtype)
            blocks = centred @ fitted["lengths"]["matrix"].astype(self.dtype)
            added = 0.0 if keys is None else c.huffman_noise * noise(keys, 1, HUFFMAN_COMPONENTS)
            token = partial(WhitenedToken, fitted=fitted, noise=added)
        activation = nn.relu if c.huffman_activation == "relu" else nn.gelu
        first = token(c.width, c.huffman_width, activation, self.dtype, name="huffman_token")

        cudnn, insist, tuned = c.attention != "xla", c.attention == "cudnn", c.batching == "auto"
        vit = ViT(
            c.width,
            c.depth,
            c.heads,
            c.mlp,
            huffman_token=first if c.huffman_token else None,
            positions=c.positions,
            dropout=c.dropout,
            layer_dropout=c.layer_dropout,
            attend=partial(fast_attention, tokens=tokens, cudnn=cudnn, insist=insist, by_head=tuned),
            dot_general=fast_dot_general if training and tuned else jax.lax.dot_general,
            branch_init=nn.initializers.zeros if c.zero_branches else XAVIER,
            dtype=self.dtype,
            remat=self.remat,
        )
        nn.share_scope(self, vit)
        return vit(blocks, huffman, keys, places)

    @nn.nowrap
    def _needs_filler(self, c: ViTConfig, tokens: int, training: bool) -> bool:
        """cuDNN needs an even number of tokens. One more block here saves each layer five copies."""
        if tokens % 2 == 0 or c.attention == "xla" or self.is_mutable_collection("intermediates"):
            return False
        padded = jax.ShapeDtypeStruct((1, tokens + 1, c.width), self.dtype)
        return not cudnn_obstacle(padded, c.heads, tokens, training and c.layer_dropout.attention > 0)


class WhitenedToken(HuffmanToken):
    """The Huffman token of the counts' leading components, with `noise` added to them."""

    fitted: Any = None
    noise: Any = 0.0

    def __call__(self, counts: Array) -> Array:
        return TOKEN_SCALE * super().__call__(counts)

    @nn.nowrap
    def first_layer(self, counts: Array) -> Array:
        whitening = self.fitted["huffman"]
        unseen = whiten({"mean": whitening["mean"], "matrix": self.fitted["unseen"]}, counts)
        return super().first_layer(whiten(whitening, counts) + self.noise) + unseen


def _fit_preconditioner(sample: Features, huffman_width: int) -> Variables:
    """`unseen` is for `_unfold`: the part of a starting model's weights that the components cannot hold."""
    # A count's deviation grows as its root, so without this the commonest symbols would fill every component.
    scales = (sample.huffman.mean(axis=0) + 1) ** -0.5
    scaled = fit_whitening(sample.huffman * scales, HUFFMAN_COMPONENTS)
    return _empty_preconditioner(huffman_width) | {
        "lengths": fit_whitening(sample.lengths[:, ::48].reshape(-1, LENGTHS), LENGTHS, LENGTHS_POWER),
        "huffman": {
            "mean": (scaled["mean"] / scales).astype(np.float32),
            "matrix": (scales[:, None] * scaled["matrix"]).astype(np.float32),
        },
    }


def _empty_preconditioner(huffman_width: int) -> Variables:
    """Arrays of the shapes that `_fit_preconditioner` returns."""
    return {
        "lengths": empty_whitening(LENGTHS, LENGTHS),
        "huffman": empty_whitening(HUFFMAN, HUFFMAN_COMPONENTS),
        "unseen": np.zeros((HUFFMAN, huffman_width), np.float32),
    }


def _fold(params: Variables, fitted: Variables) -> Variables:
    """The parameters of a ViT that gives the same output from raw lengths and counts."""
    flat = flatten_dict(params)
    for name, layer in _LAYERS.items():
        if (*layer, "kernel") in flat:
            kernel = np.asarray(fitted[name]["matrix"], np.float64) @ np.asarray(flat[*layer, "kernel"])
            kernel += np.asarray(fitted["unseen"]) if name == "huffman" else 0
            flat[*layer, "kernel"] = kernel
            flat[*layer, "bias"] = (
                np.asarray(flat[*layer, "bias"]) - np.asarray(fitted[name]["mean"]) @ kernel
            )
    return _with_token_scaled(flat, TOKEN_SCALE)


def _unfold(params: Variables, fitted: Variables) -> tuple[Variables, Variables]:
    """The inverse of `_fold`, for any ViT: its parameters behind `fitted`, and `fitted` with what is left."""
    flat = flatten_dict(params)
    for name, layer in _LAYERS.items():
        if (*layer, "kernel") in flat:
            kernel, matrix = np.asarray(flat[*layer, "kernel"], np.float64), fitted[name]["matrix"]
            flat[*layer, "kernel"] = np.linalg.pinv(np.asarray(matrix, np.float64)) @ kernel
            flat[*layer, "bias"] = np.asarray(flat[*layer, "bias"]) + fitted[name]["mean"] @ kernel
            if name == "huffman":
                fitted = fitted | {"unseen": (kernel - matrix @ flat[*layer, "kernel"]).astype(np.float32)}
    return _with_token_scaled(flat, 1 / TOKEN_SCALE), fitted


def _with_token_scaled(flat: dict, scale: float) -> Variables:
    scales = {path: scale if path[:2] == ("huffman_token", "output") else 1 for path in flat}
    return unflatten_dict({path: np.asarray(flat[path] * scales[path], np.float32) for path in flat})
