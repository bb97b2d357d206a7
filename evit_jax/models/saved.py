"""The saved model: `model.safetensors` for the arrays, and `model.json` for the rest and the checksums."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from evit_base.errors import EvitError
from evit_base.locations import locate
from evit_base.outputs import replace_file
from evit_jax.models.model import DamagedModelError, Model, Origin, damaged
from input_pipeline.records import Tags

FORMAT = "evit-model"
VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
PACKAGED = Path(__file__).parent / "weights"
_ARRIVING, _CHECKSUMS = "arriving", "sha256"

Description = dict[str, Any]


def save_model(model: Model, folder: str | Path | epath.Path, *, half: bool = False) -> None:
    """Writes `model` into `folder`, replacing any model there. `half` stores parameters as float16."""
    from flax.traverse_util import flatten_dict

    model = model.saved
    tree = {**model.variables, "head": model.head}
    arrays = {name: np.array(array, order="C") for name, array in flatten_dict(tree, sep="/").items()}
    if half:
        arrays |= {name: a.astype(np.float16) for name, a in arrays.items() if name.startswith("params/")}
    _write_files(locate(folder), model.description, safetensors.numpy.save(arrays))


def load_model(source: str | Path | epath.Path | None = None) -> Model:
    """Opens a saved model, a workdir's best model, or the one at `WORKDIR/checkpoints/STEP`.

    None and `default` name the default model, and `histogram` the training-free descriptor.
    A model whose files have changed raises `DamagedModelError`.
    """
    name = "default" if source is None else str(source)
    folder = locate(PACKAGED / name if name in ("default", "histogram") else name)
    if folder.parent.name == "checkpoints" and (folder.parent.parent / "run.json").exists():
        from evit_jax.models.checkpoint import checkpoint_model

        return checkpoint_model(folder, load_model(folder.parent.parent))
    if (folder / "model" / "model.json").exists():
        folder /= "model"
    if not (folder / "model.json").exists():
        raise _no_model(name)
    description, weights, origin = read_files(folder)
    model = _decode(folder, description, weights)
    vars(model)["origin"] = origin
    return model


def _no_model(name: str) -> EvitError:
    from evit_jax.models.pretrained import is_pretrained

    if is_pretrained(name):
        return EvitError(
            f"{name} is a pretrained model, which reads plain photos and not cipher files: give a workdir or "
            "a saved model here, or use it with evit index CIPHER INDEX --key KEY or evit embed PHOTOS OUT"
        )
    return EvitError(f"{name} holds no model: give a trained workdir, a saved model, default or histogram")


def model_files(model: str | Path | None) -> list[Path]:
    """The files of a saved model, or of a workdir's."""
    return [] if model is None else [*Path(model).glob("model.*"), *Path(model).glob("model/model.*")]


def _decode(folder: epath.Path, description: Description, weights: bytes) -> Model:
    """Refuses arrays that do not suit the description: the only check on a model without checksums."""
    from flax.traverse_util import flatten_dict, unflatten_dict

    from evit_jax.models.encoder import encoder_config, variable_shapes

    try:
        config, tags = encoder_config(description["encoder"]), Tags(**description["tags"])
        shapes = flatten_dict(variable_shapes(config), sep="/")
    except EvitError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / DESCRIPTION, error) from error
    try:
        stored = safetensors.numpy.load(weights)
        arrays = {name: a.astype(np.float32) if a.dtype == np.float16 else a for name, a in stored.items()}
        variables = unflatten_dict(arrays, sep="/")
    except (ValueError, LookupError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise damaged(folder / WEIGHTS, error if weights else "it is missing or empty") from error
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise damaged(folder / WEIGHTS, f"{name} holds numbers that are not finite")
    for name, wanted in shapes.items():
        if name not in arrays or arrays[name].shape != wanted.shape:
            raise damaged(folder, f"{WEIGHTS} and {DESCRIPTION} disagree about {name}")
    head = variables.pop("head", {})
    return Model(config, variables, tags, head)


def _checksummed(description: Description, weights: bytes) -> Description:
    """`description`, with a checksum of its own and one of `weights`."""
    return description | {_CHECKSUMS: {DESCRIPTION: _own_checksum(description), WEIGHTS: _sha256(weights)}}


def _write_files(folder: epath.Path, description: Description, weights: bytes) -> None:
    """Replaces any model in `folder`. A kill at any moment leaves either that one or this one whole."""
    description, former = _checksummed({"format": FORMAT, "version": VERSION, **description}, weights), None
    with suppress(EvitError, FileNotFoundError):
        former = _settled(folder, _parse(folder, (folder / DESCRIPTION).read_bytes()))
    if former:
        # Two files cannot be replaced at once, so for a moment the description suits either weights.
        _write_description(folder, former | {_ARRIVING: description})
    replace_file(folder / WEIGHTS, weights)
    _write_description(folder, description)


def read_files(folder: epath.Path) -> tuple[Description, bytes, Origin]:
    """The description and the weights, checked against their checksums. If they had none, they get them."""
    text = (folder / DESCRIPTION).read_bytes()
    while True:
        try:
            description, weights = _checked(folder, _parse(folder, text))
            vouched = _CHECKSUMS in description
            return (
                description if vouched else _checksummed(description, weights),
                weights,
                Origin(folder, vouched),
            )
        except DamagedModelError:
            # A run that is training may have replaced the model between the two readings.
            if text == (text := (folder / DESCRIPTION).read_bytes()):
                raise


def _parse(folder: epath.Path, text: bytes) -> Description:
    try:
        description = json.loads(text)
        if description.get("format") != FORMAT:
            raise EvitError(f"{folder} holds another project's model: give one that evit saved")
        if description["version"] > VERSION:
            raise EvitError(
                f"{folder} has model format {description['version']}: upgrade evit-jax to open it"
            )
    except EvitError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(folder / DESCRIPTION, "it is not a model's description") from error
    return description


def _settled(folder: epath.Path, description: Description) -> Description:
    """Of the two descriptions that a killed writer leaves, the one that the weights belong to."""
    if isinstance(arriving := description.pop(_ARRIVING, None), dict):
        with suppress(DamagedModelError):
            return _checked(folder, arriving)[0]
    return description


def _checked(folder: epath.Path, description: Description) -> tuple[Description, bytes]:
    description = _settled(folder, description)
    try:
        weights = (folder / WEIGHTS).read_bytes()
    except FileNotFoundError:
        weights = b""
    if _CHECKSUMS in description:
        recorded = description[_CHECKSUMS]
        if not isinstance(recorded, dict) or recorded.get(DESCRIPTION) != _own_checksum(description):
            raise damaged(folder / DESCRIPTION, "a setting has changed since it was saved")
        if recorded.get(WEIGHTS) != _sha256(weights):
            cause = f"its checksum is not the one in {DESCRIPTION}" if weights else "it is missing or empty"
            raise damaged(folder / WEIGHTS, cause)
    return description, weights


def _write_description(folder: epath.Path, description: Description) -> None:
    replace_file(folder / DESCRIPTION, json.dumps(description, indent=2).encode() + b"\n")


def _own_checksum(description: Description) -> str:
    """It covers the values and not the text, whose line ends a checkout may change."""
    values = json.loads(json.dumps({name: description[name] for name in description if name != _CHECKSUMS}))
    return _sha256(json.dumps(values, sort_keys=True).encode())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
