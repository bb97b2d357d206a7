"""The attacks of a server that has no key, on code lengths or on sizes alone.

They find a known photo or photos that are alike, predict labels, and undo the shuffle. For the last, a
network learns from the attacker's own photos which blocks lie side by side, and where in a photo they belong.
An outline is what anyone can draw from a file's code lengths. Padding gives many sealed files one size: an
attack cannot tell those apart, and is scored as if it drew lots.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, UInt8
from PIL import Image
from scipy.linalg.lapack import dtrtri
from scipy.optimize import linear_sum_assignment
from tqdm import tqdm, trange

from evit_base.workers import Workers
from evit_jax.cipher.encryption import make_view
from evit_jax.jpeg.header import LANDSCAPE, PORTRAIT
from evit_jax.jpeg.rendition import Rendition, render, resize
from evit_jax.jpeg.walker import Scan
from evit_jax.models.histogram import BINS
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Features
from input_pipeline.sampler import batch_positions

logger = logging.getLogger(__name__)

_TRAINING_SHARE = 0.7
_MAX_QUERIES = 1000

Descriptors = Float[np.ndarray, "photos width"]

_SHORTLIST = 60
_COARSE = np.r_[0:15, 64:67, 96:99]

Sizes = Int[np.ndarray, " photos"]

# Widths of the smoothing kernel in log size: from less than a step of the padding, to a factor of four.
_WIDTHS = np.geomspace(0.001, 1.4, 16)

# For undoing the shuffle.
_BATCH = 4
_LEARNING_RATE, _WARMUP_SHARE = 0.085, 0.05
_LEAST_ODDS = 1e-30
_WIDTH = 192
_CODE = 32
_SIDE = max(LANDSCAPE) // 8
_BLOCK = np.arange(BLOCKS)

_ROUNDS = 30
# Keeps one unlikely neighbour from ruling a block out.
_FLOOR = 0.02
_PLACE_WEIGHT = 0.5

#: From this likeness on, a layout counts as nearly restored.
RESTORED = 0.7
_MIN_TRAINING = 400
_FLAT_PUZZLES = 6


def grid_shape(portrait: bool) -> tuple[int, int]:
    """The rows and columns of blocks."""
    width, height = PORTRAIT if portrait else LANDSCAPE
    return height // 8, width // 8


def outline(lengths: UInt8[np.ndarray, "blocks 128"], portrait: bool) -> Float[np.ndarray, "rows columns"]:
    """The sum of each block's AC lengths of luma, in the order given."""
    return lengths[:, 1:64].sum(axis=1, dtype=np.float32).reshape(grid_shape(portrait))


def detail(picture: Image.Image) -> Float[np.ndarray, "rows columns"]:
    """What an outline is compared with: the log of the contrast inside each block of the plain picture."""
    blocks = np.asarray(picture.convert("L"), np.float32).reshape(picture.height // 8, 8, -1, 8)
    return np.log1p(blocks.std(axis=(1, 3)))


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of two maps: 1 for the same shapes, and about 0 for unrelated ones or a flat one."""
    first, second = (values.ravel() - values.mean(dtype=np.float64) for values in (first, second))
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / scale) if scale > 1e-6 else 0.0


def best_mirror(drawn: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """`drawn`, mirrored whichever way is most like `truth`. A mirrored outline gives away just as much."""
    return max((drawn, drawn[::-1], drawn[:, ::-1], drawn[::-1, ::-1]), key=lambda one: likeness(one, truth))


class Encrypted(NamedTuple):
    """The JPEG part of a cipher file, its features, and the figures measured on it."""

    jpeg: bytes
    lengths: np.ndarray
    huffman: np.ndarray
    figures: dict[str, float]


class Sample(NamedTuple):
    """`picture` is the decoded photo, `schemes` has its keyless files, and `sealed_bytes` is its sealed size.

    `order`, the secret of the shuffle, and `digest`, the original's SHA-256, are kept only to score attacks.
    """

    name: str
    picture: Image.Image
    plain: Rendition
    order: np.ndarray
    schemes: dict[str, Encrypted]
    sealed_bytes: int
    digest: bytes
    flat: bool


def own_features(rendition: Rendition) -> tuple[np.ndarray, np.ndarray]:
    """What an attacker gets by encrypting a picture with its blocks in place: no key changes a length."""
    return Scan.unstuff(rendition.scan).measure()[:2]


def accuracy_with_ties(
    costs: Float[np.ndarray, "tries choices"], right: Bool[np.ndarray, "tries choices"]
) -> float:
    """The share of tries whose cheapest choice is right. A tie counts for the odds of drawing a right one."""
    cheapest = costs == costs.min(axis=1, keepdims=True)
    return float(((cheapest & right).sum(axis=1) / cheapest.sum(axis=1)).mean())


def _classes(labels: Sequence[str]) -> list[np.ndarray]:
    """The rows of each class of two photos or more; nothing, unless there are two such classes."""
    known = np.array(labels, str)
    members = [np.flatnonzero(known == label) for label in np.unique(known[known != ""])]
    members = [rows for rows in members if len(rows) > 1]
    return members if len(members) > 1 else []


def split_classes(labels: Sequence[str]) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
    """The first 70% of each class's rows to train on, and the rest to test on. None without two classes."""
    parts = [np.split(rows, [int(_TRAINING_SHARE * len(rows))]) for rows in _classes(labels)]
    return ([part[0] for part in parts], [part[1] for part in parts]) if parts else None


def label_figures(accuracy: float, training: list[np.ndarray], tests: list[np.ndarray]) -> dict[str, float]:
    """A classifier's accuracy, beside that of always naming the commonest class."""
    tested = [len(rows) for rows in tests]
    return {
        "accuracy": accuracy,
        "chance": max(tested) / sum(tested),
        "classes": len(tests),
        "trained_on": sum(map(len, training)),
        "tested_on": sum(tested),
    }


def search_figures(
    labels: Sequence[str], distances: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> dict[str, float] | None:
    """How often the nearest other file has a file's label. None without two classes.

    `distances` takes the rows of the queries and of the gallery, and gives a matrix.
    """
    if not (classes := _classes(labels)):
        return None
    gallery = np.sort(np.concatenate(classes))
    queries, (_, label) = gallery[:_MAX_QUERIES], np.unique(labels, return_inverse=True)
    others = queries[:, None] != gallery
    right = others & (label[queries, None] == label[gallery])
    return {
        "same_label": accuracy_with_ties(np.where(others, distances(queries, gallery), np.inf), right),
        "chance": float(right.sum() / others.sum()),
        "queries": len(queries),
        "archive": len(gallery),
    }


class FileDescriptors(NamedTuple):
    """What the attacks keep of some cipher files: a descriptor, and each block's lowest frequencies."""

    descriptors: Descriptors
    blocks: UInt8[np.ndarray, "photos blocks coarse"]

    @classmethod
    def join(cls, parts: Sequence["FileDescriptors"]) -> "FileDescriptors":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def _root_histograms(lengths: UInt8[np.ndarray, "photos blocks 128"]) -> Descriptors:
    """The histogram model's descriptor, counted: for few photos, far quicker than its compiled program."""
    columns = np.arange(LENGTHS)
    cells = (np.minimum(photo, BINS - 1).astype(np.intp) * LENGTHS + columns for photo in lengths)
    counts = np.stack([np.bincount(each.ravel(), minlength=BINS * LENGTHS) for each in cells])
    return np.sqrt(counts / lengths.shape[1])


def describe(features: Features, scheme: str) -> FileDescriptors:
    """Histograms of the lengths, the Huffman counts and, where blocks are in place, the outline."""
    parts = [_root_histograms(features.lengths), np.sqrt(features.huffman)]
    if scheme == "paper":
        parts.append(features.lengths[:, :, 1:64].sum(axis=2))
    # Saving a photo again changes the smallest coefficients most.
    blocks = np.maximum(features.lengths[:, :, _COARSE], 2, order="C")
    return FileDescriptors(np.concatenate(parts, axis=1, dtype=np.float32), blocks)


def _deviations(signal: Descriptors) -> Float[np.ndarray, " width"]:
    return signal.std(axis=0, dtype=np.float64) + 0.02


def _whitening(noise: Descriptors, signal: Descriptors) -> Float[np.ndarray, "width width"]:
    """A linear map that whitens `noise`, so that distances are affected by it least.

    The fewer samples there are, the more the covariance is shrunk towards the variances of `signal`.
    """
    spread = _deviations(signal)
    scaled = noise / spread
    covariance = scaled.T @ scaled / len(scaled)
    trust = len(scaled) / (len(scaled) + scaled.shape[1] / 2)
    floor = (1 - trust) * np.trace(covariance) / len(covariance) + 1e-6
    factor = np.linalg.cholesky(trust * covariance + floor * np.eye(len(covariance)))
    return (dtrtri(factor, lower=True)[0].T / spread[:, None]).astype(np.float32)


def _distances(queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Squared, between every pair."""
    centre = gallery.mean(axis=0, dtype=np.float32)
    queries, gallery = queries - centre, gallery - centre
    return np.maximum(
        (queries**2).sum(axis=1)[:, None] + (gallery**2).sum(axis=1) - 2 * queries @ gallery.T, 0
    )


def _chamfer_distances(blocks: np.ndarray, candidates: np.ndarray) -> Float[np.ndarray, " candidates"]:
    """How far each block of a photo and of a candidate is from the other's nearest block, in any order."""
    first, others = blocks.astype(np.float32), candidates.astype(np.float32)
    # With the squared norms as columns, one product gives the blocks' distances, and exactly.
    first = np.column_stack([-2 * first, (first**2).sum(axis=1), np.ones(len(first), np.float32)])
    norms = np.einsum("cbi,cbi->cb", others, others)
    between = np.empty((len(first), others.shape[1]), np.float32)
    nearest = np.empty((2, *norms.shape), np.int32)
    for number, other in enumerate(np.dstack([others, np.ones_like(norms), norms])):
        # Floats that are not negative are in the order of their bits, which are quicker to compare.
        bits = np.matmul(first, other.T, out=between).view(np.int32)
        nearest[:, number] = bits.min(axis=0), bits.min(axis=1)
    return nearest.view(np.float32).mean(axis=2).sum(axis=0)


def found_by_lengths(archive: FileDescriptors, copies: FileDescriptors, targets: int) -> float:
    """The share of the first `targets` copies for which their own photo's cipher file is ranked first.

    Copy `n` is of the archive's photo `n`. The copies after the targets are the attacker's own, from
    which it learns how copying changes a descriptor. The nearest files are then compared block by block.
    """
    queries, gallery = copies.descriptors[:targets], archive.descriptors
    changes = copies.descriptors[targets:] - gallery[targets : len(copies.descriptors)]
    if edited := changes.any():
        shift = changes.mean(axis=0)
        mapping = _whitening(changes - shift, gallery)
        queries, gallery = (queries - shift) @ mapping, gallery @ mapping
    distances = _distances(queries, gallery)

    def is_found(target: int) -> bool:
        shortlist = np.argsort(distances[target])[: _SHORTLIST if edited else 2]
        mismatches = _chamfer_distances(copies.blocks[target], archive.blocks[shortlist])
        best = shortlist[np.argmin(distances[target, shortlist] * mismatches**2)]
        # Finding a second file of the very same picture is finding the photo.
        return np.array_equal(archive.descriptors[best], archive.descriptors[target])

    return sum(Workers().map(is_found, range(targets), targets)) / targets


def _without_outlines(archive: Descriptors) -> Descriptors:
    """Outlines vary too much within a class to help in telling classes apart."""
    return archive[:, : BINS * LENGTHS + HUFFMAN]


def search_alike(archive: Descriptors, labels: Sequence[str]) -> dict[str, float] | None:
    """How often the nearest file has the same label, with no training. None without two classes."""
    archive = _without_outlines(archive)
    archive = archive / _deviations(archive).astype(np.float32)
    return search_figures(labels, lambda queries, gallery: _distances(archive[queries], archive[gallery]))


def predict_labels(archive: Descriptors, labels: Sequence[str]) -> dict[str, float] | None:
    """Fits a linear discriminant to 70% of each class and tests it on the rest. None without two classes."""
    if not (split := split_classes(labels)):
        return None
    archive, (training, tests) = _without_outlines(archive), split
    centres = np.stack([archive[rows].mean(axis=0) for rows in training])
    noise = np.concatenate([archive[rows] - centre for rows, centre in zip(training, centres, strict=True)])
    mapping = _whitening(noise, archive)
    truth = np.repeat(np.arange(len(tests)), [len(rows) for rows in tests])
    guesses = _distances(archive[np.concatenate(tests)] @ mapping, centres @ mapping).argmin(axis=1)
    return label_figures(float((guesses == truth).mean()), training, tests)


def size_anonymity(sizes: Sizes) -> dict[str, float]:
    """How many files share a size. `bits` is the entropy of a file's size."""
    _, which, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    return {
        "distinct": len(counts),
        "median_sharing": float(np.median(counts[which])),
        "alone": float(np.mean(counts[which] == 1)),
        "bits": float(np.log2(len(sizes) / counts[which]).mean()),
    }


def found_by_size(sizes: Sizes, copies: Sizes, photos: Sequence[bytes], targets: int) -> float:
    """The share of the first `targets` copies for which their own photo's file has the likeliest size.

    Copy `n` is of photo `n`. The copies after the targets are the attacker's own, from which it learns
    how a copy's size tells its photo's. Equal values in `photos` mark files of the very same photo.
    """
    archive, guesses = np.log(sizes), np.log(copies[:targets])
    given, wanted = np.log(copies[targets:]), archive[targets : len(copies)]
    if len(given):
        slope = np.polyfit(given, wanted, 1)[0] if np.ptp(given) else 1
        guesses = wanted.mean() + slope * (guesses - given.mean())
    _, photo = np.unique(photos, return_inverse=True)
    return accuracy_with_ties(np.abs(guesses[:, None] - archive), photo[:targets, None] == photo)


def search_by_size(sizes: Sizes, labels: Sequence[str]) -> dict[str, float] | None:
    """How often the file nearest in size has the same label. None without two classes."""
    logs = np.log(sizes)
    return search_figures(labels, lambda queries, gallery: np.abs(logs[queries, None] - logs[gallery]))


def predict_by_size(sizes: Sizes, labels: Sequence[str]) -> dict[str, float] | None:
    """Predicts labels by a vote of the training files of about the same size. None without two classes.

    "About" is the width that does best on the training files, each left out of its own vote.
    """
    if not (split := split_classes(labels)):
        return None
    training, tests = split
    logs, which = np.unique(np.log(sizes), return_inverse=True)
    counts = np.stack([np.bincount(which[rows], minlength=len(logs)) for rows in training], axis=1)

    def votes(width: float, voters: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each file's votes for each class, and its true class."""
        # Heavy tails leave no size without a vote.
        kernel = 1 / (1 + ((logs[:, None] - logs) / width) ** 2) ** 2
        truth = np.repeat(np.eye(len(voters), dtype=bool), [len(rows) for rows in voters], axis=0)
        return (kernel @ counts)[which[np.concatenate(voters)]], truth

    def left_out(width: float) -> float:
        cast, truth = votes(width, training)
        return accuracy_with_ties(np.round(truth - cast, 12), truth)

    cast, truth = votes(max(_WIDTHS, key=left_out), tests)
    return label_figures(accuracy_with_ties(-cast, truth), training, tests)


class Logits(NamedTuple):
    """Logits that block j is to the right of block i, or below it, and of each block's row and column."""

    right: Float[Array, "blocks blocks"]
    below: Float[Array, "blocks blocks"]
    rows: Float[Array, "blocks side"]
    columns: Float[Array, "blocks side"]


class _Network(nn.Module):
    """Treats the blocks as a set, so it works alike on shuffled ones."""

    @nn.compact
    def __call__(self, lengths: UInt8[Array, "blocks 128"], portrait: Bool[Array, ""]) -> Logits:
        x = lengths.astype(jnp.float32)
        mean = x.mean(axis=0, keepdims=True)
        x = nn.Dense(_WIDTH)((x - mean) / 2) + nn.Dense(_WIDTH)(mean / 4)
        x = nn.gelu(x)
        x = x + nn.gelu(nn.Dense(_WIDTH)(x))

        def pairs() -> Array:
            first, second = jnp.split(nn.Dense(2 * _CODE)(x) / 2, 2, axis=1)
            closeness = first @ second.T - ((first**2).sum(1)[:, None] + (second**2).sum(1)[None]) / 2
            return closeness - 1e4 * jnp.eye(BLOCKS)

        upright, wide = jnp.split(nn.Dense(4 * _SIDE)(x), 2, axis=1)
        return Logits(pairs(), pairs(), *jnp.split(jnp.where(portrait, upright, wide), 2, axis=1))


def _pair_loss(logits: Array, stride: Array, valid: Array) -> Array:
    """Each block picks its neighbour among all, in both directions."""
    # No logit is above zero, so one exponential serves both directions.
    odds, right = jnp.exp(logits), valid[:, None] & (_BLOCK[:, None] + stride == _BLOCK[None])
    forth, back = (jnp.log(odds.sum(axis) + _LEAST_ODDS) for axis in (1, 0))
    return (forth @ valid + back @ jnp.roll(valid, stride) - 2 * logits.sum(where=right)) / valid.sum()


def _loss(parameters: optax.Params, lengths: Array, portrait: Array) -> Array:
    guess = _Network().apply(parameters, lengths, portrait)  # type: ignore[arg-type]
    assert isinstance(guess, Logits)
    width = jnp.where(portrait, grid_shape(True)[1], grid_shape(False)[1])
    places = jnp.stack(jnp.divmod(_BLOCK, width))
    place = optax.softmax_cross_entropy(jnp.stack([guess.rows, guess.columns]), nn.one_hot(places, _SIDE))
    return (
        _pair_loss(guess.right, jnp.array(1), places[1] < width - 1)
        + _pair_loss(guess.below, width, width + _BLOCK < BLOCKS)
        + place.sum() / BLOCKS
    )


def _initial_parameters(seed: int) -> optax.Params:
    """Flax's usual spread, from NumPy: compiling JAX's generator takes as long as fifty steps."""
    example = np.zeros((BLOCKS, LENGTHS), np.uint8)
    shapes = jax.eval_shape(lambda: _Network().init(jax.random.key(0), example, False))
    draws = np.random.default_rng(seed)

    def drawn(shape: tuple[int, ...]) -> np.ndarray:
        return draws.normal(0, shape[0] ** -0.5 if len(shape) > 1 else 0, shape).astype(np.float32)

    return jax.tree.map(lambda leaf: drawn(leaf.shape), shapes)


def _gradients(parameters: optax.Params, lengths: Array, portrait: Array) -> optax.Updates:
    """The batch's mean. One photo at a time, its pairs stay in the processor's cache."""
    each = jax.lax.map(lambda photo: jax.grad(_loss)(parameters, *photo), (lengths, portrait))
    return jax.tree.map(lambda leaf: leaf.mean(axis=0), each)


class NeighbourModel:
    """Trains for `steps` on photos whose blocks are in their true order."""

    def __init__(
        self, lengths: UInt8[np.ndarray, "photos blocks 128"], portrait: np.ndarray, steps: int, seed: int
    ) -> None:
        def rate(number: Any) -> Array:
            warmup = (number + 1) / (_WARMUP_SHARE * steps + 1)
            return _LEARNING_RATE * jnp.minimum(warmup, 1 - number / steps)

        # Muon guesses more neighbours after 300 steps than Adam does after 800.
        optimiser = optax.contrib.muon(rate, beta=0.8, weight_decay=0.01)

        @jax.jit
        def step(parameters: optax.Params, state: optax.OptState, *batch: Array) -> tuple:
            updates, state = optimiser.update(_gradients(parameters, *batch), state, parameters)
            return optax.apply_updates(parameters, updates), state

        parameters = _initial_parameters(seed)
        state = jax.jit(optimiser.init)(parameters)
        for number in trange(steps, desc="learning neighbours", disable=None, leave=False):
            rows = batch_positions(seed, number, len(lengths), _BATCH)
            parameters, state = jax.block_until_ready(step(parameters, state, lengths[rows], portrait[rows]))
        self._parameters, self._apply = parameters, jax.jit(_Network().apply)

    def __call__(self, lengths: UInt8[np.ndarray, "blocks 128"], portrait: bool) -> Logits:
        return self._apply(self._parameters, lengths, portrait)


def _sinkhorn(logits: Float[Array, "blocks blocks"]) -> Float[Array, "blocks blocks"]:
    """Probabilities whose rows and columns all sum to about one (Sinkhorn)."""
    weights = jnp.exp(jnp.maximum(logits - logits.max(axis=1, keepdims=True), -30))

    def balance(_: int, columns: Array) -> Array:
        return 1 / ((1 / (weights @ columns)) @ weights)

    weights = weights * jax.lax.fori_loop(0, 15, balance, jnp.ones(BLOCKS))[None]
    return weights / weights.sum(axis=1, keepdims=True)


@jax.jit
def right_neighbours(guess: Logits) -> Int[Array, " blocks"]:
    """The likeliest block to the right of each."""
    return _sinkhorn(guess.right).argmax(axis=1)


@jax.jit
def _anneal(guess: Logits) -> Float[Array, "rows columns blocks"]:
    """Graduated assignment: each cell holds a mixture of blocks, which the cells around it sharpen."""
    rows, columns = grid_shape(False)
    prior = (
        jax.nn.log_softmax(guess.rows[:, :rows]).T[:, None]
        + jax.nn.log_softmax(guess.columns[:, :columns]).T[None]
    )
    right, below = (BLOCKS * _sinkhorn(logits) for logits in (guess.right, guess.below))
    left, above = right.T, below.T

    def sharpen(mixture: Array, sharpness: Array) -> tuple[Array, None]:
        def support(cells: Array, odds: Array, *padding: tuple[int, int]) -> Array:
            return jnp.pad(cells @ odds + _FLOOR, (*padding, (0, 0)), constant_values=1)

        field = _PLACE_WEIGHT * prior + jnp.log(
            support(mixture[:, :-1], right, (0, 0), (1, 0))
            * support(mixture[:, 1:], left, (0, 0), (0, 1))
            * support(mixture[:-1], below, (1, 0), (0, 0))
            * support(mixture[1:], above, (0, 1), (0, 0))
        )
        update = _sinkhorn(sharpness * field.reshape(BLOCKS, BLOCKS)).reshape(mixture.shape)
        return (mixture + 3 * update) / 4, None

    start = jnp.full((rows, columns, BLOCKS), 1 / BLOCKS)
    return jax.lax.scan(sharpen, start, jnp.geomspace(0.4, 2.0, _ROUNDS))[0]


def reassemble(guess: Logits, portrait: bool) -> Int[np.ndarray, " cells"]:
    """The block to put in each cell, row by row."""
    # An upright photo is solved lying on its side, so that one compiled program serves for both.
    lying = Logits(guess.below, guess.right, guess.columns, guess.rows) if portrait else guess
    mixture = np.asarray(_anneal(lying))
    mixture = mixture.swapaxes(0, 1) if portrait else mixture
    return linear_sum_assignment(mixture.reshape(BLOCKS, BLOCKS), maximize=True)[1]


def share_of_right_pairs(lefts: np.ndarray, rights: np.ndarray, portrait: bool) -> float:
    """The share of a photo's side-by-side pairs that are among those given, as true positions."""
    rows, columns = grid_shape(portrait)
    return float(((rights == lefts + 1) & (rights % columns > 0)).sum() / (rows * (columns - 1)))


class Unshuffled(NamedTuple):
    """The result of `unshuffle`.

    Attributes:
        outlines: What it drew of the first targets.
        best_layouts: Every photo that it laid out, with what it drew, the best first.
    """

    figures: dict[str, Any]
    outlines: list[np.ndarray]
    best_layouts: Sequence[tuple[Sample, np.ndarray]]


def _train(own: Sequence[Sample], steps: int, seed: int) -> NeighbourModel:
    examples = [(one.schemes["paper"].lengths, one.plain.portrait) for one in own]
    draws = np.random.default_rng(seed)
    # A handful of photos would be learned by heart.
    for number in range(min(_MIN_TRAINING, 4 * steps) - len(own)):
        one = own[number % len(own)]
        view = render(make_view(one.picture, draws, number // len(own)), one.plain.quality)
        examples.append((own_features(view)[0], view.portrait))
    lengths, portrait = map(np.stack, zip(*examples, strict=True))
    return NeighbourModel(lengths, portrait, steps, seed)


class _Solved(NamedTuple):
    outline: np.ndarray
    placed: float
    likeness: float
    likeness_to_another: float


def _solve(target: Sample, guess: Logits, another: Sample) -> _Solved:
    portrait, picture = target.plain.portrait, resize(target.picture)
    layout = reassemble(guess, portrait)
    cells = target.order[layout].reshape(grid_shape(portrait))
    drawn = outline(target.schemes["shuffled"].lengths[layout], portrait)
    # Most photos are busiest in the middle, so a layout is somewhat like any photo.
    truth, other = detail(picture), detail(another.picture.resize(picture.size))
    return _Solved(
        best := best_mirror(drawn, truth),
        share_of_right_pairs(cells[:, :-1], cells[:, 1:], portrait),
        likeness(best, truth),
        likeness(best_mirror(drawn, other), other),
    )


def _likenesses(solved: Sequence[_Solved]) -> dict[str, float]:
    return {
        "outline_likeness": float(np.mean([one.likeness for one in solved])),
        "best_outline_likeness": max(one.likeness for one in solved),
        "likeness_to_another_photo": float(np.mean([one.likeness_to_another for one in solved])),
        "laid_out": len(solved),
    }


def unshuffle(
    targets: Sequence[Sample], own: Sequence[Sample], steps: int, puzzles: int, seed: int
) -> Unshuffled:
    """Learns from `own`, guesses the neighbours in every target, and lays out the first `puzzles` of them.

    Flat pictures are the easiest, and a sample may miss them, so a few are laid out wherever they come.
    The attack sees a target's shuffled lengths and its orientation. The rest serves only to score it.
    """
    model, first_few = _train(own, steps, seed), range(min(puzzles, len(targets)))
    logger.info("3/3 Putting the blocks back")
    flat = [number for number, target in enumerate(targets) if target.flat]
    wanted = {*first_few, *flat[: min(puzzles, _FLAT_PUZZLES)]}

    def attack(number: int) -> tuple[float, _Solved | None]:
        target = targets[number]
        guess = model(target.schemes["shuffled"].lengths, target.plain.portrait)
        rights = target.order[right_neighbours(guess)]
        guessed = share_of_right_pairs(target.order, rights, target.plain.portrait)
        return guessed, _solve(target, guess, own[number % len(own)]) if number in wanted else None

    results = Workers().map(attack, range(len(targets)), len(targets))
    guessed, attempts = zip(
        *tqdm(results, "unshuffling", len(targets), leave=False, disable=None), strict=True
    )
    solved = {number: one for number, one in enumerate(attempts) if one}
    best_first = sorted(solved, key=lambda number: -solved[number].likeness)
    figures = {
        "right_neighbours_guessed": float(np.mean(guessed)),
        "right_neighbours_in_layout": float(np.mean([solved[number].placed for number in first_few])),
        "right_neighbours_by_chance": 1 / (BLOCKS - 1),
        **_likenesses([solved[number] for number in first_few]),
        "trained_on": len(own),
        "guessed_for": len(guessed),
        "flat": _likenesses([solved[number] for number in flat if number in solved]) if flat else None,
        "tried": len(solved),
        "best_likeness_tried": solved[best_first[0]].likeness,
        "restored": [targets[number].name for number in best_first if solved[number].likeness >= RESTORED],
    }
    best_layouts = [(targets[number], solved[number].outline) for number in best_first]
    return Unshuffled(figures, [solved[number].outline for number in first_few], best_layouts)
