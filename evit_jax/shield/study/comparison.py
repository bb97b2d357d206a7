"""Applies each protection to a population, runs the sweeps, and reports the figures.

`evaluate` gathers them as plain data. `write_report` makes of that a page, its plots as files, and JSON.
"""

import dataclasses
import io
import json
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from tqdm import tqdm

from evit_base.errors import EvitError, printable
from evit_base.outputs import check_output, check_page, replace_file, start_of
from evit_jax.evaluation.pages import image_uri, write_page
from evit_jax.shield import rivals
from evit_jax.shield.enrolment import enroll
from evit_jax.shield.keys import HashSettings, OwnerKeys, PolyProtect, generate_keys
from evit_jax.shield.matching import HASH_DEPTH, load_public, match
from evit_jax.shield.queries import encrypt_queries
from evit_jax.shield.scores import reveal
from evit_jax.shield.study.measures import (
    Population,
    Scores,
    Settings,
    attribute_leakage,
    draw_population,
    error_rates,
    invert_hash,
    linkability,
    privacy_gain,
    rank_1,
    reconstruction,
    suppression_rate,
    target_rows,
    unshuffle_units,
)
from evit_jax.shield.transforms import (
    DEFAULT_DIM,
    fit_projection,
    identity_groups,
    prefixes,
    read_annotations,
)
from evit_jax.shield.vectors import Projection, Vectors, as_vectors, load_vectors, normalise, tile_query
from input_pipeline.labels import UNSAID, Meanings

Rows = Float[np.ndarray, "n dim"]
Result = dict[str, Any]
_T = TypeVar("_T")

CIPHERTEXTS_A_HALF = 600
BYTES_READ = 2048

FORMAT_VERSION = 1
RECOMMENDED = "Compressed + CKKS"
WIDEST_SWEPT = 256
WINDOWS = (3, 4, 5, 6, 7)
COEFFICIENT_RANGES = (10, 50, 250)
EPSILONS = (0.1, 1, 10, 100, 1000, 10_000)

_RESULTS_START = re.compile(rb'\{\s*"version": \d+,\s*"embeddings": ".*",\s*"dim": \d+,\s*"settings"')
_PAGE = """
{% macro show(table) %}
<h2>{{ table.title }}</h2>
<table>
<tr>{% for cell in table.head %}
<th{% if not loop.first %} class="number"{% endif %}>{{ cell }}</th>
{% endfor %}</tr>
{% for row in table.rows %}
<tr>{% for cell in row %}<td{% if not loop.first %} class="number"{% endif %}>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
<p class="note">{{ table.note }}</p>
{% endmacro %}
<p>Every figure is of {{ tested.rows }} rows of {{ tested.identities }} identities. The projection and the
attackers were fitted on {{ fitting.rows }} rows of {{ fitting.identities }} others. Compression is from
{{ dim }} to {{ settings.dim }} dimensions, PolyProtect has m = {{ settings.window }} and
C = {{ settings.coefficient_range }}, and Laplace noise has epsilon = {{ settings.epsilon }}.
The recommended protection is {{ recommended }}.</p>
{{ show(main) }}
<h2>False matches and false non-matches</h2>
<img src="{{ images['fmr-fnmr'] }}" width="520"
     alt="False non-match rate against false match rate, for each protection">
{% for table in leakage %}{{ show(table) }}{% else %}
<h2>Leakage</h2>
<p>The labels have no attribute column, so no leakage was measured.</p>
{% endfor %}
{% if sweeps %}
<h2>Sweeps</h2>
<p class="note">Leakage is balanced accuracy. PolyProtect is on compressed embeddings, with a shared key.</p>
<div class="panels">
{% for parameter in sweeps %}
<img src="{{ images['sweep-' + parameter] }}" alt="Rank-1, inversion and leakage against {{ parameter }}">
{% endfor %}
</div>
{% endif %}
{% for table in rest %}{{ show(table) }}{% endfor %}
"""

_LINES = ("-", "--", ":")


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


def cosines(probes: Rows, references: Rows) -> Scores:
    return normalise(probes) @ normalise(references).T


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


class Table(NamedTuple):
    title: str
    note: str
    head: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        lines = [self.head, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
        return "\n".join([self.title, *map("  ".join, aligned)])


def check_report(folder: str | Path, images: Iterable[str] = ("fmr-fnmr",)) -> None:
    """Refuses a folder in which a report would replace anything but an earlier one."""
    results, otherwise = Path(folder, "results.json"), "is not part of a report of evit shield evaluate"
    check_output(results, (), lambda path: bool(_RESULTS_START.match(start_of(path))), otherwise)
    check_page(Path(folder, "report.html"))

    def is_our_plot(path: Path) -> bool:
        return results.exists() and b"Matplotlib" in start_of(path)

    for name in images:
        check_output(Path(folder, f"{name}.png"), (), is_our_plot, otherwise)


def write_report(results: dict[str, Any], folder: str | Path) -> Path:
    """Writes `report.html`, `results.json` and a PNG file of each plot, and returns the page's path."""
    folder, images = Path(folder), {}
    figures = {"fmr-fnmr": error_curves(results["protections"])}
    figures |= {f"sweep-{name}": sweep_plot(name, series) for name, series in results["sweeps"].items()}
    check_report(folder, figures)
    files = {"results.json": json.dumps(results, indent=1).encode()}
    for name, figure in figures.items():
        figure.savefig(png := io.BytesIO(), format="png", dpi=144)
        files[f"{name}.png"], images[name] = png.getvalue(), image_uri(png.getvalue())
    for name, data in files.items():
        replace_file(folder / name, data)
    write_page(
        folder / "report.html",
        f"Protections for {results['embeddings']}",
        _PAGE,
        main=main_table(results),
        leakage=leakage_tables(results),
        rest=[encryption_table(results), time_table(results)],
        images=images,
        **results,
    )
    return folder / "report.html"


def summary(results: dict[str, Any]) -> str:
    """The tables of recognition and leakage, as text."""
    shown = [main_table(results), *leakage_tables(results)]
    return "\n\n".join(table._replace(title=printable(table.title)).text() for table in shown)


def main_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            *_cells(found, ".1%", "rank_1", "rank_1_worst_key", "eer"),
            *_cells(found, ".2f", "linkability"),
            *_cells(found.get("inversion", {}), ".2f", "cosine"),
            *_cells(found.get("inversion", {}), ".0%", "identified"),
        ]
        for name, found in results["protections"].items()
    ]
    note = (
        "Rank-1 is leave-one-out identification, and EER the rate at which false matches and false "
        "non-matches are equal. PolyProtect has one key for all unless the row says otherwise. Rank-1, "
        "leakage and inversion are then means over m keys; EER and the rows under CKKS are for the first. "
        "Hashing a query with the true identity's key presumes the answer. Linkability (D_sys) is 0 when "
        "templates under different keys cannot be linked, and 1 when they always can. Inversion is with "
        "the PolyProtect key known: the cosine of the recovered and the true centred embedding, and how "
        "often the recovered one finds its identity."
    )
    head = ["Protection", "Rank-1", "Worst key", "EER", "Linkability", "Inverted cosine", "Identified"]
    return Table("Recognition, linkability and inversion", note, head, rows)


def leakage_tables(results: dict[str, Any]) -> list[Table]:
    tables = []
    for attribute, baseline in results["protections"]["None"]["attributes"].items():
        rows = [
            [
                name,
                *_cells(leak, ".1%", "balanced_accuracy"),
                *_cells(leak, ".3f", "auc"),
                *_cells(leak, ".1%", "accuracy", "majority_rate"),
                *_cells(leak, ".3f", "privacy_gain", "suppression_rate"),
            ]
            for name, found in results["protections"].items()
            if (leak := found.get("attributes", {}).get(attribute))
        ]
        note = (
            f"Guessing gives a balanced accuracy of {baseline['chance']:.1%} and an AUC of 0.5. Privacy "
            "Gain and Suppression Rate are of balanced accuracy. The CKKS row is the paper's classifier on "
            "the bytes of a sample of ciphertexts: a check for blunders, and no evidence of security."
        )
        head = ["Protection", "Balanced", "AUC", "Accuracy", "Majority", "Privacy Gain", "Suppression Rate"]
        tables.append(Table(f"Leakage of {attribute}", note, head, rows))
    return tables


def encryption_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            str(found["encrypted_queries"]),
            *_cells(found, ".1e", "largest_error", "polynomial_error"),
            *_cells(found, "d", "refused"),
        ]
        for name, found in results["protections"].items()
        if "largest_error" in found
    ]
    note = (
        "Above, accuracy under CKKS is from each scheme's formula, computed in the clear. The tested rows "
        "were also really enrolled and searched. CKKS error is the largest gap between a revealed score "
        "and the formula's, and polynomial error that between the paper's formula and the cosine. A "
        "refused row lies outside the polynomial's range, and counts as a miss."
    )
    head = ["Protection", "Queries run", "CKKS error", "Polynomial error", "Refused rows"]
    return Table("Encrypted runs", note, head, rows)


def time_table(results: dict[str, Any]) -> Table:
    rows = [
        [stage, f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"] for stage, ms in results["milliseconds"].items()
    ]
    note = "From this one run. Times are for one embedding, of a batch, unless the row says otherwise."
    return Table("Time of each stage", note, ["Stage", "Milliseconds"], rows)


def _cells(values: dict[str, Any], style: str, *names: str) -> list[str]:
    return ["-" if values.get(name) is None else format(values[name], style) for name in names]


def error_curves(protections: dict[str, dict]) -> Figure:
    """False non-match rate against false match rate."""
    figure = Figure(figsize=(5, 7.5), layout="constrained")
    axes = figure.add_subplot()
    for number, (name, found) in enumerate(protections.items()):
        points = [point for point in zip(found["fmr"], found["fnmr"], strict=True) if point[0] > 0]
        x, y = [fmr for fmr, _ in points], [fnmr for _, fnmr in points]
        axes.plot(x, y, _LINES[number // 10], color=f"C{number}", label=name)
    axes.set(xscale="log", xlabel="False match rate", ylabel="False non-match rate", ylim=(-0.02, 1.02))
    axes.set_xlim(right=1)
    axes.grid(color="#e6e9ef")
    figure.legend(loc="outside lower center", frameon=False, fontsize=8)
    return figure


def sweep_plot(parameter: str, series: dict[str, list[dict[str, Any]]]) -> Figure:
    """A colour for each measure, and a kind of line for each series."""
    figure = Figure(figsize=(5, 4.2), layout="constrained")
    axes = figure.add_subplot()
    for (name, points), line in zip(series.items(), _LINES, strict=False):
        values = [point["value"] for point in points]
        measures = {
            "Rank-1": [point["rank_1"] for point in points],
            "Inverted cosine": [point["inversion"]["cosine"] for point in points],
        }
        for attribute in points[0]["attributes"]:
            accuracies = [point["attributes"][attribute]["balanced_accuracy"] for point in points]
            measures[f"Leakage of {attribute[:20]}"] = accuracies
        for number, (measure, heights) in enumerate(measures.items()):
            label = f"{measure}, {name}" if len(series) > 1 else measure
            axes.plot(values, heights, line, marker="o", ms=4, color=f"C{number}", label=label)
    if parameter in ("dimension", "C", "epsilon"):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.set(xlabel=parameter, ylim=(-0.05, 1.05))
    axes.grid(color="#e6e9ef")
    for text in figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=7.5).get_texts():
        # Matplotlib would read a column's name with dollar signs as a formula.
        text.set_parse_math(False)
    return figure
