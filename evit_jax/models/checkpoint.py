"""Reads a workdir's checkpoints: which are whole, whether their bytes have changed, and the model in one."""

import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etils import epath

from evit_base.errors import EvitError
from evit_base.locations import Location, bucket_path, names_in, sha256_of, temporary_copy
from evit_jax.models.encoder import encoder_config
from evit_jax.models.model import CLASS_RANKS, Model, Origin

COMMITTED, CHECKSUMS, VERSION = "commit_success.txt", "checksums.json", 1
UNFINISHED = ".orbax-checkpoint-tmp"
_ITEM, _MANIFEST, _UNMERGED = "default", "manifest.ocdbt", "ocdbt.process_0"


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the whole checkpoints in `folder`, oldest first."""
    steps = sorted(int(name) for name in names_in(folder) if name.isdecimal())
    return [step for step in steps if not bucket_path(folder) or (folder / str(step) / COMMITTED).exists()]


def checkpoint_model(folder: epath.Path, best: Model) -> Model:
    """The model at `WORKDIR/checkpoints/STEP`. `best`, the workdir's own, has what no checkpoint holds."""
    import orbax.checkpoint as ocp

    if folder.name not in map(str, kept := saved_steps(folder.parent)):
        raise EvitError(f"{folder} is not kept: choose a step from {kept}, or raise keep_checkpoints")
    fields = json.loads((folder.parent.parent / "run.json").read_bytes())["config"]
    encoder = {name.removeprefix("model."): fields[name] for name in fields if name.startswith("model.")}
    config = encoder_config(encoder)
    with opened_checkpoint(folder, "choose another step") as item:
        state = ocp.PyTreeCheckpointer().restore(item)
    vote = best.variables.get("classes", {}).get("vote")
    ranks = {name: best.head[name] for name in best.head.keys() & {CLASS_RANKS}}
    model = Model.trained(config, state["params"], state["statistics"] or {}, best.tags, ranks, vote)
    vars(model)["origin"] = Origin(folder, True, "choose another step")
    return model


@contextmanager
def plain_path(folder: Location) -> Iterator[Location]:
    """`folder` by a name that libraries take literally: its own, or else a temporary link's.

    Orbax reads `[` as a pattern. TensorStore reads `\\` as `/`, refuses `.__lock`, and like XLA needs UTF-8.
    """
    if (remote := bucket_path(folder)) or _is_plain(path := os.path.abspath(folder)):
        yield remote or path
        return
    with _plain_scratch() as scratch:
        (link := Path(scratch, "link")).symlink_to(path)
        yield link


def _is_plain(path: str) -> bool:
    return bool(re.fullmatch(r"[\w/.+@-]+", path, re.ASCII)) and ".__lock" not in path


def _plain_scratch() -> tempfile.TemporaryDirectory[str]:
    parent = None if _is_plain(tempfile.gettempdir()) else "/tmp"
    return tempfile.TemporaryDirectory(prefix="evit-", dir=parent, ignore_cleanup_errors=True)


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """Each of Orbax's threads logs the error that it hands on, and each read or write that is still under
    way then reports a closed event loop. Those may come at any time, so a failure leaves them silenced.
    """
    logging.getLogger("absl").addFilter(_is_news)
    report = sys.unraisablehook
    sys.unraisablehook = lambda late: None if str(late.exc_value) == "Event loop is closed" else report(late)
    yield
    sys.unraisablehook = report


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and "orbax" in record.pathname)


def write_checksums(folder: Path) -> None:
    """Records the files of a new checkpoint's state. Orbax checks its own tables, but not the arrays' bytes.

    Beside the state are only Orbax's notes of the commit, which come later and which nothing here reads.
    """
    digests = {path.relative_to(folder).as_posix(): sha256_of(path) for path in _files(folder / _ITEM)}
    (folder / CHECKSUMS).write_text(json.dumps({"version": VERSION, "sha256": digests}, indent=2) + "\n")


@contextmanager
def opened_checkpoint(folder: Location, cure: str) -> Iterator[Path]:
    """Checks `WORKDIR/checkpoints/STEP`, and yields what Orbax restores from.

    A failure in the block counts as damage too, since Orbax raises a bare Exception whatever the reason.
    """
    with temporary_copy(folder) as local:
        # This reads every file, so a fault of a permission or a mount is raised as the system's own.
        found = {path.relative_to(local).as_posix(): sha256_of(path) for path in _files(local)}
        if fault := _fault(local / CHECKSUMS, found):
            raise EvitError(f"the checkpoint {folder} is damaged ({fault}): {cure}")
        with _item(local.absolute()) as item:
            try:
                with without_tracebacks():
                    yield item
            except Exception as error:
                words = first_words(error).replace(str(item), _ITEM)
                raise EvitError(f"the checkpoint {folder} is damaged ({words}): {cure}") from error


def first_words(error: Exception) -> str:
    """An error of Orbax or TensorStore, without the settings and source lines that follow."""
    return str(error).partition("\n")[0].partition(" [")[0][:200]


def _fault(record: Path, found: dict[str, str]) -> str:
    if not record.exists():
        return ""  # Checkpoints of the first release have none.
    try:
        fields = json.loads(record.read_bytes())
        if (version := fields["version"]) <= VERSION:
            wrong = [name for name, digest in fields["sha256"].items() if found.get(name) != digest]
            return f"{wrong[0]} {'has changed' if wrong[0] in found else 'is missing'}" if wrong else ""
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"its {CHECKSUMS} cannot be understood"
    raise EvitError(f"{record} has format {version}: upgrade evit-jax to read it")


@contextmanager
def _item(step: Path) -> Iterator[Path]:
    """The first release gave Orbax any path, and what it then left unfinished is put together here.

    Under a `[`, the one process's arrays were never merged. Under a `\\`, they also went to another folder.
    """
    astray = Path(f"{step}{UNFINISHED}".replace("\\", "/"), _ITEM + UNFINISHED)
    stores = [step / _ITEM, step / _ITEM / _UNMERGED, astray / _UNMERGED]
    store = next((each for each in stores if (each / _MANIFEST).exists()), stores[0])
    if store == stores[0]:
        with plain_path(step) as plain:
            yield Path(plain, _ITEM)
        return
    with _plain_scratch() as scratch:
        for name, path in {path.name: path for path in [*stores[0].iterdir(), *store.iterdir()]}.items():
            Path(scratch, name).symlink_to(path)
        yield Path(scratch)


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        yield from _files(path) if path.is_dir() else [path]
