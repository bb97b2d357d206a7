"""The folder of a sealed index, for whoever is about to write there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from evit_base.guard import check_writable
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LOST_AND_FOUND
from evit_jax.search.parts import is_sealed_index


def index_folder(index: str | Path) -> Path:
    """Raises unless `index` can be written, and is a sealed index or holds nothing."""
    if "://" in str(index):
        raise EvitError(f"{index} is no folder: make the index here, and send it with evit push --index")
    if (index := Path(index)).is_file():
        raise EvitError(f"{index} is a file, and an index is a folder: give a new name")
    others = {path.name for path in index.glob("*") if not path.name.startswith(".")} - {LOST_AND_FOUND}
    if others and not is_sealed_index(index):
        raise EvitError(f"{index} is not a sealed index and holds other files: give a new or empty folder")
    check_writable(index)
    return index


@contextmanager
def locked(index: Path) -> Iterator[None]:
    """Makes the folder, and keeps other writers out of it."""
    index.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(index / ".evit-updating", timeout=0):
            yield
    except Timeout:
        raise EvitError(f"another evit index is updating {index}: wait for it to end") from None
