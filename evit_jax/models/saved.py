"""The saved-model format: `model.safetensors` for the arrays and `model.json` for the rest."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from etils import epath

from evit_base.locations import locate
from evit_jax.errors import EvitError
from evit_jax.models.memo import remembered
from evit_jax.models.model import Model, Outline
from evit_jax.models.pretrained import is_pretrained
from evit_jax.models.storage import DESCRIPTION, WEIGHTS, Description, damaged, read_files, write_files
from evit_jax.models.trees import Variables, flattened, nested
from input_pipeline.records import Tags

if TYPE_CHECKING:
    from evit_jax.models.encoder import EncoderConfig

PACKAGED = Path(__file__).parent / "weights"


def save_model(model: Model, folder: str | Path | epath.Path, *, half: bool = False) -> None:
    """Writes `model` into `folder`, replacing any model there. `half` stores parameters as float16."""
    tree = {**model.variables, "head": model.head}
    arrays = {name: np.array(array, order="C") for name, array in flattened(tree).items()}
    if half:
        arrays |= {name: a.astype(np.float16) for name, a in arrays.items() if name.startswith("params/")}
    write_files(locate(folder), model.description, safetensors.numpy.save(arrays))


def load_model(source: str | Path | epath.Path | None = None) -> Model:
    """Opens a saved model, a workdir's best model, or the one at `WORKDIR/checkpoints/STEP`.

    None and `default` name the packaged model, and `histogram` the packaged training-free descriptor.
    A model whose files have changed raises `DamagedModelError`.
    """
    name = "default" if source is None else str(source)
    if name not in ("default", "histogram") and is_pretrained(name):
        raise EvitError(
            f"{name} is a pretrained model, which reads plain photos and not cipher files: give a workdir or "
            "a saved model here, or use it with evit index CIPHER INDEX --key KEY or evit embed PHOTOS OUT"
        )
    folder = locate(PACKAGED / name if name in ("default", "histogram") else name)
    if folder.parent.name == "checkpoints" and (folder.parent.parent / "run.json").exists():
        from evit_jax.models.checkpoint import checkpoint_model

        return checkpoint_model(folder, load_model(folder.parent.parent))
    if (folder / "model" / "model.json").exists():
        folder /= "model"
    if not (folder / "model.json").exists():
        raise EvitError(f"{name} holds no model: give a trained workdir, a saved model, default or histogram")
    description, weights, origin = read_files(folder)
    model = _decode(folder, description, weights)
    vars(model)["origin"] = origin
    return model


def model_files(model: str | Path | None) -> list[Path]:
    """The files of a saved model, or of a workdir's."""
    return [] if model is None else [*Path(model).glob("model.*"), *Path(model).glob("model/model.*")]


class _KnownModel(Model):
    """One whose files have passed the checks before. Its config, and so JAX, is loaded on first use."""

    _encoder: dict[str, Any]

    @cached_property
    def config(self) -> "EncoderConfig":  # type: ignore[override]
        from evit_jax.models.encoder import encoder_config

        return encoder_config(self._encoder)


def _decode(folder: epath.Path, description: Description, weights: bytes) -> Model:
    checked: Model | None = None

    def facts() -> tuple[Outline, str] | None:
        nonlocal checked
        checked = _checked(folder, description, weights)
        # A plug-in's code may change at any time, and nothing would tell.
        return (checked.outline, checked.fingerprint) if checked.outline.built_in else None

    known = remembered(["model", description], facts)
    if checked or not known:
        return checked or _checked(folder, description, weights)
    model, (variables, head) = object.__new__(_KnownModel), _collections(folder, weights)
    vars(model).update(variables=variables, tags=Tags(**description["tags"]), head=head)
    vars(model).update(_encoder=description["encoder"], outline=Outline(*known[0]), fingerprint=known[1])
    return model


def _checked(folder: epath.Path, description: Description, weights: bytes) -> Model:
    from evit_jax.models.encoder import encoder_config, variable_shapes

    try:
        config, tags = encoder_config(description["encoder"]), Tags(**description["tags"])
        shapes = flattened(variable_shapes(config))
    except EvitError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / DESCRIPTION, error) from error
    variables, head = _collections(folder, weights)
    for name, array in (arrays := flattened({**variables, "head": head})).items():
        if not np.isfinite(array).all():
            raise damaged(folder / WEIGHTS, f"{name} holds numbers that are not finite")
    for name, wanted in shapes.items():
        if name not in arrays or arrays[name].shape != wanted.shape:
            raise damaged(folder, f"{WEIGHTS} and {DESCRIPTION} disagree about {name}")
    return Model(config, variables, tags, head)


def _collections(folder: epath.Path, weights: bytes) -> tuple[Variables, Variables]:
    """The variables and the head."""
    try:
        arrays = safetensors.numpy.load(weights)
        tree = nested(
            {name: a.astype(np.float32) if a.dtype == np.float16 else a for name, a in arrays.items()}
        )
    except (ValueError, LookupError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise damaged(folder / WEIGHTS, error if weights else "it is missing or empty") from error
    return tree, tree.pop("head", {})
