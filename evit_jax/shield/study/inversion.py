"""How much of an embedding comes back to an attacker who knows the method and its key."""

import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.linear_model import Ridge

from evit_jax.shield.polyprotect import PolyProtect
from evit_jax.shield.rivals import split_units
from evit_jax.shield.study.population import Population
from evit_jax.shield.vectors import normalise

TARGETS = 100
NEWTON_STEPS = 20
GRADIENT_STEPS = 15


def target_rows(population: Population) -> np.ndarray:
    """The tested rows that are attacked, spread over the identities."""
    return np.unique(np.linspace(population.fitting, len(population.identities) - 1, TARGETS).astype(int))


def reconstruction(
    known: Float[np.ndarray, "fitting features"],
    targets: Float[np.ndarray, "targets features"],
    population: Population,
) -> dict[str, float]:
    """Maps what was recovered to the centred embedding, by ridge regression learned on the fitting rows.

    `cosine` is the mean against the true vector. `identified` is the share that then find their identity
    first among the other tested embeddings, unprotected.
    """
    centred, rows, identities = population.centred, target_rows(population), population.identities
    # The penalty grows with the features, since with more of them than rows it is all that averages noise.
    strength = known.var(axis=0).sum() * (1 if known.shape[1] > len(known) else 0.01) + 1e-12
    model = Ridge(strength).fit(known.astype(float), centred[population.fit])
    guesses = normalise(model.predict(targets).reshape(len(rows), -1))
    scores = guesses @ centred[population.test].T
    scores[np.arange(len(rows)), rows - population.fitting] = -np.inf
    return {
        "cosine": float(np.mean(np.sum(guesses * centred[rows], axis=1))),
        "identified": float(np.mean(identities[population.test][scores.argmax(axis=1)] == identities[rows])),
    }


def invert_hash(
    key: PolyProtect, hashes: Float[np.ndarray, "n length"], known: Float[np.ndarray, "fitting dim"]
) -> Float[np.ndarray, "n dim"]:
    """Damped Gauss-Newton for the vectors that give `hashes`, and are likeliest in a Gaussian of `known`."""
    mean, dim = known.mean(axis=0), known.shape[1]
    covariance = (np.cov(known, rowvar=False).reshape(dim, dim) + 1e-4 / dim * np.eye(dim)).astype(
        known.dtype
    )
    guesses, weights = np.tile(mean, (len(hashes), 1)), np.zeros(hashes.size, known.dtype)

    def step(slopes: csr_array, weights: np.ndarray) -> np.ndarray:
        return ((slopes.T @ weights).reshape(-1, dim) @ covariance).ravel()

    # The hash is trusted more at each step, so that early steps do not overshoot into its steep parts.
    for doubt in (np.geomspace(1, 1e-4, NEWTON_STEPS) * hashes.var(axis=0).mean() + 1e-12).tolist():
        slopes = hash_jacobian(key, guesses)
        residuals = (hashes - key(guesses)).ravel() + slopes @ (guesses - mean).ravel()
        system = LinearOperator(
            (hashes.size,) * 2, lambda w, j=slopes, d=doubt: j @ step(j, w) + d * w, dtype=known.dtype
        )
        weights = cg(system, residuals, weights, maxiter=GRADIENT_STEPS)[0]
        guesses = np.clip((guesses + mean + step(slopes, weights).reshape(-1, dim)) / 2, -1, 1)
    return guesses


def hash_jacobian(key: PolyProtect, vectors: Float[np.ndarray, "n dim"]) -> csr_array:
    """The derivative of all the hashes, flattened, by all the vectors. Each row has m entries at most."""
    # Numbering from 1 leaves 0 for the padding, whose column is dropped.
    columns = np.stack(key.positions(np.arange(1, vectors.size + 1).reshape(vectors.shape)), axis=2).ravel()
    starts = np.arange(0, len(columns) + 1, len(key.exponents))
    entries = np.stack(key.slopes(vectors), axis=2).ravel()
    return csr_array((entries, columns, starts), shape=(len(starts) - 1, vectors.size + 1))[:, 1:]


def unshuffle_units(
    templates: Float[np.ndarray, "n units size"], known: Float[np.ndarray, "fitting dim"]
) -> Float[np.ndarray, "n padded"]:
    """Puts each block where it is likeliest, given a Gaussian for each place fitted on `known`."""
    costs = []
    for blocks in split_units(known).astype(float).transpose(1, 0, 2):
        size = blocks.shape[1]
        covariance = np.cov(blocks, rowvar=False).reshape(size, size) + 0.01 * known.var() * np.eye(size)
        offsets = templates - blocks.mean(axis=0)
        costs.append(np.sum(offsets @ np.linalg.inv(covariance) * offsets, axis=2))
    orders = np.array([linear_sum_assignment(cost)[1] for cost in np.stack(costs, axis=1)])
    return np.take_along_axis(templates, orders[..., None], axis=1).reshape(len(templates), -1)
