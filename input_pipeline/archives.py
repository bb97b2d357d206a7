"""Reads `.npz` files without copying their large members, and writes members piece by piece."""

import errno
import lzma
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from evit_base.errors import DataError
from evit_base.locations import Location, local_copy, locate
from input_pipeline.tables import as_text, is_unpadded, is_wasteful, text_column

#: What NumPy raises for a header that makes no sense.
HEADER_ERRORS = ValueError, TypeError, SyntaxError, TokenError, OverflowError

# Of a zip member's local header, only the lengths of the name and the extra field are needed.
_LOCAL_HEADER = struct.Struct("<26xHH")
_DIRECTORY_ENTRY = b"PK\x01\x02"
# RuntimeError is for a member that seems encrypted, or compressed in an unknown way. A seek to before
# the start is ValueError in a bucket, and EINVAL on a disk.
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError
_PIECE_BYTES = 1 << 18


def read_arrays(
    path: Location, names: Collection[str], mapped: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Those of `names` and `mapped` that the file has, each checked against the CRC-32 that a zip keeps.

    Uncompressed members in `mapped` are mapped read-only, so processes share one copy in memory.
    """
    arrays = {}
    local = local_copy(path) if mapped else path
    with locate(local).open("rb") as file, _opened(local, file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            # Opening compares the two copies of a name, lest damage to one pass for an absent array.
            with archive.open(member) as stream:
                try:
                    if name in mapped and member.compress_type == zipfile.ZIP_STORED:
                        _read_to_end(stream)
                        arrays[name] = _map(file, member)
                    elif name in names or name in mapped:
                        arrays[name] = read_array(stream, member.file_size)
                        _read_to_end(stream)
                except HEADER_ERRORS as error:
                    _read_to_end(stream)
                    raise DataError(
                        f"{path}: {name} is not a plain array ({error}); save it as numbers or str"
                    ) from None
    return arrays


def array_names(path: Location) -> set[str]:
    """The arrays that a file holds. Raises as `read_arrays` does, but reads none."""
    with locate(path).open("rb") as file, _opened(path, file) as archive:
        for member in archive.infolist():
            archive.open(member).close()
        return {name.removesuffix(".npy") for name in archive.namelist()}


@contextmanager
def _opened(path: Location, file: IO[bytes]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            # A wrong length in the directory swallows the entries after it.
            if any(_DIRECTORY_ENTRY in member.extra + member.comment for member in archive.infolist()):
                raise zipfile.BadZipFile
            yield archive
    except DataError:
        raise
    except (*_ZIP_ERRORS, OverflowError, OSError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise DataError(
            f"{path} is cut short, damaged or not an .npz file: copy it again, or make it anew"
        ) from None


def _read_to_end(stream: IO[bytes]) -> None:
    """That is where `zipfile` checks a member."""
    while stream.read(_PIECE_BYTES):
        pass


def read_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, Fortran order and type of the array that starts here and may take `size` bytes."""
    start = file.tell()
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    if file.tell() - start + math.prod(shape) * dtype.itemsize > size:
        raise EOFError
    return shape, fortran, dtype


def read_array(file: IO[bytes], size: int) -> np.ndarray:
    """The array that starts here. No header makes it ask for over `size` bytes, and wide text is unpadded."""
    start = file.tell()
    shape, _, dtype = read_header(file, size)
    if dtype.kind in "US" and len(shape) == 1 and is_wasteful(shape[0], _characters(dtype)):
        step = max(_PIECE_BYTES // dtype.itemsize, 1)
        pieces = (file.read(min(step, shape[0] - row) * dtype.itemsize) for row in range(0, shape[0], step))
        return text_column(
            [cell for piece in pieces for cell in as_text(np.frombuffer(piece, dtype)).tolist()]
        )
    file.seek(start)
    return npy.read_array(file, allow_pickle=False)


def _characters(dtype: np.dtype) -> int:
    return dtype.itemsize // (4 if dtype.kind == "U" else 1)


def _map(file: IO[bytes], member: zipfile.ZipInfo) -> np.ndarray:
    file.seek(member.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
    shape, fortran, dtype = read_header(file, member.file_size)
    if not math.prod(shape) * dtype.itemsize:
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C"))


def drop_pages(array: np.ndarray) -> None:
    """If `array` is mapped, stops counting what has been read of it as this process's memory."""
    if isinstance(array.base, np.memmap) and isinstance(array.base.base, mmap.mmap):
        array.base.base.madvise(mmap.MADV_DONTNEED)


def open_member(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: str, compress: bool = False
) -> IO[bytes]:
    """Starts an array in `archive`. The caller writes its bytes, in C order, and closes it."""
    info = zipfile.ZipInfo(f"{name}.npy")
    info.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    member = archive.open(info, "w", force_zip64=True)
    npy.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member


def write_text(
    archive: zipfile.ZipFile, name: str, runs: Iterable[np.ndarray | list[str]], rows: int, longest: int
) -> None:
    """Adds plain strings, which `np.load` reads, from `runs` of them. Wasteful padding is compressed away."""
    dtype, step = f"<U{max(longest, 1)}", _PIECE_BYTES // (4 * longest + 4) + 1
    with open_member(archive, name, (rows,), dtype, is_wasteful(rows, longest)) as member:
        for run in runs:
            for start in range(0, len(run), step):
                member.write(np.array(run[start : start + step], dtype).tobytes())


def write_arrays(archive: zipfile.ZipFile, arrays: Mapping[str, np.ndarray]) -> None:
    """Adds whole arrays to `archive`. It holds no times, so equal arrays give equal files."""
    for name, array in arrays.items():
        if is_unpadded(array):
            cells = list(map(str, array))
            write_text(archive, name, [cells], len(cells), max(map(len, cells), default=0))
            continue
        with open_member(archive, name, array.shape, array.dtype.str) as member:
            member.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
