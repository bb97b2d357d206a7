"""Keeps a command from writing over what it reads."""

from collections.abc import Iterable
from pathlib import Path

from evit_jax.errors import EvitError


def check_output(out: str | Path, inputs: Iterable[str | Path]) -> None:
    """Refuses an output file that is a folder or, under whatever name, one of `inputs`."""
    if Path(out).is_dir():
        raise EvitError(f"{out} is a folder: name a file to write")
    if Path(out).exists() and any(Path(path).exists() and Path(out).samefile(path) for path in inputs):
        raise EvitError(f"{out} is also an input, and would be lost: name another file to write")


def model_files(model: str | Path | None) -> list[Path]:
    """The files of a saved model, or of a workdir's."""
    return [] if model is None else [*Path(model).glob("model.*"), *Path(model).glob("model/model.*")]
