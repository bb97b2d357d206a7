"""The compact encoder: one token, made of the Huffman counts and a summary, attends to unordered blocks.

Two of its parts are fitted in closed form, before the first step. The summary is the blocks' histogram and
the logarithm of their covariance. The metric on summaries shrinks what varies between like photos, and gives
the embedding's anchor.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from evit_base.errors import EvitError
from evit_jax.models.encoder import EncoderConfig, Variables, in_chunks, unit
from evit_jax.models.fitting import empty_whitening, fit_whitening, nearest, whiten
from evit_jax.models.histogram import BINS, root_histogram
from evit_jax.models.sampling import blocks_at, noise, spread_places
from evit_jax.settings import setting
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features

HUFFMAN_COMPONENTS = 96
AXES = 48
COVARIANCES = (AXES + 1) * (AXES + 2) // 2
DESCRIPTOR = BINS * LENGTHS + COVARIANCES
POWER = 0.35
_KNEE = 3
_OCTAVES = 11

# Views cost some accuracy by kind, so the leading columns, which a short embedding keeps, ignore them.
LEAD = 64
_LEAD_SHARE = 0.3
_NEIGHBOURS = 5
_METRIC_RIDGE = 0.2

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
    posterior: float = _free(0.0, "If set, an ArcFace model embeds class probabilities, at this scale.")
    matryoshka: tuple[int, ...] = _free((64, 128), "Shorter embeddings that are trained too.", above=0)
    vote: float = _free(0.0, "The share of class probabilities that comes from ridge regression.", most=1)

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

    @property
    def summary_width(self) -> int:
        return self.summary

    def summarise(self, statistics: Variables, lengths: Array) -> Array:
        return summarise(statistics["summary"], lengths)

    def likeness(self, statistics: Variables, summaries: np.ndarray) -> np.ndarray:
        return summaries @ statistics["metric"]

    def pick_blocks(self, ranks: Array, keys: Array, summarised: bool) -> Array | None:
        return spread_places(keys, self.blocks) if summarised and self.blocks < BLOCKS else None

    def training_flops(self) -> float:
        pooled = self.heads * self.block_width
        block = LENGTHS * LENGTHS + self.block_width * (LENGTHS + self.block_width) + 2 * self.depth * pooled
        start = self.summary * (self.mlp + self.width) + self.width * (self.mlp + self.block_width)
        return 2.0 * (self.blocks * block + start + 2 * self.depth * self.width * (pooled + self.mlp))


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


# The summary and the metric. Each is fitted in float32 or better, and asks for that precision
# wherever JAX computes it, since a TPU would otherwise multiply in bfloat16.


def lift(lengths: UInt8[Array, "*blocks 128"]) -> Float[Array, "*blocks 256"]:
    """Splits each length into its part below and its part above a knee: noise below, edges above."""
    return jnp.concatenate([jnp.minimum(lengths, _KNEE), jnp.maximum(lengths, _KNEE)], -1).astype(jnp.float32)


def log_covariance(blocks: Float[Array, "batch blocks axes"]) -> Float[Array, "batch entries"]:
    """The upper triangle of a smooth matrix logarithm of the blocks' second moments.

    For an eigenvalue w in (0, 1], the sum over k of 1 - (1 - w)^(2^k) is log2(w) plus a constant, and
    levels off below 2^-_OCTAVES. So matrix products suffice, which every accelerator runs well.
    """
    # With a constant beside the axes, the moments hold the mean too.
    blocks = jnp.pad(blocks, ((0, 0), (0, 0), (0, 1)), constant_values=1.0)
    size = blocks.shape[-1]
    moments = jnp.einsum("bni,bnj->bij", blocks, blocks) / blocks.shape[1]
    # The Frobenius norm bounds every eigenvalue.
    bound = jnp.maximum(4.0 * size, jnp.sqrt(jnp.sum(moments**2, axis=(1, 2), keepdims=True)))
    total = term = moments / bound
    for _ in range(_OCTAVES):
        term = 2 * term - term @ term
        total += term
    rows, columns = np.triu_indices(size)
    weights = np.where(rows == columns, 0.5**0.5, 1).astype(np.float32)
    return total.reshape(len(total), -1)[:, rows * size + columns] * weights[None]


def _describe(axes: Variables, lengths: UInt8[Array, "batch 384 128"]) -> Float[Array, "batch descriptor"]:
    blocks = whiten(axes, lift(lengths.reshape(-1, LENGTHS))).reshape(-1, lengths.shape[1], AXES)
    with jax.default_matmul_precision("highest"):
        return jnp.concatenate([root_histogram(lengths), log_covariance(blocks)], axis=1)


def summarise(fitted: Variables, lengths: UInt8[Array, "batch 384 128"]) -> Float[Array, "batch components"]:
    """The descriptor's principal components, partly whitened, with a mean variance of one."""
    return whiten(fitted["components"], _describe(fitted["axes"], lengths))


def empty_summary(components: int) -> Variables:
    """Arrays of the shapes that `fit_summary` returns."""
    return {"axes": empty_whitening(2 * LENGTHS, AXES), "components": empty_whitening(DESCRIPTOR, components)}


def fit_summary(lengths: np.ndarray, components: int) -> tuple[Variables, np.ndarray]:
    """Fits both projections to training images, and returns them with those images' summaries."""
    axes = fit_whitening(np.asarray(jax.jit(lift)(lengths[:, ::48])).reshape(-1, 2 * LENGTHS), AXES, POWER)
    descriptors = in_chunks(_describe, axes, lengths)
    mean = descriptors.mean(axis=0)
    descriptors -= mean
    # The histogram and the covariance get the same total variance.
    halves = np.split(descriptors.var(axis=0), [BINS * LENGTHS])
    balance = np.concatenate([np.full_like(half, (half.sum() + 1e-6) ** -0.5) for half in halves])
    descriptors *= balance
    # A randomised range finder: a full eigendecomposition would take longer than a short run.
    probes = np.random.default_rng(0).standard_normal((DESCRIPTOR, components + 128), np.float32)
    basis = np.linalg.qr(descriptors.T @ (descriptors @ probes) + 1e-4 * probes)[0]
    matrix = basis @ fit_whitening(descriptors @ basis, components, POWER)["matrix"]
    fitted = {"axes": axes, "components": {"mean": mean, "matrix": balance[:, None] * matrix}}
    return fitted, descriptors @ matrix


def fit_metric(
    summaries: Float[np.ndarray, "count components"],
    photos: np.ndarray,
    classes: np.ndarray | None,
    width: int,
    view_weight: float,
) -> Float[np.ndarray, "components width"]:
    """Whitens the scatter within classes, or without classes between neighbours, and between views.

    Args:
        summaries: Those of training photos and of views of them.
        photos: For each summary, the position of its photo's; its own position for a photo.
        classes: For each summary, its class.
        width: The columns returned, most telling first.
        view_weight: How much the scatter between a photo and its views counts beside the other.
    """
    # The ridge belongs in the descriptor's own scale, so the summary's whitening is undone first.
    scales = (summaries.var(axis=0) + 1e-6) ** (POWER / (1 - 2 * POWER))
    plain, is_photo = summaries * scales, photos == np.arange(len(photos))
    own = plain[is_photo]
    if classes is None:
        others = nearest(summaries[is_photo, :128], min(_NEIGHBOURS, len(own) - 1))
        scatter = _scatter((own[:, None] - own[others]).reshape(-1, own.shape[1]))
    else:
        _, members, sizes = np.unique(classes[is_photo], return_inverse=True, return_counts=True)
        sums = np.zeros((len(sizes), own.shape[1]), np.float32)
        np.add.at(sums, members, own)
        scatter = _scatter(own - (sums / sizes[:, None])[members])
    # Neighbours alone say little about the largest components, which are damped instead.
    matrix = _project(own, scatter, width, power=0.15 if classes is None else 0.0)
    if view_weight and width > LEAD and not is_photo.all():
        scatter += view_weight * _scatter(plain[~is_photo] - plain[photos[~is_photo]])
        parts = matrix[:, :LEAD], _project(plain, scatter, width - LEAD, power=0.0)
        shares = _LEAD_SHARE, 1 - _LEAD_SHARE
        matrix = np.hstack(
            [
                part * np.sqrt(share / ((own @ part).var(axis=0).sum() + 1e-12))
                for part, share in zip(parts, shares, strict=True)
            ]
        )
    return (scales[:, None] * matrix).astype(np.float32)


def _scatter(differences: np.ndarray) -> np.ndarray:
    """The differences' covariance, scaled to a mean variance of one."""
    return differences.T @ differences / (np.square(differences).sum() / differences.shape[1] + 1e-12)


def _project(samples: np.ndarray, scatter: np.ndarray, width: int, power: float) -> np.ndarray:
    """Whitens `scatter`, then keeps the principal components of `samples`."""
    variances, axes = np.linalg.eigh(scatter)
    # With few photos the scatter is mostly chance, so it is trusted less.
    shrink = axes / np.sqrt(np.maximum(variances, 0) + _METRIC_RIDGE + (len(scatter) / len(samples)) ** 2)
    matrix = shrink @ fit_whitening(samples @ shrink, min(width, len(shrink)), power)["matrix"]
    return np.pad(matrix, ((0, 0), (0, width - matrix.shape[1])))
