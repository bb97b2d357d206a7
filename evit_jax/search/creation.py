"""Makes an empty index, and keeps its model in its folder."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from evit_base.atomic import PARTIAL_PREFIX, replace_file
from evit_base.guard import check_writable
from evit_base.locations import locate
from evit_jax.errors import EvitError
from evit_jax.models.model import CURE, DamagedModelError, Model, damaged
from evit_jax.models.saved import DESCRIPTION, load_model, save_model
from evit_jax.search.collection import DATABASE
from evit_jax.search.database import Database

# Besides keeping two makers apart, it marks a folder in which one was killed as safe to finish.
_CREATING = ".evit-creating"
MODEL = "model"
# The next model lies here, under its fingerprint, from before the database names it until `MODEL` is a copy.
NEXT_MODELS = ".evit-next-model"


def check_folder(path: str | Path) -> None:
    """Refuses a place where no index can be written."""
    if re.match(r"(?i)(https?|gs|s3):/", str(path)):
        raise EvitError("an index is a local folder, not an address: name one, or send files with evit push")
    if Path(path).is_file():
        raise EvitError(f"{path} is a file, and an index is a folder: give a new name")
    check_writable(path)


def create_index(path: Path, model: Model, dim: int) -> None:
    """Works in place, because the folder may be a mount point. The database appears last, and whole."""
    check_folder(path)
    names = {child.name for child in path.glob("*") if not child.name.startswith(PARTIAL_PREFIX)}
    if names - {"lost+found", ".DS_Store"} and not names & {_CREATING, DATABASE}:
        raise EvitError(f"{path} is not an index and holds other files: give a new or empty folder")
    path.mkdir(parents=True, exist_ok=True)
    with FileLock(path / _CREATING):
        if not (path / DATABASE).exists():
            try:
                keep_model(model, path / MODEL)
                replace_file(path / DATABASE, Database.serialised({"model": model.fingerprint, "dim": dim}))
            except OSError:
                shutil.rmtree(path / MODEL, ignore_errors=True)
                raise
    (path / _CREATING).unlink(missing_ok=True)


def keep_model(model: Model, folder: Path) -> None:
    """Saves what embedding needs of a model."""
    save_model(Model(model.config, model.variables, model.tags), folder)


def own_model(path: Path, fingerprint: str) -> Model:
    """The model of the index at `path`, whose database names that `fingerprint`."""
    if (staged := path / NEXT_MODELS / fingerprint).is_dir():
        # It goes away only once the other is whole.
        with suppress(EvitError, OSError):
            if (model := load_model(staged)).fingerprint == fingerprint:
                return model
    cure = f"mend the index with evit index {path} {path} --model MODEL, from a sound model"
    if not (path / MODEL / DESCRIPTION).exists():
        raise damaged(locate(path / MODEL), f"its {DESCRIPTION} is missing", cure)
    try:
        model = load_model(path / MODEL)
    except DamagedModelError as error:
        raise DamagedModelError(str(error).removesuffix(CURE) + cure) from error
    vars(model)["origin"] = model.origin and model.origin._replace(cure=cure)
    if model.fingerprint != fingerprint:
        raise EvitError(
            f"{path / MODEL} is not the model that made this index: put that one back, "
            f"or choose another with evit index {path} {path} --model MODEL"
        )
    return model
