"""Enrols embeddings in a gallery, and removes them. Only the owner of the keys can do either.

A gallery holds blocks of ciphertexts, and may hold a legend: a sealed file that tells the owner, on any
machine, how to search it. Each change happens whole or not at all, and never touches a listed file.
"""

import base64
import hashlib
import io
import json
import logging
import secrets
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from filelock import FileLock
from tqdm import tqdm

from evit_base.errors import EvitError
from evit_base.outputs import PARTIAL_PREFIX, atomic_file, check_writable, remove_unless_held
from evit_jax.cipher.codec import padme
from evit_jax.shield.files import (
    BLOCK_NAME,
    LEGEND_NAME,
    MANIFEST,
    MAX_FRAME_BYTES,
    Block,
    BlockLayout,
    Gallery,
    Manifest,
    Reader,
    Space,
    Writer,
    open_gallery,
    read_manifest,
    write_manifest,
)
from evit_jax.shield.keys import OwnerKeys, load_keys
from evit_jax.shield.vectors import (
    Photos,
    Projection,
    Vectors,
    load_vectors,
    name_rows,
    pack_block,
    principal_projection,
    unpack_block,
)

logger = logging.getLogger(__name__)

LOCK = ".lock"


class Legend(NamedTuple):
    """What the owner needs to search a gallery. One that needs nothing has the empty legend.

    Attributes:
        projection: What compressed its vectors, if `enroll` did.
        photos: Their model and files, if they are a sealed index's.
        id_digest: The `digest_of_ids` of its items, which shows if a host leaves some out.
    """

    projection: Projection | None = None
    photos: Photos | None = None
    id_digest: str = ""

    def compress(self, vectors: Vectors) -> Vectors:
        """Does to items or queries what was done to the gallery's."""
        return self.projection.apply(vectors) if self.projection else vectors

    def path(self, name: str) -> str | None:
        """That of the photo with this id."""
        return self.photos.files[name][0] if self.photos and name in self.photos.files else None


class Rows(NamedTuple):
    """Items bound for new blocks. `arrays` are `OwnerKeys.inputs`, or one array of decrypted rows."""

    ids: Sequence[str]
    digests: Sequence[str]
    arrays: Sequence[np.ndarray]

    def take(self, rows: Iterable[int]) -> "Rows":
        rows = list(rows)
        ids, digests = [self.ids[row] for row in rows], [self.digests[row] for row in rows]
        return Rows(ids, digests, [array[rows] for array in self.arrays])

    def join(self, other: "Rows") -> "Rows":
        numbers = np.concatenate([*self.arrays, *other.arrays])
        return Rows([*self.ids, *other.ids], [*self.digests, *other.digests], [numbers])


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
            # Written first, so that blocks without a manifest are never taken for what a killed run left.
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
    # Taking the lock would empty a stranger's file of that name.
    has_own_lock = LOCK in names and (folder / LOCK).stat().st_size
    if MANIFEST not in names and (has_own_lock or any(not name.startswith(".") for name in names)):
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
        self._contents = {block: self._read_digests(block) for block in gallery.manifest.blocks}
        self._legend = legend_of(gallery, keys)
        self.known = {name: digest for items in self._contents.values() for name, digest in items.items()}
        if self._legend.id_digest and self._legend.id_digest != digest_of_ids(self.known):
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
        blocks = self._write_blocks(space, dropped, new)
        ids = (self.known.keys() - dropped).union(new.ids)
        before, legend = self._legend, ""
        if photos := photos or before.photos:
            files = (before.photos.files if before.photos else {}) | photos.files
            photos = photos._replace(files={name: file for name, file in files.items() if name in ids})
        after = Legend(before.projection or projection, photos, digest_of_ids(ids))
        if ids and (after.projection or after.photos):
            same = (after.photos, after.id_digest) == (before.photos, before.id_digest)
            legend = old.legend if same else write_legend(folder, after, keys)
        manifest = Manifest(keys.fingerprint, space, blocks, legend)
        if manifest != old:
            write_manifest(folder, manifest)
        _sweep(folder, manifest)
        return manifest.items

    def _layout(self, block: Block) -> BlockLayout:
        return BlockLayout(self._keys.scheme.ring.slots, self._gallery.manifest.space.length, block.items)

    def _read_digests(self, block: Block) -> dict[str, str]:
        """By id. It reads the whole block, so that a cut one is named before more is built on it."""
        keys, reader = self._keys, self._gallery.reader(block)
        digests = dict(zip(keys.unseal("ids", reader), keys.unseal("digests", reader), strict=True))
        for _ in range(self._layout(block).diagonals):
            reader.read()
        if keys.unseal("checksum " + reader.checksum.hexdigest(), reader) != block.name:
            raise reader.damaged()
        reader.finish()
        return digests

    def _decrypt(self, block: Block) -> Rows:
        scheme, reader, layout = self._keys.scheme, self._gallery.reader(block), self._layout(block)
        reader.read(), reader.read()
        ciphertexts = (scheme.ring.read_ciphertext(reader, scheme.depth) for _ in range(layout.diagonals))
        numbers = unpack_block(map(self._keys.cipher.decrypt, ciphertexts), layout)
        return Rows([*self._contents[block]], [*self._contents[block].values()], [numbers])

    def _write_blocks(self, space: Space, dropped: set[str], new: Rows) -> list[Block]:
        """Writes the blocks that change, and returns all those that the next manifest must list."""
        keys, contents, slots = self._keys, self._contents, self._keys.scheme.ring.slots
        changing = bool(dropped or new.ids)
        # Part-filled blocks are opened and filled up, or many small enrolments would each cost a block.
        stale = [b for b in contents if (changing and b.items < slots) or dropped & contents[b].keys()]
        blocks = [block for block in contents if block not in stale]
        waiting = Rows([], [], [np.empty((0, space.length))])
        total = sum(block.items for block in stale) - len(dropped) + len(new.ids)
        with tqdm(total=total, unit="item", disable=None) as bar:

            def write(rows: Rows, ciphertexts: Iterable[bytes]) -> None:
                blocks.append(_write_block(self._folder, keys, rows, ciphertexts))
                bar.update(len(rows.ids))

            def write_again(rows: Rows) -> None:
                write(rows, map(keys.encrypt_again, pack_block(rows.arrays[0], slots)))

            for rows in map(self._decrypt, stale):
                waiting = waiting.join(rows.take(i for i, name in enumerate(rows.ids) if name not in dropped))
                if len(waiting.ids) >= slots:
                    write_again(waiting.take(range(slots)))
                    waiting = waiting.take(range(slots, len(waiting.ids)))
            if room := min(-len(waiting.ids) % slots, len(new.ids)):
                rows = new.take(range(room))
                waiting = waiting.join(rows._replace(arrays=[keys.stored_numbers(rows.arrays)]))
            if waiting.ids:
                write_again(waiting)
            for start in range(room, len(new.ids), slots):
                rows = new.take(range(start, min(start + slots, len(new.ids))))
                write(rows, map(keys.encrypt, zip(*(pack_block(a, slots) for a in rows.arrays), strict=True)))
        return blocks


def _sweep(folder: Path, manifest: Manifest) -> None:
    """Deletes replaced files, and whatever a killed run left."""
    listed = set(manifest.files)
    for path in folder.iterdir():
        is_ours = BLOCK_NAME.fullmatch(path.name) or LEGEND_NAME.fullmatch(path.name)
        if path.name.startswith(PARTIAL_PREFIX):
            remove_unless_held(path)
        elif is_ours and path.name not in listed:
            path.unlink()


def digest_of_ids(ids: Iterable[str]) -> str:
    """Is the same for the same ids, in whatever order."""
    return hashlib.sha256(json.dumps(sorted(ids)).encode()).hexdigest()


def write_legend(folder: Path, legend: Legend, keys: OwnerKeys) -> str:
    """Writes a new file, and returns its name."""
    fields: dict[str, object] = {"roll": legend.id_digest}
    if legend.photos:
        fields["photos"] = legend.photos._asdict()
    if projection := legend.projection:
        arrays = safetensors.numpy.save({"mean": projection.mean, "weights": projection.weights})
        fields["projection"] = {"arrays": base64.b64encode(arrays).decode(), "origin": projection.origin}
    name, text = f"{secrets.token_hex(16)}.legend", json.dumps(fields, separators=(",", ":"))
    sealed = keys.seal_text(f"legend {name}", text.ljust(padme(len(text))))
    starts = range(0, len(sealed), MAX_FRAME_BYTES)
    with atomic_file(folder / name) as file:
        writer = Writer(file, "legend", {"key": keys.fingerprint, "name": name, "frames": len(starts)})
        for start in starts:
            writer.write(sealed[start : start + MAX_FRAME_BYTES])
    return name


def open_legend(sealed: bytes, keys: OwnerKeys, gallery: str, name: str | None = None) -> Legend:
    """Opens a legend's file, which must be the one called `name`, if that is given."""
    reader = Reader(io.BytesIO(sealed), "legend", f"the legend of {gallery}")
    reader.check_key(keys.fingerprint, keys.name)
    fields = keys.unseal(f"legend {name or reader.field('name', str)}", reader, reader.count("frames"))
    reader.finish()
    photos, projection = Photos(**fields["photos"]) if "photos" in fields else None, None
    if saved := fields.get("projection"):
        arrays = safetensors.numpy.load(base64.b64decode(saved["arrays"]))
        projection = Projection(arrays["mean"], arrays["weights"], saved["origin"])
    return Legend(projection, photos, fields["roll"])


def legend_of(gallery: Gallery, keys: OwnerKeys) -> Legend:
    name = gallery.manifest.legend
    return open_legend(gallery.sealed_legend(), keys, gallery.name, name) if name else Legend()


def _write_block(folder: Path, keys: OwnerKeys, rows: Rows, ciphertexts: Iterable[bytes]) -> Block:
    block = Block(f"{secrets.token_hex(16)}.block", len(rows.ids))
    with atomic_file(folder / block.name) as file:
        writer = Writer(file, "block", {"key": keys.fingerprint, **block._asdict()})
        writer.write(keys.seal("ids", rows.ids), keys.seal("digests", rows.digests))
        for ciphertext in ciphertexts:
            writer.write(ciphertext)
        # SEAL does not authenticate, and the owner must never decrypt and re-encrypt what a host changed.
        writer.write(keys.seal("checksum " + writer.checksum.hexdigest(), block.name))
    return block
