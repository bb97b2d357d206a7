"""Takes one cipher file into an index, piece by piece."""

import hashlib
from contextlib import ExitStack
from threading import Lock
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import check_id
from evit_jax.jpeg.header import HEADER_BYTES, Header, check_length, check_markers, read_header
from evit_jax.search.file_tables import Entry
from evit_jax.search.protocol import refuse_view
from input_pipeline.records import Features

if TYPE_CHECKING:
    from evit_jax.search.index import Index


class _Begun(NamedTuple):
    header: Header
    features: Features | None
    name: str
    file: BinaryIO


class Arrival:
    """`Index.put` for a caller that is handed the pieces: `feed` each, then `finish` or `close`.

    Each call may come from another thread.
    """

    def __init__(
        self, index: "Index", image_id: str, *, replaces: str | None, sha256: str | None, trash: bool
    ) -> None:
        self._index, self._id = index, check_id(image_id)
        self._replaces, self._promised, self._trash = replaces, sha256, trash
        self._head, self._size, self._digest = bytearray(), 0, hashlib.sha256()
        self._begun: _Begun | None = None
        self._stack, self._turn = ExitStack(), Lock()

    def feed(self, piece: bytes) -> None:
        with self._turn:
            self._size += len(piece)
            self._digest.update(piece)
            if self._begun:
                self._begun.file.write(piece)
            else:
                self._head += piece
                if self._size >= HEADER_BYTES and self._size >= self._header().jpeg_length:
                    self._begun = self._begin()
            if self._begun and self._size > self._begun.header.file_length:
                check_length(self._begun.header, self._size)

    def finish(self, piece: bytes = b"") -> bool:
        """Takes the last piece, commits, and returns whether the file replaced another."""
        self.feed(piece)
        with self._turn, self._stack:
            header, features, name, file = self._begun or self._begin()
            check_length(header, self._size)
            digest = self._digest.hexdigest()
            if self._promised and digest != self._promised:
                raise EvitError("damaged, for its SHA-256 is not the one expected: use a sound copy")
            self._index.open_store().keep(name, file)
            entry = Entry(self._id, stored=name, sha256=digest).described(header)
            if features is None:
                return self._index.add_sealed(entry, replaces=self._replaces, trash=self._trash)
            return self._index.admit(entry, header, features, replaces=self._replaces, trash=self._trash)

    def close(self) -> None:
        """Drops the file, unless it was committed."""
        with self._turn:
            self._stack.close()

    def _header(self) -> Header:
        refuse_view(header := read_header(bytes(self._head[:HEADER_BYTES])))
        return header

    def _begin(self) -> _Begun:
        """Reads the JPEG part through, and only then writes."""
        header = self._header()
        check_markers(header, jpeg := bytes(self._head[: header.jpeg_length]))
        self._index.follow()
        features = None if header.is_sealed else self._index.features(jpeg)
        name, file = self._stack.enter_context(self._index.open_store().arrival())
        file.write(self._head)
        self._head.clear()
        return _Begun(header, features, name, file)
