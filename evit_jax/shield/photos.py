"""Searches a sealed index's gallery by a photo or by words, and fetches the results. It needs no index."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evit_base.errors import EvitError
from evit_jax.cipher.keys import Key
from evit_jax.client.sealed.index import encoder_of, query_picture
from evit_jax.client.sealed.storage import Place, fetch_version, is_url, open_place, quantised
from evit_jax.models.pretrained import Pretrained
from evit_jax.search.protocol import Hit
from evit_jax.search.store import is_sealed_index
from evit_jax.shield.hosts import Host
from evit_jax.shield.keys import OwnerKeys
from evit_jax.shield.remote import ask
from evit_jax.shield.vectors import Photos, as_vectors


class PhotoGallery:
    """An open gallery that was enrolled from a sealed index.

    Args:
        host: From `open_host`.
        model: Where the gallery's model is, if it was a folder and has moved. Other weights are refused.
    """

    def __init__(self, host: Host, keys: OwnerKeys, model: str | Path | None = None) -> None:
        if host.legend.photos is None:
            raise EvitError(
                f"{host.name} names no model, as its gallery is not of a sealed index: "
                "search with embeddings (.npz, .parquet or .npy), or enroll such an index"
            )
        self._host, self._keys, self._model, self._photos = host, keys, model, host.legend.photos

    @cached_property
    def _encoder(self) -> Pretrained:
        return encoder_of(self._photos.model, self._photos.revision, self._model)

    def by_words(self, words: str, k: int = 10) -> list[Hit]:
        """The `k` photos that the words describe best."""
        if not self._photos.reads_words:
            raise EvitError(
                f"this gallery's model, {self._photos.model}, reads no words: search with a photo, "
                "or enroll an index made with --model siglip"
            )
        return self._nearest(self._encoder.embed_words([words]), k)

    def by_photo(
        self, photo: bytes, k: int = 10, key: Key | None = None, name: str = "the query"
    ) -> list[Hit]:
        """The `k` photos most like a plain one, or like that in a cipher file that `key` opens."""
        picture = query_picture(photo, key, name)
        vector = self._encoder.embed_pixels(self._encoder.prepare(picture)[None])
        # Rounded as the index's vectors were, so that an exact copy scores 1.
        return self._nearest(quantised(vector).astype(np.float32), k)

    def _nearest(self, vector: np.ndarray, k: int) -> list[Hit]:
        # The host sees the length of a query's id, which must not tell words from a photo.
        query = as_vectors(vector, [secrets.token_hex(16)], {"model": self._photos.revision}, "the query")
        return ask(self._host, query, self._keys, k)[0].matches

    @contextmanager
    def files(
        self, place: str | Path | None = None, *, token: str | None = None, ca_file: Path | None = None
    ) -> Iterator["Files"]:
        """Opens the cipher files, for `open_results`, at a server, an index or a cipher folder.

        By default they are at the gallery's server, or for a folder, with the index that was enrolled.
        """
        photos = self._photos
        if place is None:
            place = self._host.name if is_url(self._host.name) else photos.place
        elif not is_url(place) and not is_sealed_index(place):
            if not os.path.isdir(place):
                raise EvitError(f"there is no folder {place}: give --from the cipher files' folder or URL")
            photos = photos._replace(folders=[os.path.realpath(place)])
        with open_place(place, token, ca_file) as opened:
            yield Files(opened, photos)


class Files(NamedTuple):
    """The cipher files of a gallery's photos."""

    place: Place
    photos: Photos

    def fetch(self, image_id: str) -> bytes:
        """The file, if it claims the version that was enrolled. Decrypting it proves the claim."""
        if image_id not in self.photos.files:
            raise EvitError("it was enrolled from an embeddings file, so it has no photo")
        version, cure = self.photos.files[image_id][1], "evit shield enroll --replace"
        return fetch_version(self.place, image_id, self.photos.folders, version, cure)
