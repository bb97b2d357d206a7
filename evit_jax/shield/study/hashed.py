"""Measures PolyProtect in the clear, under each way of handing out its keys."""

import dataclasses
import random
from typing import Any

import numpy as np

from evit_jax.shield.polyprotect import HashSettings, PolyProtect
from evit_jax.shield.study.inversion import invert_hash, reconstruction
from evit_jax.shield.study.leakage import attribute_leakage
from evit_jax.shield.study.recognition import Scores, linkability, rank_1
from evit_jax.shield.study.trials import Result, Rows, Trials, cosines


def draw_keys(settings: HashSettings, count: int, seed: int) -> list[PolyProtect]:
    """Random keys whose linear term takes each place in turn.

    That term outweighs the others, so its place decides which coordinates survive, and one key would mislead.
    """
    source = random.Random(seed)
    keys = [settings.draw(source) for _ in range(count)]
    first = keys[0].exponents.index(1)
    turns = (first + number - key.exponents.index(1) for number, key in enumerate(keys))
    return [
        dataclasses.replace(key, exponents=tuple(np.roll(key.exponents, turn).tolist()))
        for key, turn in zip(keys, turns, strict=True)
    ]


def shared_key_trial(trials: Trials, vectors: Rows, settings: HashSettings) -> Result:
    """One key for all. Rank-1, leakage and inversion are means over m keys; error rates are of the first."""
    keys, known = draw_keys(settings, settings.window, trials.seed), vectors[trials.fit]
    stage = f"PolyProtect, {vectors.shape[1]} dimensions, overlap {settings.overlap}"
    first = trials.timed(stage, len(vectors), lambda: keys[0](vectors))[trials.test]
    found: list[Result] = [
        {
            "rank_1": rank_1(cosines(stored[trials.test], stored[trials.test]), trials.identities),
            "attributes": attribute_leakage(stored, trials.population),
            "inversion": reconstruction(
                known, invert_hash(key, stored[trials.targets], known), trials.population
            ),
        }
        for key, stored in ((key, key(vectors)) for key in keys)
    ]
    result = _mean(found) | {"rank_1_worst_key": min(one["rank_1"] for one in found)}
    if trials.brief:
        return result
    linked = linkability(_across_keys(vectors[trials.test], settings, trials.seed), trials.identities)
    return trials.recognition(cosines(first, first)) | result | {"linkability": linked}


def personal_key_trials(trials: Trials, vectors: Rows, settings: HashSettings) -> dict[str, Result]:
    """A key for each identity, by whose key hashes the query."""
    tested = vectors[trials.test]
    members = [trials.identities == identity for identity in np.unique(trials.identities)]
    users = list(zip(draw_keys(settings, len(members), trials.seed), members, strict=True))
    # An identity's rows lie together, in order, so joining the users' parts gives the rows' own order.
    stored = np.concatenate([key(tested[rows]) for key, rows in users])
    each = np.concatenate([cosines(key(tested), stored[rows]) for key, rows in users], axis=1)
    return {
        "each enrolled user's key": trials.recognition(each),
        "the true identity's key": trials.recognition(cosines(stored, stored)),
    }


def _across_keys(tested: Rows, settings: HashSettings, seed: int) -> Scores:
    """Every template has a key of its own. The attacker tries each place and sign of the linear terms."""
    source = random.Random(seed)
    hashes = np.concatenate([settings.draw(source)(row[None]) for row in tested])
    best, length = np.zeros((len(tested),) * 2, np.float32), hashes.shape[1]
    for shift in range(min((settings.window - 1) // (settings.window - settings.overlap) + 1, length)):
        scores = np.abs(cosines(hashes[:, shift:], hashes[:, : length - shift]))
        np.maximum(best, np.maximum(scores, scores.T), out=best)
    return best


def _mean(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {name: _mean([value[name] for value in values]) for name in values[0]}
    return values[0] if len(set(values)) == 1 else float(np.mean(values))
