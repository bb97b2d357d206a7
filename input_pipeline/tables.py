"""Named columns on disk: in CSV files, and as the arrays of `.npz` files.

A CSV file is read as spreadsheets save it, and written so that they open it safely. An `.npz` is read without
copying its large members, and written piece by piece. In an array, one long entry does not widen every row.
"""

import csv
import errno
import hashlib
import io
import itertools
import json
import lzma
import math
import mmap
import re
import struct
import unicodedata
import zipfile
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from evit_base.errors import DataError
from evit_base.locations import Location, local_copy, locate

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50
_MAX_LINE = 1 << 20
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Text that already starts with apostrophes gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")

Required = Sequence[str | tuple[str, ...]]
#: The line on which a row ends, and its cells.
Row = tuple[int, list[str]]


class Table(NamedTuple):
    """Cells by lower-cased column name, and the line of the file on which each row ends."""

    columns: dict[str, list[str]]
    lines: Sequence[int]


@contextmanager
def open_table(
    path: Location, required: Required, content: bytes | None = None
) -> Iterator[tuple[list[str], Iterator[Row]]]:
    """The column names and the rows of a UTF-8 or UTF-16 file, which is read once and may be a pipe.

    The header is the first line that names all of `required`, and one of each tuple in it.
    `content` is the file's, if it has been read already.
    """
    with locate(path).open("rb") if content is None else io.BytesIO(content) as file:
        # A buffer of our own waits for the first bytes of a pipe, however they trickle in.
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        start = buffered.peek(4)[:4]
        if start in _WORKBOOK_SIGNATURES:
            raise DataError(f"{path} is a workbook or an archive: save it as CSV UTF-8")
        lines = _lines(path, io.TextIOWrapper(buffered, json.detect_encoding(start), newline=""))
        names, separator, header_line = _find_header(path, lines, required)
        for name in names:
            if name and names.count(name) > 1:
                raise DataError(f"{path} has two columns named {name!r}: rename or remove one")
        yield list(filter(None, names)), _rows(path, lines, names, separator, header_line)


def parse_table(path: Location, required: Required, content: bytes | None = None) -> Table:
    """All that `open_table` reads, by column."""
    with open_table(path, required, content) as (names, rows):
        lines, cells = array("L"), list[str]()
        for line, row in rows:
            lines.append(line)
            cells += row
    return Table({name: cells[place :: len(names)] for place, name in enumerate(names)}, lines)


def read_table(path: Location, required: Required) -> dict[str, list[str]]:
    """The cells of a CSV file by lower-cased column name, trimmed, without its empty rows."""
    return parse_table(path, required).columns


def with_column(path: Location, content: bytes, table: Table, name: str, cells: Sequence[str]) -> bytes:
    """The `content` that `table` was parsed from, with one more column and otherwise just as it was."""
    encoding = json.detect_encoding(content[:4])
    lines = list(io.StringIO(content.decode(encoding), newline=""))
    _, separator, header_line = _find_header(path, lines, list(table.columns))
    reader = csv.reader(lines[header_line - 1 :], delimiter=separator, skipinitialspace=True)
    widths = dict((header_line - 1 + reader.line_num, len(row)) for row in reader if any(map(_clean, row)))
    added, widest = dict(zip(table.lines, cells, strict=True)), max(widths.values())
    for line, width in widths.items():
        text = lines[line - 1].rstrip("\r\n")
        # A line that is no row of the table is its header, which joined files repeat.
        cell = separator * (widest - width + 1) + added.get(line, name)
        lines[line - 1] = text + cell + lines[line - 1][len(text) :]
    return "".join(lines).encode(encoding)


def write_table(file: IO[str] | IO[bytes], columns: Mapping[str, Iterable[object]]) -> None:
    """Writes `columns` as CSV to a text file, or as UTF-8 to a binary one.

    Text that a spreadsheet would run as a formula gets an apostrophe before it, which `read_table` removes.
    """
    write_rows(file, itertools.chain([tuple(columns)], zip(*columns.values(), strict=True)))


def write_rows(file: IO[str] | IO[bytes], rows: Iterable[Iterable[object]]) -> None:
    """`write_table`, a row at a time. The first is the header."""
    line = io.StringIO()
    # The writer quotes only those line breaks that its terminator holds.
    writer = csv.writer(line, lineterminator="\r\n")
    binary = isinstance(file, io.BufferedIOBase | io.RawIOBase)
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row
        )
        text = line.getvalue()[:-2] + "\n"
        file.write(text.encode(errors="backslashreplace") if binary else text)  # type: ignore[arg-type]
        line.seek(0)
        line.truncate()


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b\0")
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _find_header(path: Location, lines: Iterable[str], required: Required) -> tuple[list[str], str, int]:
    """The column names, the separator and the header's line number."""
    choices = [(entry,) if isinstance(entry, str) else entry for entry in required]

    def lacking(names: list[str]) -> list[tuple[str, ...]]:
        return [choice for choice in choices if not {*choice} & {*names}]

    nearest: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):
        for separator in _SEPARATORS:
            cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
            names = [_clean(cell).lower() for cell in next(cells, [])]
            if not lacking(names):
                return names, separator, number
            if any(names) and (not nearest or len(lacking(names)) < len(lacking(nearest))):
                nearest = names
    wanted = ",".join(choice[0] for choice in choices)
    if not nearest:
        raise DataError(f"{path} is empty: it needs the header {wanted} and a row for each file")
    missing = " or ".join(repr(name) for choice in lacking(nearest) for name in choice)
    raise DataError(
        f"{path} has no column {missing}: its header must name {wanted}, but reads {','.join(nearest)[:80]!r}"
    )


def _lines(path: Location, text: IO[str]) -> Iterator[str]:
    try:
        yield from iter(lambda: text.readline(_MAX_LINE), "")
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 or UTF-16 text: save it as CSV UTF-8") from None


def _rows(
    path: Location, lines: Iterable[str], names: list[str], separator: str, header_line: int
) -> Iterator[Row]:
    # Labels and splits repeat, so one string serves all the cells that hold it.
    repeated: dict[str, str] = {}
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line, width, are_named = header_line, len(names), all(names)
    try:
        for row in reader:
            line = header_line + reader.line_num
            cells = [repeated.get(cell) or _clean(cell) for cell in row]
            if not any(cells) or (cells[0].lower() == names[0] and [*map(str.lower, cells)] == names):
                continue
            if len(cells) > width and any(cells[width:]):
                raise DataError(
                    f"{path}, line {line}: more cells than the header has; "
                    f"put quotes around text that holds {separator!r}"
                )
            if len(repeated) < 1 << 14:
                repeated.update(zip(row, cells, strict=True))
            if len(cells) != width or not are_named:
                cells = [cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name]
            yield line, cells
    except csv.Error as error:
        raise DataError(f"{path}, line {line + 1}: {error}; check the quotes there") from None


# NumPy's plain strings take four bytes for each character of the longest, in every row.
WIDEST = 128
_SMALL_BYTES = 32 << 20


def text_column(cells: Sequence[str]) -> np.ndarray:
    """Plain strings, which `np.save` takes, or strings of their own lengths if any is over `WIDEST`."""
    if max(map(len, cells), default=0) <= WIDEST:
        return np.array(cells, str)
    try:
        return np.array(cells, np.dtypes.StringDType())
    except UnicodeEncodeError:
        # The name of a file need not be UTF-8.
        return np.array(cells, object)


def id_column(cells: Sequence[str]) -> np.ndarray:
    """`text_column` for a column whose rows are never repeated, so that a small one can stay plain."""
    wasteful = is_wasteful(len(cells), max(map(len, cells), default=0))
    return text_column(cells) if wasteful else np.array(cells, str)


def is_wasteful(rows: int, longest: int) -> bool:
    """Whether so many plain strings would be both wide and large."""
    return longest > WIDEST and 4 * rows * longest > _SMALL_BYTES


def is_unpadded(column: np.ndarray) -> bool:
    return column.dtype.kind in "TO"


def as_text(column: np.ndarray) -> np.ndarray:
    """Numbers or UTF-8 bytes as strings. Strings stay as they are."""
    if column.dtype.kind == "S":
        return np.strings.decode(column, "utf-8")
    return column if is_unpadded(column) else column.astype(str, copy=False)


def join_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, which would pad them all to the widest."""
    if all(column.dtype.kind == "U" and column.itemsize <= 4 * WIDEST for column in columns):
        return np.concatenate(columns)
    return id_column([str(cell) for column in columns for cell in column.tolist()])


def pack_labels(labels: Sequence[str]) -> dict[str, np.ndarray]:
    """The arrays to store: `labels`, with a stand-in for each long one, and then also `long_labels`."""
    stand_ins = {label: _stand_in(label) for label in dict.fromkeys(labels) if len(label) > WIDEST}
    arrays = {"labels": np.array([stand_ins.get(label, label) for label in labels], str)}
    if stand_ins:
        text = json.dumps({short: label for label, short in stand_ins.items()})
        arrays["long_labels"] = np.frombuffer(text.encode(), np.uint8)
    return arrays


def unpack_labels(labels: np.ndarray, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """The stored `labels`, with the long ones in `arrays` put back."""
    if "long_labels" not in arrays:
        return labels
    long = dict(json.loads(arrays["long_labels"].tobytes()))
    return text_column([long.get(label, label) for label in labels.tolist()])


def _stand_in(label: str) -> str:
    return hashlib.blake2b(label.encode(errors="surrogatepass"), digest_size=16).hexdigest()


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
    for name, column in arrays.items():
        if is_unpadded(column):
            cells = list(map(str, column))
            write_text(archive, name, [cells], len(cells), max(map(len, cells), default=0))
            continue
        with open_member(archive, name, column.shape, column.dtype.str) as member:
            member.write(np.ascontiguousarray(column).reshape(-1).view(np.uint8).data)
