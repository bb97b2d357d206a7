"""The baseline's `.pth` checkpoints, in and out. Needs the `torch` extra."""

import dataclasses
import io
import logging
import os
import pickle
import re
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from evit_base.errors import EvitError, require_extra
from evit_base.locations import is_remote, locate
from evit_base.outputs import check_output, check_replaceable, replace_file, start_of
from evit_jax.models.encoder import Variables
from evit_jax.models.model import CLASS_RANKS, Model
from evit_jax.models.saved import (
    DESCRIPTION,
    FORMAT,
    WEIGHTS,
    DamagedModelError,
    load_model,
    model_files,
    save_model,
)
from evit_jax.models.vit import TOKENS
from evit_jax.models.vit_recipe import ViTConfig
from input_pipeline.records import HUFFMAN, LENGTHS, Tags

logger = logging.getLogger(__name__)

# Where an export notes what its shapes cannot show. The baseline's loader passes over this entry.
NOTES = "evit_jax"
NOTES_VERSION = 1
_NOTED = ("heads", "huffman_activation", "dropout", "dropout_layout")


State = dict[str, np.ndarray]
QUERY, KEY, SUPERVISED = "encoder_q.net.", "encoder_k.net.", "net."
POSITION_IDS = "position_encoding.position_ids"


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
    if "centres" in model.head and (notes.get("numbered") or not _never_stepped(checkpoint)):
        model.head[CLASS_RANKS] = np.arange(len(model.head["centres"]))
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
    check_replaceable(place / DESCRIPTION, FORMAT.encode(), "a model that evit saved")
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
    if "classes" in model.variables:
        logger.warning("warning: the baseline will embed with the ViT alone, without class probabilities")
    if model.tags.scheme not in ("baseline", None):
        logger.warning(
            "warning: it was trained on evit's features: convert those with evit baseline features"
        )
    # PyTorch would turn a full disk into a RuntimeError about positions in a stream.
    torch.save(content, file := io.BytesIO())
    replace_file(checkpoint, file.getvalue())


def _is_export(path: Path) -> bool:
    """A trainer's own checkpoint may be the only copy, so an export must not replace it."""
    if b"/data.pkl" not in start_of(path):
        return False
    with suppress(EvitError, KeyError, TypeError):
        checkpoint = _load(path)
        state_model(_arrays(checkpoint["state_dict"]), heads=1)
        return _never_stepped(checkpoint)
    return False


def _never_stepped(checkpoint: dict[str, Any]) -> bool:
    """True of our exports, and of no checkpoint that the baseline's trainers wrote."""
    return isinstance(optimiser := checkpoint.get("optimizer"), dict) and optimiser.get("state") == {}


def _holds(weights: Path, model: Model) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, folder)
        own = Path(folder, WEIGHTS).read_bytes()
    return locate(weights).stat().length == len(own) and weights.read_bytes() == own


def _describe(model: Model) -> dict[str, Any]:
    unordered = {} if model.config.uses_positions else {"positions": False}
    numbered = {"numbered": True} if CLASS_RANKS in model.head else {}
    return {name: getattr(model.config, name) for name in _NOTED} | unordered | numbered | vars(model.tags)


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


# Between our parameters and the baseline's state dicts, as NumPy arrays.


def _weights(config: ViTConfig) -> list[tuple[str, str, tuple[int, ...]]]:
    """Each array's name in the baseline, its name here, and its shape in the baseline."""
    width, hidden = config.width, config.huffman_width

    def dense(theirs: str, ours: str, outputs: int, inputs: int) -> list:
        kernel = (f"{theirs}.weight", f"{ours}/kernel", (outputs, inputs))
        return [kernel, (f"{theirs}.bias", f"{ours}/bias", (outputs,))]

    def norm(theirs: str, ours: str, size: int) -> list:
        return [(f"{theirs}.weight", f"{ours}/scale", (size,)), (f"{theirs}.bias", f"{ours}/bias", (size,))]

    weights = [
        *dense("linear_encoding", "blocks", width, LENGTHS),
        *dense("huffman_code.0", "huffman_token/hidden", hidden, HUFFMAN),
        *norm("huffman_code.1", "huffman_token/norm", hidden),
        *dense("huffman_code.3", "huffman_token/output", width, hidden),
        ("position_encoding.pe.weight", "positions", (TOKENS, width)),
    ]
    for index in range(config.depth):
        attention, mlp = (f"transformer.net.{2 * index + branch}.fn" for branch in (0, 1))
        weights += [
            *norm(f"{attention}.norm", f"layer_{index}/attention_norm", width),
            (f"{attention}.fn.qkv.weight", f"layer_{index}/qkv/kernel", (3 * width, width)),
            *dense(f"{attention}.fn.proj", f"layer_{index}/projection", width, width),
            *norm(f"{mlp}.norm", f"layer_{index}/mlp_norm", width),
            *dense(f"{mlp}.fn.layer1", f"layer_{index}/hidden", config.mlp, width),
            *dense(f"{mlp}.fn.layer2", f"layer_{index}/output", width, config.mlp),
        ]
    return weights + norm("pre_head_ln", "norm", width)


def _turn(name: str, array: np.ndarray) -> np.ndarray:
    """A dense layer's matrix is [inputs, outputs] in Flax and [outputs, inputs] in PyTorch."""
    return np.array(array.T if name.endswith("kernel") else array, np.float32, order="C")


def encoder_state(config: ViTConfig, params: Variables) -> State:
    """One encoder's parameters under the baseline's names."""
    flat = flatten_dict(params, sep="/")
    return {theirs: _turn(ours, np.asarray(flat[ours])) for theirs, ours, _ in _weights(config)}


def model_state(model: Model) -> State:
    """The state dict of the baseline's MoCo model if `model` has a queue, else of its supervised one."""
    config, head = model.config, model.head
    if not isinstance(config, ViTConfig) or not config.huffman_token or config.pixels:
        raise EvitError(
            "the baseline has only the ViT with a Huffman token: give a model from a vit-*, paper-* or "
            "baseline-* config, or an imported one"
        )

    def encoder(prefix: str, params: Variables, unused: str) -> State:
        extras = {
            "cls_token": np.array(head.get(unused, np.zeros((1, 1, config.width), np.float32))),
            POSITION_IDS: np.arange(TOKENS)[None],
        }
        return {prefix + name: array for name, array in (extras | encoder_state(config, params)).items()}

    if "queue" not in head:
        centres = {"margin.weight": model.centres_by_number} if "centres" in head else {}
        return encoder(SUPERVISED, model.variables["params"], "cls_token") | centres
    return {
        "queue": np.array(head["queue"].T, order="C"),
        "queue_ptr": np.array(head["pointer"], np.int64).reshape(1),
        **encoder(QUERY, model.variables["params"], "cls_token"),
        **encoder(KEY, head["key_encoder"], "key_cls_token"),
    }


def state_model(state: Mapping[str, np.ndarray], heads: int = 8) -> Model:
    """The model in a baseline state dict, with its sizes read from the shapes.

    The baseline's `cls_token` takes no part in its output; it is kept in the head for `model_state`.
    """
    # DataParallel and torch.compile each put a level of their own into the names.
    left = {re.sub(r"(^|(?<=\.))((module|_orig_mod)\.)+", "", name): array for name, array in state.items()}
    prefix = QUERY if any(name.startswith(QUERY) for name in left) else SUPERVISED
    config = _read_sizes(left, prefix, heads)
    head: Variables = {}

    def encoder(prefix: str, unused: str) -> Variables:
        left.pop(prefix + POSITION_IDS, None)
        if prefix + "cls_token" in left:
            head[unused] = _take(left, prefix + "cls_token", (1, 1, config.width))
        flat = {
            ours: _turn(ours, _take(left, prefix + name, shape)) for name, ours, shape in _weights(config)
        }
        return unflatten_dict(flat, sep="/")

    params = encoder(prefix, "cls_token")
    if prefix == QUERY:
        head["key_encoder"] = encoder(KEY, "key_cls_token")
        head["queue"] = _take(left, "queue", (config.width, None)).T
        head["pointer"] = _take(left, "queue_ptr", (1,)).astype(np.int32).reshape(())
    elif "margin.weight" in left:
        head["centres"] = _take(left, "margin.weight", (None, config.width))
    if left:
        raise EvitError(f"it has weights that the baseline's model does not, such as {next(iter(left))!r}")
    return Model(config, {"params": params}, Tags("baseline"), head)


def _read_sizes(state: State, prefix: str, heads: int) -> ViTConfig:
    def rows(name: str) -> int:
        return len(_take(dict(state), prefix + name, (None, None)))

    return ViTConfig(
        width=rows("linear_encoding.weight"),
        huffman_width=rows("huffman_code.0.weight"),
        mlp=rows("transformer.net.1.fn.fn.layer1.weight"),
        depth=sum(name.startswith(prefix) and name.endswith(".fn.norm.weight") for name in state) // 2 or 1,
        heads=heads,
        huffman_activation="gelu",
        dropout_layout="baseline",
    )


def _take(state: State, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """Removes an array from `state`, and checks it. None in `shape` is any size."""
    if name not in state:
        raise EvitError(f"it has no {name!r}, so it is not a checkpoint of the EViT baseline")
    array = state.pop(name)
    if array.ndim != len(shape) or any(
        want not in (None, n) for want, n in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join(str(size or "N") for size in shape)
        raise EvitError(f"its {name!r} has shape {list(array.shape)} where the baseline has [{wanted}]")
    if not np.isfinite(array).all():
        raise EvitError(f"its {name!r} is not finite, so the run diverged: take an earlier checkpoint")
    return array.astype(np.float32)
