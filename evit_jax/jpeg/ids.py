"""Which strings may name an image, in a cipher folder and on a server."""

import re

from evit_jax.errors import EvitError

MAX_ID_BYTES = 4096

# Control characters would act on a terminal, and surrogates stand for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_id(image_id: str) -> str:
    """Returns `image_id` if it is a relative path that stays below any folder that it is joined to."""
    if _UNPRINTABLE.search(image_id):
        raise EvitError("an id must be UTF-8 text without control characters: rename the file")
    if len(image_id.encode()) > MAX_ID_BYTES:
        raise EvitError(f"an id has at most {MAX_ID_BYTES} bytes: use a shorter one")
    if {"", ".", ".."} & set(re.split(r"[/\\]", image_id)):
        raise EvitError("an id must be a relative path with no empty, '.' or '..' part, such as trip/1.jpg")
    return image_id
