"""The attack on the shuffle.

It learns from an attacker's own photos which blocks lie side by side, and where in a photo they belong. From
those guesses it puts a target's blocks back on the grid.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, UInt8
from scipy.optimize import linear_sum_assignment
from tqdm import tqdm, trange

from evit_base.workers import Workers
from evit_jax.audit.measures import Sample, best_mirror, detail, grid_shape, likeness, outline, own_features
from evit_jax.cipher.encryption import make_view
from evit_jax.jpeg.rendition import render, resize
from input_pipeline.records import BLOCKS, LENGTHS
from input_pipeline.sampler import batch_positions

logger = logging.getLogger(__name__)

_BATCH = 4
_LEARNING_RATE, _WARMUP_SHARE = 0.085, 0.05
_LEAST_ODDS = 1e-30
_WIDTH = 192
_CODE = 32
_SIDE = max(grid_shape(False))
_BLOCK = np.arange(BLOCKS)

_ROUNDS = 30
# Keeps one unlikely neighbour from ruling a block out.
_FLOOR = 0.02
_PLACE_WEIGHT = 0.5


#: From this likeness on, a layout counts as nearly restored.
RESTORED = 0.7
_MIN_TRAINING = 400
_FLAT_PUZZLES = 6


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
