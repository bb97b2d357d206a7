"""Moves an index to another model, in place, from the files that it has.

The new vectors gather in a table of their own, so a run that is killed changes nothing and can be resumed.
One commit then swaps them in. Every search and upload checks the model's name in its own transaction.
"""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from evit_base.errors import EvitError
from evit_base.outputs import check_writable, sync_folder
from evit_jax.jpeg.folder import DATABASE
from evit_jax.jpeg.header import read_cipher_jpeg, read_file_header, read_header
from evit_jax.jpeg.walker import read_features
from evit_jax.models.embedder import Embedder
from evit_jax.models.model import Model
from evit_jax.search.database import Database, Entry, Space
from evit_jax.search.index import (
    MODEL,
    NEXT_MODELS,
    Index,
    ModelSource,
    check_vectors,
    insert,
    keep_model,
    own_model,
    resolve_model,
)
from evit_jax.search.protocol import Tally, version_of
from evit_jax.search.sync import BadFiles
from input_pipeline.records import Features, Tags

_BATCH = 256
_CHANGING = ".evit-changing"


def change_model(index: str | Path, model: ModelSource = None, *, dim: int | None = None) -> Tally:
    """Embeds an index's files with another model, or at another width. A server may be running on it.

    A file that is lost or damaged is logged. It keeps its entry, and can be searched again once it has been
    repaired, or once this is run again with the file back in place.

    Args:
        model: A model, or what `load_model` takes. None is the index's own.
        dim: One of the model's sizes. None keeps the present one, or is a new model's full width.
    """
    check_writable(path := Path(index))
    with ExitStack() as stack:
        opened = stack.enter_context(Index(path))
        try:
            stack.enter_context(FileLock(path / _CHANGING, timeout=0))
        except Timeout:
            raise EvitError(f"another process is changing the model of {path}: wait for it to end") from None
        opened.follow()
        old = Space(opened.fingerprint, opened.dim)
        chosen = own_model(path, old.model) if model is None else resolve_model(model)
        new = Space(chosen.fingerprint, chosen.check_dim(dim))
        new = old if dim is None and new.model == old.model else new
        database = stack.enter_context(closing(Database(path / DATABASE)))
        work = _Reembedding(opened, database, chosen, new)
        with database.writing():
            database.prepare(None if new == old else new)
            waiting = database.waiting()
        unchanged = len(opened) if new == old else 0
        if new != old:
            work.switch()
            opened.erase_deleted()
        if model is not None or (path / NEXT_MODELS).exists():
            keep_model(chosen, path / MODEL)
            shutil.rmtree(path / NEXT_MODELS, ignore_errors=True)
        work.readmit(waiting)
        opened.follow()
        opened.tidy()
    return Tally(replaced=work.embedded, unchanged=unchanged, failed=work.failures.count)


class _Reembedding:
    def __init__(self, index: Index, database: Database, model: Model, space: Space) -> None:
        self._index, self._database, self._space = index, database, space
        self._embedder, self._check = Embedder(model, space.dim), cache(model.check_features)
        self.embedded, self.failures = 0, BadFiles()

    def switch(self) -> None:
        database, last = self._database, 0
        with database.reading():
            done, total = database.count_next(), database.position().size
        with tqdm(total=total, initial=done, unit="file", disable=None, leave=False) as progress:
            while True:
                with database.reading():
                    entries = database.unprepared(last, _BATCH)
                serials, vectors, _ = self._embed(entries)
                last = max(entries, default=last)
                progress.update(len(entries))
                with database.writing():
                    database.insert_next(serials, vectors)
                    if len(entries) == _BATCH:
                        continue
                    # Uploads now wait, so the few that came during the last batch are the last.
                    while entries := database.unprepared(last, _BATCH):
                        database.insert_next(*self._embed(entries)[:2])
                        last = max(entries)
                    self.embedded = database.count_next()
                    self.failures.finish(self.embedded > 0)
                    self._stage_model()
                    database.switch()
                    return

    def _stage_model(self) -> None:
        path = self._index.path
        if self._space.model != self._index.fingerprint:
            keep_model(self._embedder.model, path / NEXT_MODELS / self._space.model)
            sync_folder(path / NEXT_MODELS)
            sync_folder(path)

    def readmit(self, waiting: list[Entry]) -> None:
        """Gives vectors to the files that an earlier change could not read."""
        self.failures.release()
        for start in range(0, len(waiting), _BATCH):
            rows, vectors, tags = self._embed(dict(enumerate(waiting[start : start + _BATCH], start)))
            with self._database.writing() as database:
                for row, vector, its_tags in zip(rows, vectors, tags, strict=True):
                    if database.entry((entry := waiting[row]).id) == entry:
                        database.remove([entry.id])
                        insert(database, [entry], vector[None], self._space, its_tags)
                        self.embedded += 1

    def _embed(self, entries: Mapping[int, Entry]) -> tuple[list[int], np.ndarray, list[Tags]]:
        """The numbers, vectors and tags of those that can be read. A model that does not suit one raises."""
        numbers, features, tags = [], [], []
        for number, entry in entries.items():
            try:
                features.append(read_features(jpeg := self._jpeg(entry)))
            except EvitError as error:
                # Unless it was only replaced or deleted meanwhile.
                if self._index.entry(entry.id) == entry:
                    self.failures(entry.id, error)
                continue
            header = read_header(jpeg)
            numbers.append(number)
            tags.append(Tags(header.scheme, header.quality))
            self._check(tags[-1])
        vectors = np.empty((0, self._space.dim), np.float32)
        if features:
            vectors = self._embedder(Features(*map(np.stack, zip(*features, strict=True))))
        check_vectors(vectors, len(numbers), self._space.dim)
        return numbers, vectors, tags

    def _jpeg(self, entry: Entry) -> bytes:
        path = self._index.file_of(entry)
        if path and not entry.stored and not entry.sha256:
            # A cipher folder may hold the JPEG part alone.
            with suppress(EvitError, OSError):
                if version_of(read_header(jpeg := read_cipher_jpeg(path))) == entry.version:
                    return jpeg
        with self._index.open_entry(entry) as file:
            return file.read(read_file_header(file).jpeg_length)
