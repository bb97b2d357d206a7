"""Applies each unencrypted protection to a population, and measures it."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from evit_jax.shield import rivals
from evit_jax.shield.study.inversion import reconstruction, target_rows, unshuffle_units
from evit_jax.shield.study.leakage import attribute_leakage
from evit_jax.shield.study.population import Population
from evit_jax.shield.study.recognition import Scores, error_rates, linkability, rank_1
from evit_jax.shield.vectors import normalise

Rows = Float[np.ndarray, "n dim"]
Result = dict[str, Any]
_T = TypeVar("_T")


def cosines(probes: Rows, references: Rows) -> Scores:
    return normalise(probes) @ normalise(references).T


class Trials:
    """With `brief`, leaves out what sweeps do not plot. `times` gathers each stage's milliseconds an item."""

    def __init__(self, population: Population, seed: int, brief: bool = False) -> None:
        self.population, self.seed, self.brief = population, seed, brief
        self.fit, self.test = population.fit, population.test
        self.identities, self.targets = population.identities[self.test], target_rows(population)
        self.times: dict[str, float] = {}

    def timed(self, stage: str, items: int, action: Callable[[], _T]) -> _T:
        start = time.perf_counter()
        result = action()
        self.times[stage] = (time.perf_counter() - start) / items * 1e3
        return result

    def recognition(self, scores: Scores) -> Result:
        return {
            "rank_1": rank_1(scores, self.identities),
            **({} if self.brief else error_rates(scores, self.identities)),
        }

    def plain(self, vectors: Rows) -> Result:
        scores = cosines(vectors[self.test], vectors[self.test])
        return self._measure(scores, vectors, lambda: scores)

    def laplace(self, epsilon: float, sensitivity: str) -> Result:
        """Both probe and reference are noisy."""
        unit, generator = self.population.vectors.unit, np.random.default_rng(self.seed)
        noisy = self.timed(
            "Laplace noise", len(unit), lambda: rivals.laplace_noise(unit, epsilon, sensitivity, generator)
        )
        centred = (noisy - unit[self.fit].mean(axis=0))[self.test].astype(np.float32)
        scores = cosines(centred, centred)
        return self._measure(scores, noisy, lambda: scores)

    def negative(self) -> Result:
        vectors, generator = self.population.centred, np.random.default_rng(self.seed)
        system = rivals.NegativeRecognition.fit(vectors[self.fit], generator)
        stored = self.timed("Negative templates", len(vectors), lambda: system.negative(vectors, generator))
        scores = rivals.disagreement(system.positive(vectors[self.test]), stored[self.test])
        return self._measure(
            scores,
            stored.astype(np.float32),
            lambda: rivals.disagreement(system.negative(vectors[self.test], generator), stored[self.test]),
        )

    def units(self) -> Result:
        """The attacker first guesses the order of the blocks. Matching needs no key, so it also links."""
        vectors, generator = self.population.centred, np.random.default_rng(self.seed)
        stored = self.timed("Shuffling units", len(vectors), lambda: rivals.shuffle_units(vectors, generator))
        scores = rivals.match_units(stored[self.test])
        return self._measure(scores, unshuffle_units(stored, vectors[self.fit]), lambda: scores)

    def _measure(self, scores: Scores, stored: Rows, linking: Callable[[], Scores]) -> Result:
        return {
            **self.recognition(scores),
            "attributes": attribute_leakage(stored, self.population),
            "inversion": reconstruction(stored[self.fit], stored[self.targets], self.population),
            "linkability": None if self.brief else linkability(linking(), self.identities),
        }
