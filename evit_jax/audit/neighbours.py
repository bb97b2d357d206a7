"""Learns, from an attacker's own photos, which blocks lie side by side and where in a photo they belong."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, UInt8
from tqdm import trange

from evit_jax.audit.outlines import grid_shape
from input_pipeline.records import BLOCKS, LENGTHS
from input_pipeline.sampler import batch_positions

_BATCH = 4
_RATE, _WARM_SHARE = 0.085, 0.05
_LEAST_ODDS = 1e-30
_WIDTH = 192
_CODE = 32
_SIDE = max(grid_shape(False))
_BLOCK = np.arange(BLOCKS)


class Guess(NamedTuple):
    """Logits that block j is to the right of block i, or below it, and of each block's row and column."""

    right: Float[Array, "blocks blocks"]
    below: Float[Array, "blocks blocks"]
    rows: Float[Array, "blocks side"]
    columns: Float[Array, "blocks side"]


class _Network(nn.Module):
    """Treats the blocks as a set, so it works alike on shuffled ones."""

    @nn.compact
    def __call__(self, lengths: UInt8[Array, "blocks 128"], portrait: Bool[Array, ""]) -> Guess:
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
        return Guess(pairs(), pairs(), *jnp.split(jnp.where(portrait, upright, wide), 2, axis=1))


def _pair_loss(logits: Array, stride: Array, valid: Array) -> Array:
    """Each block picks its neighbour among all, in both directions."""
    # No logit is above zero, so one exponential serves both directions.
    odds, right = jnp.exp(logits), valid[:, None] & (_BLOCK[:, None] + stride == _BLOCK[None])
    forth, back = (jnp.log(odds.sum(axis) + _LEAST_ODDS) for axis in (1, 0))
    return (forth @ valid + back @ jnp.roll(valid, stride) - 2 * logits.sum(where=right)) / valid.sum()


def _loss(parameters: optax.Params, lengths: Array, portrait: Array) -> Array:
    guess = _Network().apply(parameters, lengths, portrait)  # type: ignore[arg-type]
    assert isinstance(guess, Guess)
    width = jnp.where(portrait, grid_shape(True)[1], grid_shape(False)[1])
    places = jnp.stack(jnp.divmod(_BLOCK, width))
    place = optax.softmax_cross_entropy(jnp.stack([guess.rows, guess.columns]), nn.one_hot(places, _SIDE))
    return (
        _pair_loss(guess.right, jnp.array(1), places[1] < width - 1)
        + _pair_loss(guess.below, width, width + _BLOCK < BLOCKS)
        + place.sum() / BLOCKS
    )


def _start(seed: int) -> optax.Params:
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
            return _RATE * jnp.minimum((number + 1) / (_WARM_SHARE * steps + 1), 1 - number / steps)

        # Muon guesses more neighbours after 300 steps than Adam does after 800.
        optimiser = optax.contrib.muon(rate, beta=0.8, weight_decay=0.01)

        @jax.jit
        def step(parameters: optax.Params, state: optax.OptState, *batch: Array) -> tuple:
            updates, state = optimiser.update(_gradients(parameters, *batch), state, parameters)
            return optax.apply_updates(parameters, updates), state

        parameters = _start(seed)
        state = jax.jit(optimiser.init)(parameters)
        for number in trange(steps, desc="learning neighbours", disable=None, leave=False):
            rows = batch_positions(seed, number, len(lengths), _BATCH)
            parameters, state = jax.block_until_ready(step(parameters, state, lengths[rows], portrait[rows]))
        self._parameters, self._apply = parameters, jax.jit(_Network().apply)

    def __call__(self, lengths: UInt8[np.ndarray, "blocks 128"], portrait: bool) -> Guess:
        return self._apply(self._parameters, lengths, portrait)
