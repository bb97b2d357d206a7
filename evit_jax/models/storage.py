"""A saved model's two files, and the checksums in `model.json` that tie them together."""

import hashlib
import json
from contextlib import suppress
from typing import Any, NamedTuple

from etils import epath

from evit_base.atomic import replace_file
from evit_jax.errors import EvitError

FORMAT = "evit-model"
VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
CURE = "copy the model again, or run the evit train that made it again"
_ARRIVING, _CHECKSUMS = "arriving", "sha256"

Description = dict[str, Any]


class DamagedModelError(EvitError):
    """A saved model is not as it was written."""


class Origin(NamedTuple):
    """Where a model was read, whether checksums vouched for it, and what to do should it prove damaged."""

    folder: epath.Path
    vouched: bool
    cure: str = CURE


def damaged(file: epath.Path, cause: object, cure: str = CURE) -> DamagedModelError:
    return DamagedModelError(f"{file} is damaged ({cause}): {cure}")


def checksummed(description: Description, weights: bytes) -> Description:
    """`description`, with a checksum of its own and one of `weights`."""
    return description | {_CHECKSUMS: {DESCRIPTION: _own_checksum(description), WEIGHTS: _sha256(weights)}}


def write_files(folder: epath.Path, description: Description, weights: bytes) -> None:
    """Replaces any model in `folder`. A kill at any moment leaves either that one or this one whole."""
    description, former = checksummed({"format": FORMAT, "version": VERSION, **description}, weights), None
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
                description if vouched else checksummed(description, weights),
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
