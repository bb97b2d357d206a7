"""The owner's changes to a gallery. Each happens whole or not at all, and never touches a listed file."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from evit_base.atomic import PARTIAL_PREFIX, remove_unless_held
from evit_base.guard import check_writable
from evit_jax.errors import EvitError
from evit_jax.shield.blocks import Rows, read_contents, write_blocks
from evit_jax.shield.gallery import (
    BLOCK_NAME,
    LEGEND_NAME,
    MANIFEST,
    Gallery,
    Manifest,
    Space,
    open_gallery,
    read_manifest,
    write_manifest,
)
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.legend import Legend, legend_of, roll_of, write_legend
from evit_jax.shield.projection import Projection, principal_projection
from evit_jax.shield.vectors import Photos, Vectors, load_vectors, name_rows

logger = logging.getLogger(__name__)

LOCK = ".lock"


class Enrolment(NamedTuple):
    added: int
    replaced: int
    unchanged: int
    total: int


def enroll(
    embeddings: str | Path | Vectors,
    gallery: str | Path,
    keys: str | Path | OwnerKeys,
    *,
    replace: bool = False,
    prefix: str = "",
    dim: int | None = None,
    prune: bool = False,
) -> Enrolment:
    """Encrypts embeddings into the folder `gallery`, new or not. Items that are there are passed over.

    Args:
        embeddings: A file, or vectors, such as those of `sources.sealed_vectors`.
        replace: Allows another vector under an enrolled id.
        prefix: Goes before each id.
        dim: Compresses a new gallery, without labels. The projection is sealed in it, and is applied to
            later items and to queries.
        prune: Takes out the items that start with `prefix` and are not among the embeddings.
    """
    _check_folder(folder := Path(gallery))
    vectors, keys = load_vectors(embeddings), load_keys(keys)
    vectors.check_distinct()
    if prefix and vectors.photos:
        raise EvitError("a sealed index's ids name its files, so they take no prefix: leave --prefix out")
    projection = _projection(folder, keys, vectors, dim)
    stored = projection.apply(vectors) if projection else vectors
    # The digests are of the vectors as given: a projection's last bits differ from machine to machine.
    rows = Rows([prefix + name for name in vectors.ids], [*keys.digests(vectors.unit)], keys.inputs(stored))
    space = Space(stored.dim, keys.length(stored.dim), stored.origin)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        if not (folder / MANIFEST).exists():
            # Written first, so that blocks without a manifest are never taken for a killed run's leavings.
            write_manifest(folder, Manifest(keys.fingerprint, space, []))
        with open_gallery(folder, keys.fingerprint, keys.name) as opened:
            if opened.manifest.blocks:
                opened.manifest.space.check(space, vectors.name, folder)
                space = space._replace(origin=opened.manifest.space.origin | space.origin)
            change = _Change(folder, opened, keys)
            found = np.array([name in change.known for name in rows.ids])
            differs = np.array(
                [change.known.get(n) != d for n, d in zip(rows.ids, rows.digests, strict=True)]
            )
            if (clashes := found & differs).any() and not replace:
                raise EvitError(
                    f"{folder} already has another vector for {name_rows(rows.ids, clashes)}: "
                    f"pass --replace to change it{'' if vectors.photos else ', or --prefix to keep both'}"
                )
            dropped = {rows.ids[row] for row in np.flatnonzero(clashes).tolist()}
            gone = {name for name in change.known if name.startswith(prefix)}.difference(rows.ids)
            new = rows.take(np.flatnonzero(differs))
            total = change.commit(
                space, dropped | gone if prune else dropped, new, projection, vectors.photos
            )
    if gone and (prune or vectors.photos):
        fate = "were taken out" if prune else "stay until you pass --prune"
        logger.info("%d items are not in %s, and %s", len(gone), vectors.name, fate)
    return Enrolment(int((~found).sum()), len(dropped), int((~differs).sum()), total)


def remove(gallery: str | Path, ids: Collection[str], keys: str | Path | OwnerKeys) -> int:
    """Takes items out of a gallery, encrypting their blocks afresh. Returns how many items remain."""
    keys, folder = load_keys(keys), Path(gallery)
    read_manifest(folder, keys.fingerprint, keys.name)
    check_writable(folder)
    with FileLock(folder / LOCK), open_gallery(folder, keys.fingerprint, keys.name) as opened:
        change = _Change(folder, opened, keys)
        if unknown := set(ids).difference(change.known):
            raise EvitError(f"{folder} has no id {min(unknown)!r}, so nothing is removed: check the ids")
        return change.commit(opened.manifest.space, set(ids), Rows([], [], []))


def _check_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise EvitError(f"{folder} is a file, and a gallery is a folder: choose another name")
    check_writable(folder)
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if MANIFEST not in names and any(not name.startswith(".") for name in names):
        raise EvitError(f"{folder} has files but no gallery's manifest: choose a new or empty folder")


def _projection(folder: Path, keys: OwnerKeys, vectors: Vectors, dim: int | None) -> Projection | None:
    """The gallery's own, or a new one if it is empty."""
    if (folder / MANIFEST).exists():
        with open_gallery(folder, keys.fingerprint, keys.name) as opened:
            if opened.manifest.blocks:
                if dim not in (None, held := opened.manifest.space.dim):
                    raise EvitError(f"{folder} has {held} dimensions: leave --dim out, or name a new folder")
                return legend_of(opened, keys).projection
    return None if dim is None or dim == vectors.dim else principal_projection(vectors, dim)


class _Change:
    """One change to a gallery that is locked. `known` has the digest of each item's vector, by id."""

    def __init__(self, folder: Path, gallery: Gallery, keys: OwnerKeys) -> None:
        self._folder, self._gallery, self._keys = folder, gallery, keys
        self._contents, self._legend = read_contents(gallery, keys), legend_of(gallery, keys)
        self.known = {name: digest for items in self._contents.values() for name, digest in items.items()}
        if self._legend.roll and self._legend.roll != roll_of(self.known):
            raise EvitError(f"{folder} has other items than its legend lists: copy or make it again")

    def commit(
        self,
        space: Space,
        dropped: set[str],
        new: Rows,
        projection: Projection | None = None,
        photos: Photos | None = None,
    ) -> int:
        """Writes the blocks and the legend that change, then the manifest. Returns the number of items."""
        folder, keys, old = self._folder, self._keys, self._gallery.manifest
        blocks = write_blocks(folder, self._gallery, keys, space, self._contents, dropped, new)
        ids = (self.known.keys() - dropped).union(new.ids)
        before, legend = self._legend, ""
        if photos := photos or before.photos:
            files = (before.photos.files if before.photos else {}) | photos.files
            photos = photos._replace(files={name: file for name, file in files.items() if name in ids})
        after = Legend(before.projection or projection, photos, roll_of(ids))
        if ids and (after.projection or after.photos):
            same = (after.photos, after.roll) == (before.photos, before.roll)
            legend = old.legend if same else write_legend(folder, after, keys)
        manifest = Manifest(keys.fingerprint, space, blocks, legend)
        if manifest != old:
            write_manifest(folder, manifest)
        _sweep(folder, manifest)
        return manifest.items


def _sweep(folder: Path, manifest: Manifest) -> None:
    """Deletes replaced files, and whatever a killed run left."""
    listed = set(manifest.files)
    for path in folder.iterdir():
        is_ours = BLOCK_NAME.fullmatch(path.name) or LEGEND_NAME.fullmatch(path.name)
        if path.name.startswith(PARTIAL_PREFIX):
            remove_unless_held(path)
        elif is_ours and path.name not in listed:
            path.unlink()
