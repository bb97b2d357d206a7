"""Marks the files that were sealed for want of a rendition, which alone may get one unasked.

Their bytes are those of a file that its owner sealed on purpose, and that one must never become keyless.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evit_jax.cipher.keys import OwnerKey, canonical

UNRENDERED = ".evit-unrendered"


class Unrendered(NamedTuple):
    """The marks in a cipher folder. Each is an empty file, so that workers and shards need no lock."""

    folder: str | Path
    key: OwnerKey

    def _mark(self, image_id: str) -> str:
        return f"{self.folder}/{UNRENDERED}/{self.key.hash('unrendered/1', canonical(image_id))[:16].hex()}"

    def has(self, image_id: str) -> bool:
        return os.path.exists(self._mark(image_id))

    def add(self, image_id: str) -> None:
        Path(self.folder, UNRENDERED).mkdir(exist_ok=True)
        Path(self._mark(image_id)).touch()

    def discard(self, image_id: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._mark(image_id))

    def carry(self, new: "Unrendered", new_ids: Mapping[str, str]) -> None:
        """Marks the same files in a folder under another key."""
        if Path(self.folder, UNRENDERED).is_dir():
            for image_id in filter(self.has, new_ids):
                new.add(new_ids[image_id])
