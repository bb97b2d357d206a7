"""An index: a collection of vectors with the model that makes them, so that it takes cipher files."""

from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.evaluation.embedder import Embedder
from evit_jax.jpeg.header import (
    DEFAULT_QUALITY,
    DEFAULT_SCHEME,
    END_OF_IMAGE,
    RECORD_STEP,
    SCAN_START,
    TAG_BYTES,
    Header,
    read_header,
    refuse_sealed,
)
from evit_jax.jpeg.walker import read_features
from evit_jax.models.model import Model
from evit_jax.models.saved import load_model
from evit_jax.search.arrival import Arrival
from evit_jax.search.collection import DATABASE, Collection, check_quality
from evit_jax.search.creation import create_index, own_model
from evit_jax.search.database import Entry, Space
from evit_jax.search.mirror import Mirror, ModelChangedError
from evit_jax.search.protocol import Hit
from input_pipeline.records import BLOCKS, Features, Tags

ModelSource = Model | str | Path | None


class Index(Collection):
    """Opens with `Index.open`, and closes as a context manager. It never needs a key."""

    def _adopt(self, space: Space) -> None:
        self.model = own_model(self.path, space.model)
        self._accepted: set[Tags] = set()
        vars(self).pop("embedder", None)
        super()._adopt(space)

    @staticmethod
    def exists(path: str | Path) -> bool:
        return Path(path, DATABASE).exists()

    @classmethod
    def open(
        cls, path: str | Path, model: ModelSource = None, dim: int | None = None, *, create: bool = False
    ) -> Self:
        """Opens the index in the folder `path`. With `create`, makes an empty one if there is none.

        `model` and `dim` are for a new index, and default to the packaged model's full width. An index
        that exists keeps its own, and refuses others.
        """
        path = Path(path)
        if create and not cls.exists(path):
            model = resolve_model(model)
            model.try_out()
            create_index(path, model, model.check_dim(dim))
        index = cls(path)
        if model is not None and resolve_model(model).fingerprint != index.fingerprint:
            index.close()
            raise EvitError(
                f"{path} was made with another model, and their vectors cannot be compared: leave --model "
                f"out to use the index's own, or change that with evit index {path} {path} --model MODEL"
            )
        if dim not in (None, index.dim):
            index.close()
            raise EvitError(
                f"{path} was made with --dim {index.dim}: leave --dim out, "
                f"or change it with evit index {path} {path} --dim {dim}"
            )
        return index

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.model, self.dim)

    @property
    def query_tags(self) -> Tags:
        """The scheme and quality with which to encrypt a query."""
        held = self.tags
        scheme = "paper" if self.model.config.uses_positions else held.scheme or DEFAULT_SCHEME
        return Tags(scheme, held.quality or self.model.tags.quality or DEFAULT_QUALITY)

    def compile(self) -> None:
        """Does now the compiling that the first query would otherwise wait for."""
        self.search(_grey_query(self.query_tags), 1)

    def check(self, header: Header) -> Tags:
        """Refuses a cipher file whose vector could not be compared with the others."""
        refuse_sealed(header)
        tags = Tags(header.scheme, header.quality)
        if tags not in self._accepted:
            self.model.check_features(tags)
            self._accepted.add(tags)
        check_quality(self.tags, tags)
        return tags

    def embed(self, cipher: bytes) -> np.ndarray:
        """The unit vector of a cipher file, or of its JPEG part alone."""
        with self._following:
            embedder = self.embedder
        return embedder(self.features(cipher))[0]

    def features(self, cipher: bytes) -> Features:
        """Those of a cipher file that passes `check`, as a batch of one."""
        self.check(read_header(cipher))
        lengths, huffman = read_features(cipher)
        return Features(lengths[None], huffman[None])

    def _present(self) -> tuple[Mirror, Embedder]:
        """The vectors as they now are, and the embedder that goes with them."""
        with self._following:
            self.follow()
            return self._mirror, self.embedder

    def search(self, cipher: bytes, k: int = 10, *, rerank: bool = False) -> list[Hit]:
        """The `k` images most like a cipher file, best first; all of them, if there are fewer."""
        while True:
            mirror, embedder = self._present()
            with suppress(ModelChangedError):
                return mirror.nearest(embedder(self.features(cipher))[0], k, rerank=rerank)

    def put(
        self,
        image_id: str,
        pieces: Iterable[bytes],
        *,
        replaces: str | None = None,
        sha256: str | None = None,
        trash: bool = False,
    ) -> bool:
        """Stores the cipher file that `pieces` make up, and returns whether it replaced another.

        On return it is on disk, and searchable unless it is sealed. Nothing is written before the JPEG part
        has been read through, so a plain photo never touches the disk.

        Args:
            replaces: Raises ConflictError unless the version held is this ("" for none), or the file's own.
            sha256: Refuses the file unless it has this digest.
            trash: Keeps the stored file that gives way, until the trash is emptied.
        """
        with closing(Arrival(self, image_id, replaces=replaces, sha256=sha256, trash=trash)) as arrival:
            for piece in pieces:
                arrival.feed(piece)
            return arrival.finish()

    def admit(
        self, entry: Entry, header: Header, features: Features, *, replaces: str | None, trash: bool
    ) -> bool:
        """`add` for one keyless file, with whichever model the index has at that moment."""
        while True:
            mirror, embedder = self._present()
            vectors, tags = embedder(features), self.check(header)
            with suppress(ModelChangedError):
                return bool(self._add([entry], vectors, mirror.space, tags, replaces, trash))


def resolve_model(model: ModelSource) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def _grey_query(tags: Tags) -> bytes:
    """A flat grey picture has no coefficient to encrypt, so its cipher JPEG can be made without a key."""
    # A zero DC difference and an end of block, for Y, Cb and Cr.
    bits = ("001010" + "0000" + "0000") * BLOCKS
    scan = int(bits, 2).to_bytes(len(bits) // 8) + END_OF_IMAGE
    header = Header(
        scheme=tags.scheme or DEFAULT_SCHEME,
        quality=tags.quality or DEFAULT_QUALITY,
        search_only=True,
        is_view=False,
        portrait=False,
        fingerprint=bytes(8),
        jpeg_length=SCAN_START + len(scan),
        record_seal_length=RECORD_STEP + TAG_BYTES,
    )
    return header.pack() + scan
