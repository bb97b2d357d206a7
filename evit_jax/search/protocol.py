"""What the server and its clients agree on, in a module that is quick to import."""

import ipaddress
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evit_jax.errors import EvitError
from evit_jax.jpeg.header import Header, check_length, read_file_header

API_VERSION = 1
MAX_K = 1000
MAX_BATCH = 1000
# Of a version's 16. Two random ones have so many in common once in 36 billion times.
_ALIKE_BYTES = 6


class ConflictError(EvitError):
    """What was to be replaced is no longer what is in place."""


class Hit(NamedTuple):
    """An image's id, and the cosine between its embedding and the query's, or its re-ranked score."""

    id: str
    score: float


def check_k(k: int) -> None:
    if k < 1:
        raise EvitError(f"-k is the number of results, so it cannot be {k}: give 1 or more")


def unit_query(vector: np.ndarray, dim: int) -> np.ndarray:
    """`vector` as float32. Raises unless it has `dim` numbers and unit length."""
    query = np.ascontiguousarray(vector, np.float32)
    if query.shape != (dim,) or not abs(float(query @ query) - 1) < 0.02:
        raise EvitError(f"a query must be a unit vector of {dim} finite numbers")
    return query


class FileState(NamedTuple):
    """What a server holds under an id. Only an old entry whose file is lost has no `size` or `key`.

    Attributes:
        sha256: Recorded on arrival; None if it never was.
        search_only: Whether the file holds a rendition and no original.
        key: The fingerprint of the owner's key, in hex.
        found: The SHA-256 of the bytes now, or None if they were not read. It is "" if the file is lost,
            cannot be read, or has another header or length than it arrived with.
        stored: False if the index only notes where the file is, in a folder on the same machine.
    """

    id: str
    version: str
    size: int | None
    sha256: str | None
    search_only: bool | None
    key: str | None
    found: str | None = None
    stored: bool = True


class Trashed(NamedTuple):
    """A file in a server's trash. It was that of `id` until `time`, which is ISO 8601, in UTC."""

    name: str
    id: str
    version: str
    size: int | None
    sha256: str | None
    key: str | None
    time: str


def version_of(header: Header) -> str:
    """Tells two cipher files apart without reading them: the nonce is a hash of all that one holds."""
    return header.nonce[:16].hex()


def is_garbled(version: str, other: str) -> bool:
    """Whether two versions differ as damage would make them: hashes of other files share hardly a byte."""
    pairs = ((version[at : at + 2], other[at : at + 2]) for at in range(0, len(version), 2))
    return version != other and sum(ours == theirs for ours, theirs in pairs) >= _ALIKE_BYTES


def peek(path: Path, *, whole: bool = True) -> Header:
    """A cipher file's header. Unless `whole`, a keyless file may be its JPEG part alone."""
    with path.open("rb", buffering=0) as file:
        header, size = read_file_header(file), os.fstat(file.fileno()).st_size
    if whole or header.is_sealed or size != header.jpeg_length:
        check_length(header, size)
    return header


def refuse_view(header: Header) -> None:
    if header.is_view:
        raise EvitError("a training view, which never enters an index: give its photo's cipher file")


def is_loopback(host: str) -> bool:
    """Whether only this machine can be meant. No name is looked up: its answer could change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
