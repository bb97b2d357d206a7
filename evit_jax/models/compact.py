"""The compact encoder: one token, made of the Huffman counts and a summary, attends to unordered blocks."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from evit_jax.errors import EvitError
from evit_jax.models.closed_form import (
    DESCRIPTOR,
    cast_votes,
    empty_summary,
    fit_metric,
    fit_summary,
    fit_vote,
    summarise,
)
from evit_jax.models.encoder import EncoderConfig, Variables, unit
from evit_jax.models.sampling import blocks_at, noise, spread_places
from evit_jax.models.whitening import empty_whitening, fit_whitening, whiten
from evit_jax.settings import setting
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features

HUFFMAN_COMPONENTS = 96
# With more classes, the voters hold too few photos of each.
VOTE_CLASSES = 1024
_free = partial(setting, free=True)


@dataclass(frozen=True)
class CompactConfig(EncoderConfig):
    """The compact encoder. Nothing in it depends on the order of the blocks."""

    kind: ClassVar[str] = "compact"
    width: int = setting(256, "Of the token and the embedding.", above=0)
    depth: int = setting(2, "Layers in which the token attends to the blocks.")
    heads: int = setting(4, "Of that attention.", above=0)
    mlp: int = setting(512, "The hidden width of the token's MLPs.", above=0)
    block_width: int = setting(128, "Of the MLP that each block goes through.", above=0)
    blocks: int = _free(48, "Shown to the attention in training. Embedding uses all.", above=0, most=BLOCKS)
    huffman_token: bool = setting(True, "Whether the Huffman counts are read.")
    huffman_noise: float = _free(1.0, "The deviation of training noise on the whitened counts.")
    summary: int = setting(384, "Principal components kept of the summary.", above=0, most=DESCRIPTOR)
    summary_noise: float = _free(1.0, "The deviation of training noise on the summary.")
    anchor: float = _free(0.0, "The share of a similarity that comes from the anchor.", below=1)
    anchor_columns: float = setting(0.5, "The anchor's share of the embedding's columns.", above=0, below=1)
    anchor_labels: bool = _free(False, "Fits the anchor's metric to labels under any objective.")
    view_weight: float = _free(0.0, "How hard that metric tries to equate a photo and its views.")
    posterior: float = _free(0.0, "If set, an ArcFace model embeds its belief, as a softmax at this scale.")
    matryoshka: tuple[int, ...] = _free((64, 128), "Shorter embeddings that are trained too.", above=0)
    vote: float = _free(0.0, "The share of the belief that comes from the vote.", most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.anchor_width < self.width:
            raise EvitError(
                "model.anchor_columns leaves one part of the embedding empty: move it towards 0.5"
            )

    @property
    def signature(self) -> list[Any]:
        return [self.heads, None, self.anchor, self.posterior, *self.added_to(CompactConfig)]

    @property
    def anchor_width(self) -> int:
        """The columns of the closed-form metric."""
        return round(self.anchor_columns * self.width)

    @property
    def dims(self) -> tuple[int, ...]:
        return (*sorted({dim for dim in self.matryoshka if dim < self.width}), self.width)

    def build(self, dtype: Any = jnp.float32, remat: bool = False) -> nn.Module:
        return (nn.remat(CompactEncoder) if remat else CompactEncoder)(self, dtype)

    def fit_statistics(
        self, sample: Features, photos: np.ndarray | None = None, classes: np.ndarray | None = None
    ) -> Variables:
        summary, summaries = fit_summary(sample.lengths, self.summary)
        photos = np.arange(len(summaries)) if photos is None else photos
        return {
            "lengths": fit_whitening(sample.lengths[:, ::48].reshape(-1, LENGTHS), LENGTHS),
            "huffman": fit_whitening(np.sqrt(sample.huffman), HUFFMAN_COMPONENTS),
            "summary": summary,
            "metric": fit_metric(summaries, photos, classes, self.anchor_width, self.view_weight),
        }

    @property
    def fits_labels(self) -> bool:
        return self.anchor_labels

    def votes(self, classes: int) -> bool:
        return bool(self.posterior and self.vote) and classes <= VOTE_CLASSES

    def fit_vote(
        self, summaries: np.ndarray, photos: np.ndarray, labels: np.ndarray, share: float
    ) -> Variables:
        # The network sees every photo, so it counts for more as the voters become a smaller part of them.
        fitted = fit_vote(summaries, photos, labels.argmax(axis=1), labels.shape[1])
        return fitted | {"share": np.float32(self.vote * share)}

    @property
    def summary_width(self) -> int:
        return self.summary

    def summarise(self, statistics: Variables, lengths: Array) -> Array:
        return summarise(statistics["summary"], lengths)

    def likeness(self, statistics: Variables, summaries: np.ndarray) -> np.ndarray:
        return summaries @ statistics["metric"]

    def pick_blocks(self, ranks: Array, keys: Array, summarised: bool) -> Array | None:
        return spread_places(keys, self.blocks) if summarised and self.blocks < BLOCKS else None

    def head_variables(self, head: Variables, vote: Variables | None) -> Variables:
        if not (self.posterior and "centres" in head):
            return {}
        return {"classes": {"centres": head["centres"]} | ({"vote": vote} if vote else {})}

    def training_flops(self) -> float:
        pooled = self.heads * self.block_width
        block = LENGTHS * LENGTHS + self.block_width * (LENGTHS + self.block_width) + 2 * self.depth * pooled
        start = self.summary * (self.mlp + self.width) + self.width * (self.mlp + self.block_width)
        return 2.0 * (self.blocks * block + start + 2 * self.depth * self.width * (pooled + self.mlp))

    def finish(
        self, variables: Variables, encoded: Float[Array, "batch width"], lengths: Array
    ) -> Float[Array, "batch width"]:
        if "classes" not in variables:
            return encoded
        classes = variables["classes"]
        encoded, centres = unit(encoded), unit(classes["centres"])
        scores = jnp.dot(encoded, centres.T, precision="highest")
        if "vote" in classes:
            # The compiler merges this summary with the module's own.
            votes = cast_votes(classes["vote"], self.summarise(variables["statistics"], lengths))
            scores += classes["vote"]["share"] * (votes - scores)
        belief = nn.softmax(self.posterior * scores)
        # The dot product of two beliefs is the chance that the photos share a class. What an unsure belief
        # lacks in length is made up by the photo's own vector, which also orders photos within a class.
        doubt = jnp.sqrt(1.5 - jnp.sum(belief**2, axis=1, keepdims=True))
        return belief @ centres + 0.3 * doubt * encoded


def _root(pooled: Array) -> Array:
    """The square root evens out features that are rare in one image and common in another."""
    return nn.LayerNorm()(jnp.sqrt(pooled.astype(jnp.float32) + 1e-4))


class TokenLayer(nn.Module):
    """Attention in which only the token queries the blocks, then an MLP."""

    config: CompactConfig
    dtype: Any

    @nn.compact
    def __call__(
        self, token: Float[Array, "batch width"], blocks: Float[Array, "batch blocks block_width"]
    ) -> Float[Array, "batch width"]:
        config, dtype = self.config, self.dtype
        queries = nn.Dense(config.heads * config.block_width, dtype=dtype)(nn.LayerNorm()(token))
        queries = queries.reshape(-1, config.heads, config.block_width) * config.block_width**-0.5
        weights = nn.softmax(jnp.einsum("bhw,bnw->bhn", queries, blocks))
        pooled = jnp.einsum("bhn,bnw->bhw", weights, blocks).reshape(-1, config.heads * config.block_width)
        token += nn.Dense(config.width, dtype=dtype)(_root(pooled))
        hidden = nn.relu(nn.Dense(config.mlp, dtype=dtype)(nn.LayerNorm()(token)))
        return token + nn.Dense(config.width, dtype=dtype)(hidden)


class CompactEncoder(nn.Module):
    """`summary`, if given, saves computing `summarise` of the same lengths."""

    config: CompactConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self,
        lengths: UInt8[Array, "batch 384 128"],
        huffman: Array,
        keys: Array | None = None,
        summary: Array | None = None,
    ) -> Float[Array, "batch width"]:
        config = self.config

        def fitted(name: str, *placeholder: Any) -> Any:
            return self.variable("statistics", name, *placeholder).value

        def dense(width: int, name: str) -> nn.Dense:
            return nn.Dense(width, dtype=self.dtype, name=name)

        summariser = fitted("summary", empty_summary, config.summary)
        metric = fitted("metric", jnp.eye, config.summary, config.anchor_width)
        summary = summarise(summariser, lengths) if summary is None else summary
        counts = whiten(fitted("huffman", empty_whitening, HUFFMAN, HUFFMAN_COMPONENTS), jnp.sqrt(huffman))
        if keys is not None and lengths.shape[1] == BLOCKS:
            lengths = blocks_at(lengths, spread_places(keys, config.blocks))
        if keys is not None:
            counts += config.huffman_noise * noise(keys, 1, HUFFMAN_COMPONENTS)
            summary += config.summary_noise * noise(keys, 2, config.summary)

        blocks = whiten(fitted("lengths", empty_whitening, LENGTHS, LENGTHS), lengths.reshape(-1, LENGTHS))
        for layer in range(2):
            blocks = nn.relu(dense(config.block_width, f"block_{layer}")(blocks))
        blocks = blocks.reshape(-1, lengths.shape[1], config.block_width)

        hidden = nn.relu(dense(config.mlp, "summary_hidden")(summary))
        token = dense(config.width, "summary_output")(jnp.concatenate([summary, hidden], axis=1))
        token = token.astype(jnp.float32) + dense(config.width, "mean")(_root(blocks.mean(axis=1)))
        if config.huffman_token:
            hidden = nn.relu(nn.LayerNorm(name="huffman_norm")(dense(config.width, "huffman_hidden")(counts)))
            token += 0.3 * dense(config.width, "huffman_output")(hidden)
        for layer in range(config.depth):
            token = TokenLayer(config, self.dtype, name=f"layer_{layer}")(token, blocks)
        token = nn.LayerNorm(name="norm")(token)
        if not config.anchor:
            return token
        anchor, learned = (
            unit(jnp.dot(summary, metric, precision="highest")),
            unit(token[:, config.anchor_width :]),
        )
        return jnp.concatenate([config.anchor**0.5 * anchor, (1 - config.anchor) ** 0.5 * learned], axis=1)
