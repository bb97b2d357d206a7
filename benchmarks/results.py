"""The results file, which has a line for each run, and the tables and plot that the docs make from it.

python -m benchmarks.results    # fills the manual's tables from docs/results.csv
"""

import csv
import json
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from evit_jax import read_config
from evit_jax.experiments.design import Trial
from evit_jax.experiments.experiment import recorded
from evit_jax.training.config import flat_fields

DOCS = Path(__file__).parents[1] / "docs"
PAGES = DOCS / "reproducing.md", DOCS / "results.md"
CURVE = "Training photos"
Line = dict[str, str]
# A page marks each table with its experiment and the start of its title.
_TABLE = re.compile(r"(<!-- results: (\S+) ?(.*?) -->\n)(?:\|.*\n)*")


def lines_of(experiment: str, trials: Iterable[Trial], workdir: Path) -> Iterator[Line]:
    """The runs that have ended. `config` with `set` and `seed` repeats one, after the run it `follows`."""
    for trial in trials:
        if not (trial.run and isinstance(scores := recorded(trial.run, workdir), dict)):
            continue
        name = trial.stage.config_for(trial.dataset)
        fields, shipped = flat_fields(trial.config), flat_fields(read_config(name))
        if fields["model.kind"] != shipped["model.kind"]:
            # Another kind of model starts from its own defaults.
            shipped = {field: value for field, value in shipped.items() if not field.startswith("model.")}
        changed = {field: value for field, value in fields.items() if value != shipped.get(field)}
        varied = [
            f"{field.partition('.')[2]} {value}" for field, value in trial.settings.items() if "." in field
        ]
        yield {
            "experiment": experiment,
            "table": trial.stage.table,
            "row": ", ".join(varied) or trial.stage.name.removesuffix(f" on {trial.dataset}"),
            "split": trial.dataset,
            "seed": str(changed.pop("seed", 0)),
            "lenient": f"{scores['map_at_100_hits']:.5f}",
            "strict": f"{scores['map_at_100']:.5f}",
            "published": str(trial.stage.published_for(trial.dataset, trial.point) or ""),
            "cpu_seconds": f"{scores['cpu_seconds']:.0f}",
            "config": name,
            "set": " ".join(
                f"{field}={json.dumps(value, separators=',:')}" for field, value in changed.items()
            ),
            "follows": trial.stage.earlier,
        }


def write_lines(path: Path, lines: Sequence[Line]) -> None:
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, lines[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(lines)


def read_lines(path: Path = DOCS / "results.csv") -> list[Line]:
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def _cell(seeds: Sequence[Line]) -> str:
    """The lenient mean, its standard deviation, the strict mean, and the published score."""
    if not seeds:
        return ""
    lenient, strict = ([float(line[score]) for line in seeds] for score in ("lenient", "strict"))
    spread = f" ± {statistics.stdev(lenient):.3f}" if lenient[1:] else ""
    published = f" ({float(seeds[0]['published']):.3f})" if seeds[0]["published"] else ""
    return f"{statistics.fmean(lenient):.3f}{spread} / {statistics.fmean(strict):.3f}{published}"


def table(lines: Sequence[Line]) -> str:
    splits = sorted({line["split"] for line in lines})
    rows = [
        ["", *(f"Split {split}" for split in splits), "Seeds", "CPU minutes"],
        ["---"] * (len(splits) + 3),
    ]
    for name in dict.fromkeys(line["row"] for line in lines):
        own = [line for line in lines if line["row"] == name]
        cells = [_cell([line for line in own if line["split"] == split]) for split in splits]
        minutes = round(sum(int(line["cpu_seconds"]) for line in own) / 60) or "< 1"
        rows.append([name, *cells, str(len({line["seed"] for line in own})), str(minutes)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def filled(page: str, lines: Sequence[Line]) -> str:
    """The page with each marked table made anew. A table with no runs is left empty."""

    def made(mark: re.Match[str]) -> str:
        own = [line for line in lines if line["experiment"] == mark[2] and line["table"].startswith(mark[3])]
        return mark[1] + (table(own) if own else "")

    return _TABLE.sub(made, page)


def plot_curve(lines: Sequence[Line], path: Path) -> None:
    """The student's score against the number of photos that it trained on."""
    from matplotlib.figure import Figure

    if not (own := [line for line in lines if line["table"] == CURVE]):
        return
    photos, figure = [int(line["row"]) for line in own], Figure((5.2, 3.1), layout="constrained")
    axes = figure.subplots()
    for score in "lenient", "strict":
        axes.semilogx(photos, [float(line[score]) for line in own], "o-", label=score)
    axes.set_xticks(photos, [f"{count:,}" for count in photos])
    axes.minorticks_off()
    axes.set(xlabel="Training photos", ylabel="mAP@100 on split b")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    lines = read_lines()
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), lines), "utf-8")
    plot_curve(lines, DOCS / "training-photos.png")


if __name__ == "__main__":
    main()
