"""SigLIP and DINOv2: plain photos or words in, unit vectors out. JAX is imported only to embed."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from evit_base.errors import EvitError
from evit_jax.models.pretrained.published import (
    FILES,
    PUBLISHED,
    Tokenizer,
    Weights,
    checksum,
    damaged,
    describe,
    fetch,
    is_pretrained,
    revision,
)

__all__ = ["Pretrained", "is_pretrained", "load_pretrained"]

_Tower = Callable[[np.ndarray], np.ndarray]


class Pretrained:
    """Each tower is read and compiled when it is first used. Several threads may share one model.

    Attributes:
        name: `siglip` or `dinov2` if the files are the published ones, or else the folder's absolute path.
        revision: A SHA-256 of all the files that decide a vector.
        dim: The size of a vector.
        reads_words: Whether it has a text tower.
    """

    def __init__(self, folder: Path, batch_size: int | None = None, dtype: str = "float32") -> None:
        self.folder, self._batch_size, self.dtype = folder, batch_size, dtype
        self._model, self._weights = describe(folder), Weights(folder)
        found = {name: checksum(folder / name) for name in FILES[self._model.family]}
        self.name = next((name for name, model in PUBLISHED.items() if model.checksums == found), str(folder))
        self.revision = revision(found)
        self.dim, self.reads_words = self._model.image.width, self._model.text is not None
        self._towers: dict[str, _Tower] = {}
        self._lock = threading.Lock()

    @cached_property
    def batch_size(self) -> int:
        """Photos in one call over all devices. A multiple of it wastes nothing on padding."""
        from evit_jax.models.pretrained import towers

        return towers.tower_sizes(self._batch_size)[-1]

    def prepare(self, picture: Image.Image) -> UInt8[np.ndarray, "side side 3"]:
        """Resizes and crops an upright picture, as the publisher does."""
        return self._model.framing(picture)

    def embed_pixels(
        self, pixels: UInt8[np.ndarray, "photos side side 3"]
    ) -> Float[np.ndarray, "photos dim"]:
        """The vectors of any number of results of `prepare`."""
        pixels, side = np.asarray(pixels), self._model.framing.side
        if not len(pixels):
            return np.empty((0, self.dim), np.float32)
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (side, side, 3):
            raise EvitError(
                f"the pixels are {pixels.dtype} of shape {pixels.shape}: stack what prepare gives"
            )
        return self._unit(self._tower("image")(pixels))

    def embed_words(self, texts: Sequence[str]) -> Float[np.ndarray, "texts dim"]:
        """The vector of each text, which lies near those of the photos that it describes."""
        if (text := self._model.text) is None:
            raise EvitError(f"{self.name} reads no words: search by a photo, or index with --model siglip")
        if isinstance(texts, str):
            raise EvitError("embed_words takes several texts: put the one in a list")
        ids = np.array([self._tokenizer(each) for each in texts])
        if not len(ids):
            return np.empty((0, self.dim), np.float32)
        from evit_jax.models.pretrained.towers import word_tokens

        tower, batches = self._tower("text"), np.split(ids, range(self.batch_size, len(ids), self.batch_size))
        return self._unit(np.concatenate([tower(word_tokens(text, self._weights, each)) for each in batches]))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._model.text
        return Tokenizer(self.folder, self._model.text)

    def _tower(self, kind: str) -> _Tower:
        from evit_jax.models.pretrained import towers

        model, weights = self._model, self._weights
        with self._lock:
            if kind not in self._towers:
                if model.text is None:
                    stages = towers.dinov2_tower(model, weights)
                elif kind == "image":
                    stages = towers.siglip_image_tower(model, weights)
                else:
                    stages = towers.siglip_text_tower(model.text, self.dim, weights)
                self._towers[kind] = towers.tower_runner(
                    stages, towers.tower_sizes(self._batch_size), self.dtype
                )
            return self._towers[kind]

    def _unit(self, vectors: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not (np.isfinite(norms) & (norms > 0)).all():
            raise damaged(self.folder, "it gives vectors that are zero or not finite")
        return vectors / norms


def load_pretrained(
    model: str | Path, *, batch_size: int | None = None, dtype: str = "float32"
) -> Pretrained:
    """Opens `siglip` or `dinov2`, which are downloaded once, or a folder in their publishers' layout.

    Args:
        model: A folder that has one of those names is given as `./siglip`, or as a `Path`.
        batch_size: Photos in one call over all devices, rounded up to a multiple of their number. A
            CPU takes at most 32, and an accelerator 1,024.
        dtype: What the dense layers multiply in, `float32` or `bfloat16`. The result is always float32.
    """
    if batch_size is not None and batch_size < 1:
        raise EvitError(f"the batch size is {batch_size}: give 1 or more")
    if dtype not in ("float32", "bfloat16"):
        raise EvitError(f"there is no number type {dtype!r} for this model: give float32 or bfloat16")
    name = os.fspath(model)
    named = name in PUBLISHED and (isinstance(model, str) or not Path(name, "config.json").exists())
    return Pretrained(fetch(name) if named else Path(os.path.abspath(name)), batch_size, dtype)
