"""Puts shuffled blocks back on the grid, from guesses about their neighbours."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.optimize import linear_sum_assignment

from evit_jax.audit.neighbours import Guess
from evit_jax.audit.outlines import grid_shape
from input_pipeline.records import BLOCKS

_ROUNDS = 30
# Keeps one unlikely neighbour from ruling a block out.
_FLOOR = 0.02
_PLACE_WEIGHT = 0.5


def _balanced(logits: Float[Array, "blocks blocks"]) -> Float[Array, "blocks blocks"]:
    """Probabilities whose rows and columns all sum to about one (Sinkhorn)."""
    weights = jnp.exp(jnp.maximum(logits - logits.max(axis=1, keepdims=True), -30))

    def balance(_: int, columns: Array) -> Array:
        return 1 / ((1 / (weights @ columns)) @ weights)

    weights = weights * jax.lax.fori_loop(0, 15, balance, jnp.ones(BLOCKS))[None]
    return weights / weights.sum(axis=1, keepdims=True)


@jax.jit
def right_neighbours(guess: Guess) -> Int[Array, " blocks"]:
    """The likeliest block to the right of each."""
    return _balanced(guess.right).argmax(axis=1)


@jax.jit
def _anneal(guess: Guess) -> Float[Array, "rows columns blocks"]:
    """Graduated assignment: each cell holds a mixture of blocks, which the cells around it sharpen."""
    rows, columns = grid_shape(False)
    prior = (
        jax.nn.log_softmax(guess.rows[:, :rows]).T[:, None]
        + jax.nn.log_softmax(guess.columns[:, :columns]).T[None]
    )
    right, below = (BLOCKS * _balanced(logits) for logits in (guess.right, guess.below))
    left, above = right.T, below.T

    def sharpen(mixture: Array, coldness: Array) -> tuple[Array, None]:
        def support(cells: Array, odds: Array, *padding: tuple[int, int]) -> Array:
            return jnp.pad(cells @ odds + _FLOOR, (*padding, (0, 0)), constant_values=1)

        field = _PLACE_WEIGHT * prior + jnp.log(
            support(mixture[:, :-1], right, (0, 0), (1, 0))
            * support(mixture[:, 1:], left, (0, 0), (0, 1))
            * support(mixture[:-1], below, (1, 0), (0, 0))
            * support(mixture[1:], above, (0, 1), (0, 0))
        )
        update = _balanced(coldness * field.reshape(BLOCKS, BLOCKS)).reshape(mixture.shape)
        return (mixture + 3 * update) / 4, None

    start = jnp.full((rows, columns, BLOCKS), 1 / BLOCKS)
    return jax.lax.scan(sharpen, start, jnp.geomspace(0.4, 2.0, _ROUNDS))[0]


def reassemble(guess: Guess, portrait: bool) -> Int[np.ndarray, " cells"]:
    """The block to put in each cell, row by row."""
    # An upright photo is solved lying on its side, so that one compiled program serves for both.
    if portrait:
        mixture = np.asarray(_anneal(Guess(guess.below, guess.right, guess.columns, guess.rows))).swapaxes(
            0, 1
        )
    else:
        mixture = np.asarray(_anneal(guess))
    return linear_sum_assignment(mixture.reshape(BLOCKS, BLOCKS), maximize=True)[1]


def share_of_right_pairs(lefts: np.ndarray, rights: np.ndarray, portrait: bool) -> float:
    """The share of a photo's side-by-side pairs that are among those given, as true positions."""
    rows, columns = grid_shape(portrait)
    return float(((rights == lefts + 1) & (rights % columns > 0)).sum() / (rows * (columns - 1)))
