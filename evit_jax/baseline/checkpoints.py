"""The baseline's `.pth` checkpoints, in and out. Needs the `torch` extra."""

import dataclasses
import io
import logging
import os
import pickle
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from evit_base.atomic import replace_file
from evit_base.guard import check_output, check_replaceable, start_of
from evit_base.locations import is_remote, locate
from evit_jax.baseline.names import POSITION_IDS, State, model_state, state_model
from evit_jax.errors import EvitError, require_extra
from evit_jax.models.model import Model
from evit_jax.models.saved import (
    DESCRIPTION,
    FORMAT,
    WEIGHTS,
    DamagedModelError,
    load_model,
    model_files,
    save_model,
)
from evit_jax.models.vit_recipe import ViTConfig
from input_pipeline.records import Tags

logger = logging.getLogger(__name__)

# Where an export notes what its shapes cannot show. The baseline's loader passes over this entry.
NOTES = "evit_jax"
NOTES_VERSION = 1
_NOTED = ("heads", "huffman_activation", "dropout", "dropout_layout")


def read_checkpoint(path: str | Path, heads: int | None = None) -> Model:
    """The model in a checkpoint of either trainer. Only tensors and plain values are ever unpickled.

    `heads` cannot be read from the shapes: the default is what an export noted, or else 8.
    """
    require_extra("torch", "torch")
    try:
        if "://" in os.fspath(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise EvitError("it is not a file on this machine: give the .pth itself")
        checkpoint = _load(Path(path))
        notes = _notes(checkpoint)
        heads = notes.get("heads", ViTConfig.heads) if heads is None else heads
        model = state_model(_arrays(checkpoint.get("state_dict", checkpoint)), heads)
    except EvitError as error:
        raise EvitError(f"cannot import {path}: {error}") from error
    if isinstance(checkpoint.get("epoch"), int):
        model.head["epoch"] = np.array(checkpoint["epoch"])
    if not notes:
        return model
    noted: dict[str, Any] = {name: notes[name] for name in _NOTED} | {"heads": heads}
    noted["positions"] = notes.get("positions") is not False
    config = ViTConfig(**vars(model.config) | noted)
    return dataclasses.replace(model, config=config, tags=Tags(notes["scheme"], notes["quality"]))


def import_checkpoint(checkpoint: str | Path, folder: str | Path, heads: int | None = None) -> Model:
    """Saves a checkpoint's model in `folder`, with the key encoder, queue or centres that `--init` uses."""
    if (Path(folder) / "model").is_dir():
        raise EvitError(f"{folder} is a workdir, whose own model would hide the import: name a new folder")
    place = locate(folder if is_remote(folder) else os.path.abspath(folder))
    check_replaceable(place / DESCRIPTION, (), FORMAT.encode(), "a model that evit saved")
    described = (place / DESCRIPTION).exists()
    model = read_checkpoint(checkpoint, heads)
    # An import that was killed has left these very weights, and no description.
    check_output(
        place / WEIGHTS, [checkpoint], lambda path: described or _holds(path, model), "is another model's"
    )
    with suppress(DamagedModelError):
        if described and load_model(place).fingerprint != model.fingerprint:
            raise EvitError(f"{folder} holds another model, which would be lost: name a new folder")
    save_model(model, place)
    return model


def export_checkpoint(source: str | Path, checkpoint: str | Path) -> None:
    """Writes a saved model or workdir as the baseline's trainers would, with an optimiser yet to step."""
    require_extra("torch", "torch")
    import torch

    if Path(checkpoint).name in (DESCRIPTION, WEIGHTS):
        raise EvitError(f"{checkpoint} is a saved model's own file: name a .pth file")
    check_output(
        locate(checkpoint), model_files(source), _is_export, "is not a checkpoint that evit exported"
    )
    model = load_model(source)
    state = {name: torch.from_numpy(array) for name, array in model_state(model).items()}
    trained = [v for name, v in state.items() if not name.startswith("queue") and POSITION_IDS not in name]
    content = {
        "epoch": int(model.head.get("epoch", 0)),
        "state_dict": state,
        "optimizer": torch.optim.SGD(trained, lr=1e-3, momentum=0.9, weight_decay=5e-5).state_dict(),
    }
    notes, assumed = _describe(model), _describe(state_model(model_state(model), heads=1))
    if notes != assumed | {"heads": ViTConfig.heads}:
        content[NOTES] = {"version": NOTES_VERSION, **notes}
    if notes["huffman_activation"] != "gelu":
        logger.warning("warning: this model's Huffman token uses ReLU: change the baseline's GELU to match")
    if model.tags.scheme not in ("baseline", None):
        logger.warning(
            "warning: it was trained on evit's features: convert those with evit baseline features"
        )
    # PyTorch would turn a full disk into a RuntimeError about positions in a stream.
    torch.save(content, file := io.BytesIO())
    replace_file(checkpoint, file.getvalue())


def _is_export(path: Path) -> bool:
    """A trainer's own checkpoint may be the only copy. Its optimiser has stepped, and an export's has not."""
    if b"/data.pkl" not in start_of(path):
        return False
    with suppress(EvitError, KeyError, TypeError):
        checkpoint = _load(path)
        state_model(_arrays(checkpoint["state_dict"]), heads=1)
        return checkpoint["optimizer"]["state"] == {}
    return False


def _holds(weights: Path, model: Model) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, folder)
        own = Path(folder, WEIGHTS).read_bytes()
    return locate(weights).stat().length == len(own) and weights.read_bytes() == own


def _describe(model: Model) -> dict[str, Any]:
    unordered = {} if model.config.uses_positions else {"positions": False}
    return {name: getattr(model.config, name) for name in _NOTED} | unordered | vars(model.tags)


def _notes(checkpoint: dict[str, Any]) -> dict[str, Any]:
    notes = checkpoint.get(NOTES, {})
    if isinstance(notes, dict) and isinstance(notes.get("version"), int) and notes["version"] > NOTES_VERSION:
        raise EvitError(f"it has export format {notes['version']}: upgrade evit-jax to open it")
    if not isinstance(notes, dict) or (notes and not {*_NOTED, "scheme", "quality"} <= set(notes)):
        raise EvitError(f"its {NOTES!r} entry is damaged: export it again")
    return notes


def _load(path: Path) -> dict[str, Any]:
    import torch

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            _check_sums(file)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # PyTorch raises a dozen kinds for a damaged file.
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise EvitError(
                    "it holds pickled Python objects, which could run code: save only its state_dict"
                ) from error
            raise EvitError("it is cut short, damaged or not a PyTorch file: copy it again") from error
    if not isinstance(checkpoint, dict):
        raise EvitError("it holds no state_dict, so it is not a checkpoint of the EViT baseline")
    return checkpoint


def _check_sums(file: BinaryIO) -> None:
    """PyTorch writes a CRC for each tensor, unless told not to, and never reads it."""
    if file.read(4) == b"PK\x03\x04":
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and (changed := archive.testzip()):
                raise zipfile.BadZipFile(changed)
    file.seek(0)


def _arrays(state: Any) -> State:
    import torch

    if not isinstance(state, dict) or not all(
        isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
        for value in state.values()
    ):
        raise EvitError("it holds no state_dict of tensors, so it is not a checkpoint of the EViT baseline")
    return {str(name): tensor.detach().float().numpy() for name, tensor in state.items()}
