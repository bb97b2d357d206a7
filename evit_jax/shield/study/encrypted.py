"""Measures the protections that use CKKS, by running the real commands' functions in a scratch folder."""

import tempfile
from pathlib import Path

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.shield.enrolment import enroll
from evit_jax.shield.keys import OwnerKeys, generate_keys
from evit_jax.shield.matching import match
from evit_jax.shield.packing import tile_query
from evit_jax.shield.polyprotect import PolyProtect
from evit_jax.shield.queries import encrypt_queries
from evit_jax.shield.schemes import load_public
from evit_jax.shield.scores import reveal
from evit_jax.shield.study.leakage import attribute_leakage
from evit_jax.shield.study.population import Population
from evit_jax.shield.study.recognition import linkability
from evit_jax.shield.study.trials import Result, Rows, Trials, cosines
from evit_jax.shield.vectors import as_vectors

CIPHERTEXTS_A_HALF = 600
BYTES_READ = 2048


def encrypted_trial(
    trials: Trials, vectors: Rows, queries: int, variant: str | None = None, key: PolyProtect | None = None
) -> Result:
    """Rank-1 and error rates from the scheme's formula, in the clear, for every probe.

    The tested rows are then really enrolled, and `queries` of them really searched: `largest_error` is how
    far any of those scores lay from the formula's.
    """
    stage = f"CKKS + PolyProtect ({variant}, overlap {key.overlap})" if key else "CKKS"
    with tempfile.TemporaryDirectory() as scratch:
        folder, tested = Path(scratch), vectors[trials.test].astype(float)
        sample = as_vectors(vectors[trials.fit]) if variant == "paper" else None
        trials.timed(f"{stage}: keygen", 1, lambda: generate_keys(folder, variant, key, sample))
        keys = OwnerKeys(folder)
        hashes, result = key(tested) if key else tested, {}
        scores, usable = cosines(hashes, hashes), np.ones(len(tested), bool)
        if root := keys.inverse_root:
            # The commands refuse such rows, so here they match nothing.
            usable = root.covers(hashes)
            pairs, exact = np.outer(usable, usable), scores
            scores = np.where(pairs, root.cosine(hashes, hashes), -2)
            errors = np.abs(scores - exact)[pairs]
            result = {"refused": int((~usable).sum()), "polynomial_error": float(errors.max(initial=0))}
        if not usable.any():
            raise EvitError("no tested hash is in the polynomial's range: give more identities")
        found = _search(trials, stage, folder, tested[usable], queries)
        result["largest_error"] = float(np.abs(found - scores[np.ix_(usable, usable)][: len(found)]).max())
        result |= trials.recognition(scores) | {"encrypted_queries": len(found)}
        if key is None:
            result |= _attack_bytes(trials.population, vectors, keys)
    return result


def _search(trials: Trials, stage: str, folder: Path, rows: Rows, queries: int) -> np.ndarray:
    keys, public = OwnerKeys(folder), load_public(folder / "public")
    gallery, asked, scores = folder / "gallery", folder / "queries", folder / "scores"
    items, probes = as_vectors(rows), as_vectors(rows[:queries])
    count = len(probes.ids)
    trials.timed(f"{stage}: enroll an item", len(rows), lambda: enroll(items, gallery, keys))
    trials.timed(f"{stage}: encrypt a query", count, lambda: encrypt_queries(probes, asked, keys))
    trials.timed(f"{stage}: match a query with all", count, lambda: match(gallery, asked, scores, public))
    answers = trials.timed(f"{stage}: reveal a query", count, lambda: reveal(scores, keys, len(rows)))
    return np.array([[*map(dict(answer.matches).get, items.ids)] for answer in answers])


def _attack_bytes(population: Population, vectors: Rows, keys: OwnerKeys) -> Result:
    """The paper's classifier on ciphertext bytes. It can expose a blunder, and proves nothing else."""
    everyone = np.arange(len(vectors))
    fit, test = (everyone[half][:CIPHERTEXTS_A_HALF] for half in (population.fit, population.test))
    rows, features = np.concatenate([fit, test]), []
    for row in rows:
        data = np.frombuffer(keys.encrypt([tile_query(vectors[row], keys.scheme.ring.slots)]), np.uint8)
        features.append(np.concatenate([data[:BYTES_READ], np.bincount(data, minlength=256), [len(data)]]))
    attributes = {name: values[rows] for name, values in population.attributes.items()}
    sample = population._replace(
        identities=population.identities[rows], attributes=attributes, fitting=len(fit)
    )
    seen = np.array(features, np.float32)
    centred = (seen - seen[sample.fit].mean(axis=0))[sample.test, :BYTES_READ]
    identities = sample.identities[sample.test]
    return {
        "attributes": attribute_leakage(seen, sample),
        "linkability": linkability(cosines(centred, centred), identities) if np.ptp(identities) else None,
    }
