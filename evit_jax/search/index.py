"""A keyless index: cipher files, their vectors and the model that makes those, in one folder."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from threading import Lock, RLock
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from filelock import FileLock

from evit_base.errors import EvitError
from evit_base.locations import locate
from evit_base.outputs import PARTIAL_PREFIX, check_writable, replace_file
from evit_jax.jpeg.folder import DATABASE, check_id
from evit_jax.jpeg.header import (
    DEFAULT_QUALITY,
    DEFAULT_SCHEME,
    END_OF_IMAGE,
    HEADER_BYTES,
    RECORD_STEP,
    SCAN_START,
    TAG_BYTES,
    Header,
    check_length,
    check_markers,
    read_header,
    refuse_sealed,
)
from evit_jax.jpeg.walker import read_features
from evit_jax.models.embedder import Embedder
from evit_jax.models.model import CURE, DamagedModelError, Model, damaged
from evit_jax.models.saved import DESCRIPTION, load_model, save_model
from evit_jax.search.database import Database, Entry, Space
from evit_jax.search.neighbours import SNAPSHOT, ModelChangedError, Searcher, check_space
from evit_jax.search.protocol import Hit, refuse_view
from evit_jax.search.store import FileStore
from input_pipeline.records import BLOCKS, Features, Tags

ModelSource = Model | str | Path | None

# Besides keeping two makers apart, it marks a folder in which one was killed as safe to finish.
_CREATING = ".evit-creating"
MODEL = "model"
# The next model lies here, under its fingerprint, from before the database names it until `MODEL` is a copy.
NEXT_MODELS = ".evit-next-model"


class Index(FileStore):
    """Opens with `Index.open`, and closes as a context manager. It never needs a key.

    Any number of threads and processes may use one at once.

    Attributes:
        path: The folder.
        fingerprint: That of the model which made the vectors.
        dim: Their width.
    """

    def __init__(self, path: Path) -> None:
        """Unlike `open`, it leaves the model unread until that is needed."""
        super().__init__(path)
        self._following = RLock()
        try:
            self._adopt(self._space())
        except BaseException:
            super().close()
            raise

    @staticmethod
    def exists(path: str | Path) -> bool:
        return Path(path, DATABASE).exists()

    @classmethod
    def open(
        cls, path: str | Path, model: ModelSource = None, dim: int | None = None, *, create: bool = False
    ) -> Self:
        """Opens the index in the folder `path`. With `create`, makes an empty one if there is none.

        `model` and `dim` are for a new index, and are the default model's if not given. An index
        that exists keeps its own, and refuses others.
        """
        path = Path(path)
        if create and not cls.exists(path):
            model = resolve_model(model)
            model.try_out()
            _create(path, model, model.check_dim(dim))
        with ExitStack() as stack:
            stack.enter_context(index := cls(path))
            own = index.model
            if model is not None and resolve_model(model).fingerprint != own.fingerprint:
                raise EvitError(
                    f"{path} was made with another model, and their vectors cannot be compared: leave --model"
                    f" out to use the index's own, or change that with evit index {path} {path} --model MODEL"
                )
            if dim not in (None, index.dim):
                raise EvitError(
                    f"{path} was made with --dim {index.dim}: leave --dim out, "
                    f"or change it with evit index {path} {path} --dim {dim}"
                )
            stack.pop_all()
        return index

    def close(self) -> None:
        super().close()
        self._searcher.release()

    def follow(self) -> bool:
        """Takes up a change of model that was made since the index was opened, and says if there was one.

        Until then, `add` and `nearest` raise ModelChangedError rather than mix two models' vectors.
        """
        with self._following:
            if has_changed := (space := self._space()) != self._searcher.space:
                self._adopt(space)
        return has_changed

    def _space(self) -> Space:
        with self._reader.reading() as database:
            return database.space()

    def _adopt(self, space: Space) -> None:
        self.fingerprint, self.dim = space
        self._searcher = Searcher(self._reader, self._writer, space)
        self._model: Model | None = None
        self._accepted: set[Tags] = set()
        vars(self).pop("embedder", None)

    @property
    def model(self) -> Model:
        with self._following:
            while self._model is None:
                try:
                    self._model = own_model(self.path, self.fingerprint)
                except EvitError:
                    # The model may have changed between the reading of its name and that of its files.
                    if not self.follow():
                        raise
            return self._model

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.model, self.dim)

    def _present(self) -> tuple[Embedder, Searcher]:
        """The embedder as it now is, and the vectors that go with it."""
        with self._following:
            self.follow()
            return self.embedder, self._searcher

    def __len__(self) -> int:
        """The images that can be searched, which sealed files are not."""
        with self._reader.reading() as database:
            return database.position().size

    def __bool__(self) -> bool:
        return True

    @property
    def tags(self) -> Tags:
        """The scheme and quality of the first image added; both are None while there is none."""
        with self._reader.reading() as database:
            return _tags(database)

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

    def search(self, cipher: bytes, k: int = 10, *, rerank: bool = False) -> list[Hit]:
        """The `k` images most like a cipher file, best first; all of them, if there are fewer."""
        while True:
            embedder, searcher = self._present()
            with suppress(ModelChangedError):
                return searcher.nearest(embedder(self.features(cipher))[0], k, rerank=rerank)

    def nearest(self, vector: np.ndarray, k: int = 10, *, rerank: bool = False) -> list[Hit]:
        """The `k` images with the highest cosine to a unit vector, best first; all, if there are fewer.

        With `rerank`, scores come from diffusion over the images' own nearest neighbours.
        """
        return self._searcher.nearest(vector, k, rerank=rerank)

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
        with closing(Upload(self, image_id, replaces=replaces, sha256=sha256, trash=trash)) as upload:
            for piece in pieces:
                upload.feed(piece)
            return upload.finish()

    def put_file(self, image_id: str, path: Path, *, replaces: str, sha256: str, trash: bool) -> None:
        """`put`, as a server's client has it."""
        with path.open("rb") as file:
            pieces = iter(lambda: file.read(1 << 20), b"")
            self.put(image_id, pieces, replaces=replaces, sha256=sha256, trash=trash)

    def admit(
        self, entry: Entry, header: Header, features: Features, *, replaces: str | None, trash: bool
    ) -> bool:
        """`add` for one keyless file, with whichever model the index has at that moment."""
        while True:
            embedder, searcher = self._present()
            vectors, tags = embedder(features), self.check(header)
            with suppress(ModelChangedError):
                return bool(self._add([entry], vectors, searcher.space, tags, replaces, trash))

    def add(
        self,
        entries: Sequence[Entry],
        vectors: np.ndarray,
        fingerprint: str,
        tags: Tags,
        *,
        trash: bool = False,
    ) -> int:
        """Adds unit vectors, replacing those with the same ids. Returns how many it replaced.

        `fingerprint` is that of the model which made them, and `tags` are those of their files.
        Stored files that give way are deleted, or go to the `trash`.
        """
        if fingerprint != self.fingerprint:
            raise EvitError(f"these vectors come from another model than {self.path}'s: make a new index")
        return self._add(entries, vectors, Space(fingerprint, self.dim), tags, None, trash)

    def _add(
        self,
        entries: Sequence[Entry],
        vectors: np.ndarray,
        space: Space,
        tags: Tags,
        replaces: str | None,
        trash: bool,
    ) -> int:
        check_vectors(vectors, len(entries), space.dim)
        replacements = {check_id(entry.id): entry for entry in entries}
        if len(replacements) < len(entries):
            raise EvitError("two of these vectors have the same id: give each its own")
        with self._replacing(replacements, replaces, trash) as (database, replaced):
            insert(database, entries, vectors, space, tags)
        return len(replaced)

    def add_sealed(self, entry: Entry, *, replaces: str | None = None, trash: bool = False) -> bool:
        """Adds a file that has no vector, and returns whether it replaced another. See `Index.put`."""
        had_vector = self.has_vector(check_id(entry.id))
        with self._replacing({entry.id: entry}, replaces, trash) as (database, replaced):
            database.insert_sealed(entry)
        if had_vector:
            self.erase_deleted()
        return bool(replaced)

    def erase_deleted(self) -> None:
        """Drops the copies of deleted vectors that the folder would otherwise keep for a while."""
        (self.path / SNAPSHOT).unlink(missing_ok=True)
        self._writer.empty_log()

    def link(self, images: int) -> bool:
        """Readies up to so many more images for re-ranking, and says whether any are left.

        Results never depend on this being called: a query finds the links that it lacks.
        """
        with suppress(ModelChangedError):
            return self._searcher.link(images)
        return True

    def tidy(self) -> None:
        """Readies FAISS, rebuilds it if the collection has outgrown it, and saves it if that pays.

        Results never depend on this being called, only speed. Searches go on during a rebuild.
        """
        if self._disk:
            self._disk.clear_up()
        with suppress(ModelChangedError):
            self._searcher.tidy()


class _Started(NamedTuple):
    header: Header
    features: Features | None
    name: str
    file: BinaryIO


class Upload:
    """`Index.put` for a caller that is handed the pieces: `feed` each, then `finish` or `close`.

    Each call may come from another thread.
    """

    def __init__(
        self, index: Index, image_id: str, *, replaces: str | None, sha256: str | None, trash: bool
    ) -> None:
        self._index, self._id = index, check_id(image_id)
        self._replaces, self._promised, self._trash = replaces, sha256, trash
        self._head, self._size, self._digest = bytearray(), 0, hashlib.sha256()
        self._started: _Started | None = None
        self._stack, self._lock = ExitStack(), Lock()

    def feed(self, piece: bytes) -> None:
        with self._lock:
            self._size += len(piece)
            self._digest.update(piece)
            if self._started:
                self._started.file.write(piece)
            else:
                self._head += piece
                if self._size >= HEADER_BYTES and self._size >= self._header().jpeg_length:
                    self._started = self._start()
            if self._started and self._size > self._started.header.file_length:
                check_length(self._started.header, self._size)

    def finish(self, piece: bytes = b"") -> bool:
        """Takes the last piece, commits, and returns whether the file replaced another."""
        self.feed(piece)
        with self._lock, self._stack:
            header, features, name, file = self._started or self._start()
            check_length(header, self._size)
            digest = self._digest.hexdigest()
            if self._promised and digest != self._promised:
                raise EvitError("damaged, for its SHA-256 is not the one expected: use a sound copy")
            self._index.open_disk().keep(name, file)
            entry = Entry(self._id, stored=name, sha256=digest).described(header)
            if features is None:
                return self._index.add_sealed(entry, replaces=self._replaces, trash=self._trash)
            return self._index.admit(entry, header, features, replaces=self._replaces, trash=self._trash)

    def close(self) -> None:
        """Drops the file, unless it was committed."""
        with self._lock:
            self._stack.close()

    def _header(self) -> Header:
        refuse_view(header := read_header(bytes(self._head[:HEADER_BYTES])))
        return header

    def _start(self) -> _Started:
        """Reads the JPEG part through, and only then writes."""
        header = self._header()
        check_markers(header, jpeg := bytes(self._head[: header.jpeg_length]))
        self._index.follow()
        features = None if header.is_sealed else self._index.features(jpeg)
        name, file = self._stack.enter_context(self._index.open_disk().new_file())
        file.write(self._head)
        self._head.clear()
        return _Started(header, features, name, file)


def _tags(database: Database) -> Tags:
    return Tags(**database.setting("tags")) if database.position().size else Tags()


def insert(
    database: Database, entries: Sequence[Entry], vectors: np.ndarray, space: Space, tags: Tags
) -> None:
    """Adds vectors in an open transaction, unless they could not be compared with the others."""
    check_space(database, space)
    check_quality(held := _tags(database), tags)
    if held == Tags():
        database.set("tags", vars(tags))
    database.insert(entries, vectors)


def check_vectors(vectors: np.ndarray, count: int, dim: int) -> None:
    if vectors.shape != (count, dim):
        raise EvitError(f"the index needs {dim} numbers for each id, not an array of {vectors.shape}")
    if not np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-2):
        raise EvitError("the index takes only finite vectors of unit length: check the model's weights")


def check_quality(held: Tags, tags: Tags) -> None:
    """Refuses to compare files of two qualities, whose code lengths differ whatever they show."""
    if held.quality is not None and tags.quality != held.quality:
        raise EvitError(
            f"the index holds files of quality {held.quality} and this has quality {tags.quality}: "
            f"encrypt with --quality {held.quality}"
        )


def check_folder(path: str | Path) -> None:
    """Refuses a place where no index can be written."""
    if re.match(r"(?i)(https?|gs|s3):/", str(path)):
        raise EvitError("an index is a local folder, not an address: name one, or send files with evit push")
    if Path(path).is_file():
        raise EvitError(f"{path} is a file, and an index is a folder: give a new name")
    check_writable(path)


def _create(path: Path, model: Model, dim: int) -> None:
    """Works in place, because the folder may be a mount point. The database appears last, and whole."""
    check_folder(path)
    names = {child.name for child in path.glob("*") if not child.name.startswith(PARTIAL_PREFIX)}
    if names - {"lost+found", ".DS_Store"} and not names & {_CREATING, DATABASE}:
        raise EvitError(f"{path} is not an index and holds other files: give a new or empty folder")
    path.mkdir(parents=True, exist_ok=True)
    with FileLock(path / _CREATING):
        if not (path / DATABASE).exists():
            try:
                keep_model(model, path / MODEL)
                replace_file(path / DATABASE, Database.serialised({"model": model.fingerprint, "dim": dim}))
            except OSError:
                shutil.rmtree(path / MODEL, ignore_errors=True)
                raise
    (path / _CREATING).unlink(missing_ok=True)


def keep_model(model: Model, folder: Path) -> None:
    """Saves what embedding needs of a model."""
    save_model(Model(model.config, model.variables, model.tags), folder)


def own_model(path: Path, fingerprint: str) -> Model:
    """The model of the index at `path`, whose database names that `fingerprint`."""
    if (staged := path / NEXT_MODELS / fingerprint).is_dir():
        # It goes away only once the other is whole.
        with suppress(EvitError, OSError):
            if (model := load_model(staged)).fingerprint == fingerprint:
                return model
    cure = f"mend the index with evit index {path} {path} --model MODEL, from a sound model"
    if not (path / MODEL / DESCRIPTION).exists():
        raise damaged(locate(path / MODEL), f"its {DESCRIPTION} is missing", cure)
    try:
        model = load_model(path / MODEL)
    except DamagedModelError as error:
        raise DamagedModelError(str(error).removesuffix(CURE) + cure) from error
    vars(model)["origin"] = model.origin and model.origin._replace(cure=cure)
    if model.fingerprint != fingerprint:
        raise EvitError(
            f"{path / MODEL} is not the model that made this index: put that one back, "
            f"or choose another with evit index {path} {path} --model MODEL"
        )
    return model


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
