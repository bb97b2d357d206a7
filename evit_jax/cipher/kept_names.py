"""The ids of `--keep-names`. A path that cannot be an id gets the opaque one."""

import os

from evit_jax.cipher.keys import OwnerKey
from evit_jax.cipher.stored import kept_id, opaque_id
from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import LABELS, PASSED_OVER, VIEWS
from evit_jax.jpeg.ids import check_id

_MAX_NAME_BYTES = 255
# Of a path's 4,096, the rest are for the cipher folder, and the views' or the trash's folders in it.
_MAX_KEPT_BYTES = 3072


def _is_fit(image_id: str, parts: list[str]) -> bool:
    try:
        encoded = check_id(image_id).encode()
    except EvitError:
        return False
    longest = max(map(len, encoded.split(b"/")))
    return parts[0] != LABELS and len(encoded) <= _MAX_KEPT_BYTES and longest <= _MAX_NAME_BYTES


def id_keeping_name(folder: str, key: OwnerKey, path: str) -> str:
    """A file that an earlier release stored in `folder` under an unfit id keeps that id."""
    parts = (image_id := kept_id(path)).split("/")
    is_reserved = parts[0] == VIEWS or any(part.startswith(PASSED_OVER) for part in parts)
    if not is_reserved and (_is_fit(image_id, parts) or os.path.isfile(f"{folder}/{image_id}")):
        return image_id
    return opaque_id(key, path)
