"""Runs every protection and sweep, and gathers the figures."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from evit_jax.shield.labels import identity_groups, read_annotations
from evit_jax.shield.matryoshka import fit_projection, prefixes
from evit_jax.shield.polyprotect import HashSettings
from evit_jax.shield.projection import Projection
from evit_jax.shield.schemes import HASH_DEPTH
from evit_jax.shield.study.encrypted import encrypted_trial
from evit_jax.shield.study.hashed import draw_keys, personal_key_trials, shared_key_trial
from evit_jax.shield.study.leakage import privacy_gain, suppression_rate
from evit_jax.shield.study.population import Population, draw_population
from evit_jax.shield.study.settings import Settings
from evit_jax.shield.study.trials import Result, Rows, Trials
from evit_jax.shield.transforms import DEFAULT_DIM
from evit_jax.shield.vectors import Vectors, load_vectors
from input_pipeline.labels import UNSAID, Meanings

FORMAT_VERSION = 1
RECOMMENDED = "Compressed + CKKS"
WIDEST_SWEPT = 256
WINDOWS = (3, 4, 5, 6, 7)
COEFFICIENT_RANGES = (10, 50, 250)
EPSILONS = (0.1, 1, 10, 100, 1000, 10_000)


def evaluate(
    embeddings: str | Path | Vectors,
    labels: str | Path,
    settings: Settings | None = None,
    meanings: Meanings = UNSAID,
) -> dict[str, Any]:
    """Compares the protections. The result is plain JSON data, which `write_report` shows.

    Everything is fitted, and every attacker trained, on half of the identities. Each figure is of the others.
    """
    settings, vectors = settings or Settings(), load_vectors(embeddings)
    population = draw_population(
        vectors, read_annotations(labels, vectors, settings.identity_column, meanings), settings
    )
    trials = Trials(population, settings.seed)
    dim = min(DEFAULT_DIM, vectors.dim) if settings.dim is None else settings.dim
    projection = trials.timed("Fitting the projection, in all", 1, partial(_fit, population, dim, settings))
    compressed = trials.timed(
        "Compressing", len(population.identities), lambda: projection.apply(population.vectors)
    ).unit
    progress = partial(tqdm, unit="trial", disable=None)
    protections = dict(progress(_protections(trials, compressed, settings), "protections"))
    for result in protections.values():
        for name, found in result.get("attributes", {}).items():
            before = protections["None"]["attributes"][name]["balanced_accuracy"]
            found["privacy_gain"] = privacy_gain(before, found["balanced_accuracy"])
            found["suppression_rate"] = suppression_rate(before, found["balanced_accuracy"])
    sweeps: dict[str, dict[str, list[Result]]] = {}
    points = list(_sweeps(population, compressed, settings)) if settings.sweeps else []
    for parameter, series, value, trial in progress(points, "sweeps"):
        sweeps.setdefault(parameter, {}).setdefault(series, []).append({"value": value, **trial()})
    return {
        "version": FORMAT_VERSION,
        "embeddings": Path(vectors.name).name,
        "dim": vectors.dim,
        "settings": dataclasses.asdict(settings) | {"dim": dim, "attributes": list(population.attributes)},
        "fitting": {
            "rows": population.fitting,
            "identities": len(set(population.identities[population.fit])),
        },
        "tested": {"rows": len(trials.identities), "identities": len(set(trials.identities))},
        "recommended": RECOMMENDED,
        "protections": protections,
        "sweeps": sweeps,
        "milliseconds": trials.times,
    }


def _fit(population: Population, dim: int, settings: Settings) -> Projection:
    groups = identity_groups(population.identities[population.fit])
    return fit_projection(population.vectors, groups, dim, settings.seed)


def _protections(trials: Trials, compressed: Rows, settings: Settings) -> Iterator[tuple[str, Result]]:
    population, overlaps = trials.population, (0, settings.window - 1)
    yield "None", trials.plain(population.vectors.unit)
    yield "Compressed", trials.plain(compressed)
    yield RECOMMENDED, encrypted_trial(trials, compressed, settings.encrypted_queries)
    yield "Laplace noise, sensitivity 2", trials.laplace(settings.epsilon, "paper")
    yield "Laplace noise, L1 sensitivity", trials.laplace(settings.epsilon, "l1")
    yield "Negative recognition", trials.negative()
    yield "Minimum information units", trials.units()
    for overlap in overlaps:
        hashing = settings.hashing(overlap)
        yield f"PolyProtect, overlap {overlap}", shared_key_trial(trials, population.centred, hashing)
    # Without centring, a personal key stamps the shared mean on each template, as a badge of identity.
    yield from _key_protocols(
        "PolyProtect, uncentred, overlap 0", trials, population.vectors.unit, settings.hashing(0)
    )
    for overlap in overlaps:
        name, hashing = f"Compressed + PolyProtect, overlap {overlap}", settings.hashing(overlap)
        yield from _key_protocols(name, trials, compressed, hashing)
        (key,) = draw_keys(hashing, 1, settings.seed)
        for variant in ("exact", "paper") if settings.window < 2**HASH_DEPTH else ():
            result = encrypted_trial(trials, compressed, settings.encrypted_queries, variant, key)
            yield f"{name}, under CKKS ({variant})", result


def _key_protocols(
    name: str, trials: Trials, vectors: Rows, hashing: HashSettings
) -> Iterator[tuple[str, Result]]:
    yield name, shared_key_trial(trials, vectors, hashing)
    for protocol, result in personal_key_trials(trials, vectors, hashing).items():
        yield f"{name}, {protocol}", result


def _sweeps(
    population: Population, compressed: Rows, settings: Settings
) -> Iterator[tuple[str, str, float, Callable[[], Result]]]:
    """The parameter, the series, the parameter's value, and the trial to run."""
    trials, widest = Trials(population, settings.seed, brief=True), min(population.vectors.dim, WIDEST_SWEPT)
    wide = _fit(population, widest, settings).apply(population.vectors).unit
    for dim in prefixes(widest):
        yield "dimension", "Compressed", dim, partial(trials.plain, wide[:, :dim])

    # The three sweeps of PolyProtect cross at the chosen settings.
    run_once = cache(partial(shared_key_trial, trials, compressed))

    def hashed(**changes: int) -> Callable[[], Result]:
        return partial(run_once, dataclasses.replace(settings.hashing(0), **changes))

    for overlap in range(settings.window):
        yield "overlap", "Compressed + PolyProtect", overlap, hashed(overlap=overlap)
    for window in WINDOWS:
        if 2 * settings.coefficient_range >= window:
            yield "m", "overlap 0", window, hashed(window=window)
            yield "m", "overlap m - 1", window, hashed(window=window, overlap=window - 1)
    for limit in COEFFICIENT_RANGES:
        yield "C", "overlap 0", limit, hashed(coefficient_range=limit)
        yield "C", "overlap m - 1", limit, hashed(coefficient_range=limit, overlap=settings.window - 1)
    for epsilon in EPSILONS:
        yield "epsilon", "sensitivity 2", epsilon, partial(trials.laplace, epsilon, "paper")
        yield "epsilon", "L1 sensitivity", epsilon, partial(trials.laplace, epsilon, "l1")
