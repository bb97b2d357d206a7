"""Keeps a command from writing over what it reads, or over a file of another kind."""

from collections.abc import Iterable
from pathlib import Path

from evit_jax.errors import EvitError

_START_BYTES = 4096


def check_output(out: str | Path, inputs: Iterable[str | Path]) -> None:
    """Refuses an output file that is a folder or, under whatever name, one of `inputs`."""
    if Path(out).is_dir():
        raise EvitError(f"{out} is a folder: name a file to write")
    if Path(out).exists() and any(Path(path).exists() and Path(out).samefile(path) for path in inputs):
        raise EvitError(f"{out} is also an input, and would be lost: name another file to write")


def check_replaceable(out: str | Path, endings: tuple[str, ...], mark: bytes, kind: str) -> None:
    """Refuses to replace a file that is not `kind`, such as a key whose name was given by mistake.

    A file counts as `kind` if its name has one of `endings`, or if `mark` is near its start.
    """
    path = Path(out)
    if not path.is_file() or path.suffix.lower() in endings:
        return
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if start and mark.lower() not in start.lower():
        raise EvitError(f"{out} exists and is not {kind}: name another file to write")


def model_files(model: str | Path | None) -> list[Path]:
    """The files of a saved model, or of a workdir's."""
    return [] if model is None else [*Path(model).glob("model.*"), *Path(model).glob("model/model.*")]
