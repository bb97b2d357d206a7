"""A sealed index as the shield's embeddings, in memory only."""

import os
from pathlib import Path

from evit_base.errors import EvitError
from evit_jax.cipher.keys import Key
from evit_jax.client.sealed.index import open_sealed
from evit_jax.client.sealed.storage import is_url
from evit_jax.shield.vectors import Photos, Vectors, as_vectors


def sealed_vectors(
    index: str | Path,
    key: Key | None,
    *,
    token: str | None = None,
    ca_file: Path | None = None,
    new_index: bool = False,
) -> Vectors:
    """The vectors of what `open_sealed` opens, for any function here that takes embeddings."""
    with open_sealed(index, key, token=token, ca_file=ca_file, new_index=new_index) as opened:
        if not opened.ids:
            raise EvitError(f"{index} holds no photo: add some with evit index")
        vectors = as_vectors(opened.vectors(), opened.ids, {"model": opened.revision}, str(index))
        versions = opened.manifest.versions()
        files = {name: [path, versions[name]] for name, path in zip(opened.ids, opened.paths, strict=True)}
    place = str(index) if is_url(index) else os.path.realpath(index)
    model = opened.model_name, opened.revision, opened.reads_words
    return vectors._replace(photos=Photos(*model, place, opened.manifest.folders, files))
