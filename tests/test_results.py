"""The manual's tables of scores, and the results file that they are made from."""

import pytest

from benchmarks import results
from evit_jax import read_config
from evit_jax.experiments.design import Dataset, expand, read_experiment
from evit_jax.training.config import flat_fields
from input_pipeline.records import Tags

LINES = results.read_lines()


def test_the_page_shows_every_run_of_the_results_file():
    page = "".join(path.read_text("utf-8") for path in results.PAGES)
    assert results.filled(page, LINES) == page, "run make docs"
    for line in (line for line in LINES if line["table"] != results.CURVE):
        assert results.filled(page, [each for each in LINES if each is not line]) != page, line


@pytest.mark.parametrize("name", sorted({line["experiment"] for line in LINES}))
def test_a_shipped_experiment_still_asks_for_the_runs_that_were_scored(name):
    trials = expand(read_experiment(name), {split: Dataset(split, split, Tags()) for split in "ab"})
    asked = [(trial.dataset, flat_fields(trial.config)) for trial in trials]
    for line in (line for line in LINES if line["experiment"] == name):
        config = read_config(line["config"], [*line["set"].split(), f"seed={line['seed']}"])
        assert (line["split"], flat_fields(config)) in asked, line


def test_a_row_has_the_mean_and_deviation_of_its_seeds():
    run = {"row": "moco", "split": "b", "strict": "0.1", "published": "0.25", "cpu_seconds": "90"}
    seeds = [run | {"seed": "0", "lenient": "0.4"}, run | {"seed": "1", "lenient": "0.6"}]
    assert results.table(seeds).splitlines()[-1] == "| moco | 0.500 ± 0.141 / 0.100 (0.250) | 2 | 3 |"
