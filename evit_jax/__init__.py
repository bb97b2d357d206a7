"""Search photos that stay encrypted. Each name loads its libraries when it is first used."""

import importlib
from pathlib import Path
from typing import Any

from evit_base.errors import EvitError as EvitError

__version__ = "0.2.0"

_HOMES = {
    "encrypt_tree": "cipher.batch",
    "decrypt_tree": "cipher.batch",
    "generate_key": "cipher.keys",
    "load_key": "cipher.keys",
    "push": "client.push",
    "pull": "client.pull",
    "rekey": "client.rekey",
    "extract": "features.extract",
    "read_config": "training.config",
    "train": "training.loop",
    "plan": "experiments.plan",
    "run_experiment": "experiments.experiment",
    "create_model": "models.model",
    "load_model": "models.saved",
    "save_model": "models.saved",
    "load_pretrained": "models.pretrained",
    "embed": "evaluation.embed",
    "embed_originals": "client.query_vector",
    "evaluate": "evaluation.evaluate",
    "Index": "search.index",
    "update_sealed_index": "client.sealed.update",
    "open_sealed": "client.sealed.index",
}
__all__ = [*_HOMES, "EvitError"]


def shipped_folder(name: str) -> Path:
    """Where `configs` or `launch` is: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "_shipped" / name if (package / "_shipped").is_dir() else package.parent / name


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evit_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"evit_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
