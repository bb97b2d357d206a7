"""Embedding files: `.npz`, Parquet, or `.npy` with a text file of ids beside it.

Each format holds a note, a JSON object that says which model made the vectors. docs/embeddings.md is the
specification.
"""

import base64
import io
import json
import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from evit_base.errors import DataError, EvitError
from evit_base.locations import Location, bucket_path, local_copy, locate, staged_folder
from evit_base.outputs import atomic_file, check_output, end_of, start_of
from input_pipeline.shards import Parts, refuse_incomplete
from input_pipeline.tables import (
    HEADER_ERRORS,
    array_names,
    as_text,
    id_column,
    open_member,
    read_array,
    read_arrays,
    read_header,
    write_arrays,
    write_text,
)

FORMAT_VERSION = 1
METADATA_KEY = "evit_embeddings"
ROW_GROUP_ROWS = 4096
_MARK = METADATA_KEY.encode()


class Batch(NamedTuple):
    """Some rows to write. `marks` are from `Provenance.marks`, if the model has a record."""

    ids: Any
    embeddings: np.ndarray
    marks: np.ndarray | None = None


class Embeddings(NamedTuple):
    """`ids` are strings, `embeddings` is float32 [images, dim], and `metadata` is what the writer noted."""

    ids: np.ndarray
    embeddings: np.ndarray
    metadata: dict[str, Any]

    @property
    def marks(self) -> np.ndarray | None:
        """Each row's `Batch.marks`, unless there were none, or another program has changed the rows."""
        noted = self.metadata.get("trained_on")
        with suppress(TypeError, KeyError, ValueError, zlib.error):
            # An `.npy` that has lost its ids has kept its rows, or it would have no note.
            if noted and (
                "numbered" in self.metadata or noted["ids"] == zlib.crc32(_lines(self.ids.tolist()))
            ):
                packed = base64.b64decode(noted["marks"])
                marks = zlib.decompressobj().decompress(packed, len(self.ids))
                return np.frombuffer(marks, np.uint8, len(self.ids))
        return None


class _Contents(NamedTuple):
    """What a format writes. The `note` is whole once the `batches` are spent."""

    batches: Iterator[Batch]
    dim: int
    note: Callable[[], str]
    columns: Mapping[str, np.ndarray]


def file_format(path: Path) -> str:
    """The one of `SUFFIXES` that `path` ends in."""
    if path.suffix.lower() not in SUFFIXES:
        raise EvitError(f"{path}: an embeddings file's name must end in .npz, .npy or .parquet")
    return path.suffix.lower()


def check_embeddings_output(out: Location, inputs: Sequence[str | Path] = ()) -> None:
    """Refuses an output that cannot be written, or would replace anything but embeddings written here."""
    place = str(locate(out))
    path: Any = bucket_path(place) or Path(place)
    form = _FORMATS[file_format(path)]
    check_output(place, inputs, form.is_ours, "holds features or other data, not embeddings that evit marked")
    if form is _Npy:
        # Ids bear no mark, so they are ours if the vectors beside them are.
        check_output(
            str(ids_path(path)),
            inputs,
            lambda _: path.exists() and _Npy.is_ours(path),
            f"was not written with {path.name}",
        )


def write_embeddings(
    path: str | Path,
    ids: Sequence[str] | np.ndarray,
    embeddings: np.ndarray,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes embeddings that are all in memory, in the format that the name's ending asks for."""
    write_batches(path, [(ids, embeddings)], metadata)


def write_batches(
    path: str | Path,
    batches: Iterable[tuple],
    metadata: Mapping[str, Any] | None = None,
    columns: Mapping[str, np.ndarray] | None = None,
) -> int:
    """Writes each `Batch` as it comes, in flat memory, and returns the number of rows.

    The file appears only when all is written, and replaces only what `check_embeddings_output` allows.

    Args:
        columns: `label` and `split`, as text for every row. Only Parquet has room for them.
    """
    path, place = Path(path), locate(path)
    check_embeddings_output(place)
    remaining = (batch for batch in (_plain(Batch(*each)) for each in batches) if batch.ids)
    if (first := next(remaining, None)) is None:
        raise EvitError(f"no image was embedded, so {place} is not written: give a file that can be read")
    rows, of_ids, marks = 0, 0, bytearray()
    columns = columns if columns and file_format(path) == ".parquet" else {}

    def counted() -> Iterator[Batch]:
        nonlocal rows, of_ids
        for batch in chain([first], remaining):
            rows += len(batch.ids)
            if batch.marks is not None:
                of_ids = zlib.crc32(_lines(batch.ids), of_ids)
                marks.extend(batch.marks.tobytes())
            yield batch

    def note() -> str:
        noted = {
            name: value for name, value in (metadata or {}).items() if name not in ("columns", "numbered")
        }
        if columns:
            noted["columns"] = list(columns)
        if marks:
            noted["trained_on"] = {"ids": of_ids, "marks": base64.b64encode(zlib.compress(marks)).decode()}
        return json.dumps(noted | {"version": FORMAT_VERSION})

    contents = _Contents(counted(), first.embeddings.shape[1], note, columns)
    with staged_folder(place.parent) as folder:
        _FORMATS[file_format(path)].write(folder / path.name, contents)
    return rows


def read_embeddings(path: str | Path, *, keep_doubles: bool = False) -> Embeddings:
    """Reads a file of any of the three formats, whoever wrote it, and checks whatever checksums it has.

    An `.npy` with no ids beside it gets its row numbers as ids, and `numbered` in its metadata.
    With `keep_doubles`, float64 is not rounded to float32.
    """
    with _reading(path) as place:
        ids, embeddings, note = _FORMATS[file_format(place)].read(place)
        ids, metadata = as_text(ids), _metadata(place, note)
    if embeddings.ndim != 2 or embeddings.dtype.kind not in "fiu" or ids.shape != embeddings.shape[:1]:
        raise EvitError(
            f"{place} has ids of shape {ids.shape} and {embeddings.dtype} embeddings of shape "
            f"{embeddings.shape}: it needs one row of numbers for each id"
        )
    return Embeddings(
        ids, embeddings if keep_doubles and embeddings.itemsize > 4 else _single(embeddings), metadata
    )


def describe_embeddings(path: str | Path) -> tuple[dict[str, Any], int]:
    """A file's metadata and the size of its vectors, which are not read."""
    with _reading(path) as place:
        note, dim = _FORMATS[file_format(place)].describe(place)
        return _metadata(place, note), dim


def read_columns(path: str | Path) -> dict[str, list[str]]:
    """The `id`, `label` and `split` of a Parquet file's rows, as far as it has them. Others have none."""
    with _reading(path) as place:
        return _Parquet.columns(place) if file_format(place) == ".parquet" else {}


def ids_path(path: Path) -> Path:
    """Where the ids of an `.npy` file are, one a line: `photos.ids.txt` for `photos.npy`."""
    return path.with_suffix(".ids.txt")


@contextmanager
def _reading(path: str | Path) -> Iterator[Any]:
    place: Any = bucket_path(path) or Path(path)
    file_format(place)
    if not place.exists():
        refuse_incomplete(place, Parts(place.parent, place.name).found(), "embed")
    try:
        yield place
    except (EOFError, IndexError, zipfile.BadZipFile, zlib.error, *HEADER_ERRORS) as error:
        if isinstance(error, EvitError) and not (isinstance(error, DataError) and place.exists()):
            raise
        raise EvitError(
            f"{place} is cut, damaged, pickled or no {place.suffix} file: "
            "copy it again, or delete it and run evit embed"
        ) from error


def _metadata(path: Path, note: str) -> dict[str, Any]:
    metadata = dict(json.loads(note))
    if (version := int(metadata.get("version", FORMAT_VERSION))) > FORMAT_VERSION:
        raise EvitError(
            f"{path} has embeddings format {version}, newer than {FORMAT_VERSION}: upgrade evit-jax"
        )
    return metadata


def _single(embeddings: np.ndarray) -> np.ndarray:
    """To float32. A row that is too large or too small for that is scaled, and so keeps its direction."""
    if embeddings.dtype.kind == "f" and embeddings.itemsize > 4:
        peaks = np.maximum(embeddings.max(1, initial=0), -embeddings.min(1, initial=0))
        limits = np.finfo(np.float32)
        beyond = (peaks > limits.max) | (peaks < limits.tiny / limits.eps)
        if (beyond := beyond & np.isfinite(peaks) & (peaks > 0)).any():
            embeddings = embeddings / np.where(beyond, peaks, 1)[:, None]
    return embeddings.astype(np.float32, copy=False)


def _plain(batch: Batch) -> Batch:
    ids, embeddings = [str(image) for image in batch.ids], np.ascontiguousarray(batch.embeddings, "<f4")
    if embeddings.ndim != 2 or len(embeddings) != len(ids):
        raise EvitError(f"{len(ids)} ids need as many rows of embeddings, not shape {embeddings.shape}")
    return Batch(ids, embeddings, batch.marks)


def _lines(ids: list[str]) -> bytes:
    return ("\n".join(ids) + "\n").encode(errors="surrogateescape")


class _Npz:
    """The arrays `ids` and `embeddings`, and the note. A zip has a CRC-32 for each."""

    ARRAYS = frozenset({"ids", "embeddings", METADATA_KEY})

    @staticmethod
    def write(path: Path, contents: _Contents) -> None:
        # A member's header holds its shape and the longest id, which are known only at the end.
        # They wait beside the output, because the system's temporary folder is often in memory.
        with (
            atomic_file(path) as file,
            tempfile.TemporaryFile(dir=path.parent) as vectors,
            tempfile.TemporaryFile(dir=path.parent) as names,
        ):
            rows, longest = 0, 1
            for ids, embeddings, _ in contents.batches:
                vectors.write(embeddings.data)
                names.write(json.dumps(ids).encode() + b"\n")
                rows, longest = rows + len(ids), max(longest, *map(len, ids))
            vectors.seek(0)
            names.seek(0)
            with zipfile.ZipFile(file, "w") as archive:
                write_text(archive, "ids", map(json.loads, names), rows, longest)
                with open_member(archive, "embeddings", (rows, contents.dim), "<f4") as member:
                    shutil.copyfileobj(vectors, member)
                write_arrays(archive, {METADATA_KEY: np.array(contents.note())})

    @classmethod
    def read(cls, path: Path) -> tuple[np.ndarray, np.ndarray, str]:
        arrays = cls._arrays(path, cls.ARRAYS)
        return arrays["ids"], arrays["embeddings"], str(arrays.get(METADATA_KEY, "{}"))

    @classmethod
    def describe(cls, path: Path) -> tuple[str, int]:
        note = str(cls._arrays(path, {METADATA_KEY}).get(METADATA_KEY, "{}"))
        with zipfile.ZipFile(local_copy(path)) as archive, archive.open("embeddings.npy") as member:
            return note, read_header(member, 2**63)[0][1]

    @classmethod
    def is_ours(cls, path: Path) -> bool:
        try:
            return array_names(path) == cls.ARRAYS
        except DataError:
            # A cut file keeps its first member's name, and embedding again is how it is mended.
            return b"ids.npy" in start_of(path)[:64]

    @staticmethod
    def _arrays(path: Path, names: frozenset[str] | set[str]) -> dict[str, np.ndarray]:
        if not {"ids", "embeddings"} <= array_names(local := local_copy(path)):
            raise EvitError(f"{path} lacks the arrays ids and embeddings: make them with evit embed")
        return read_arrays(local, names)


class _Npy:
    """The vectors, then a tiny array with their CRC-32 and that of the ids, then the note as bytes.

    `np.load` stops after the first and `np.save` drops the rest, so a file that someone rewrites on purpose
    carries nothing stale.
    """

    # The first field holds the format's version.
    CHECKSUMS = np.dtype([(METADATA_KEY, "<u4"), ("embeddings", "<u4"), ("ids", "<u4")])

    @classmethod
    def write(cls, path: Path, contents: _Contents) -> None:
        # The vectors appear first: should the run be killed just then, their checksum disowns the old ids.
        with atomic_file(ids_path(path)) as names, atomic_file(path) as file:
            rows = of_vectors = of_ids = 0
            header = {"descr": "<f4", "fortran_order": False}
            np.lib.format.write_array_header_1_0(file, {**header, "shape": (rows, contents.dim)})
            for ids, embeddings, _ in contents.batches:
                if broken := [image for image in ids if "\n" in image or "\r" in image]:
                    raise EvitError(f"the id {broken[0]!r} has a line break: write .npz or .parquet instead")
                names.write(lines := _lines(ids))
                file.write(embeddings.data)
                of_vectors, of_ids = zlib.crc32(embeddings.data, of_vectors), zlib.crc32(lines, of_ids)
                rows += len(ids)
            np.save(last := io.BytesIO(), np.array((FORMAT_VERSION, of_vectors, of_ids), cls.CHECKSUMS))
            np.save(last, np.frombuffer(cls._with_checksum(contents.note().encode()), np.uint8))
            file.write(last.getvalue())
            # NumPy pads the header so that the first axis can grow in place.
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, {**header, "shape": (rows, contents.dim)})
            names.flush()

    @classmethod
    def read(cls, path: Path) -> tuple[np.ndarray, np.ndarray, str]:
        with open(local_copy(path), "rb") as file:
            embeddings = read_array(file, os.fstat(file.fileno()).st_size)
            checksums, note = cls._after_vectors(file)
        if checksums and (
            embeddings.dtype != "<f4" or zlib.crc32(np.ascontiguousarray(embeddings).data) != checksums[0]
        ):
            raise ValueError("the checksum differs")
        if not ids_path(path).exists():
            return np.arange(len(embeddings)), embeddings, json.dumps(json.loads(note) | {"numbered": True})
        ids = cls._ids(ids_path(path))
        if checksums and zlib.crc32(_lines(ids)) != checksums[1]:
            raise EvitError(
                f"{ids_path(path)} is damaged, or not the ids that were written with {path.name}: run evit "
                "embed again, or if you changed them, save the array again with np.save"
            )
        if embeddings.ndim == 2 and len(ids) != len(embeddings):
            raise EvitError(
                f"{ids_path(path)} has {len(ids):,} ids and {path.name} has {len(embeddings):,} rows: "
                "it needs one row of numbers for each id"
            )
        return id_column(ids), embeddings, note

    @classmethod
    def describe(cls, path: Path) -> tuple[str, int]:
        with open(local_copy(path), "rb") as file:
            shape, _, dtype = read_header(file, os.fstat(file.fileno()).st_size)
            file.seek(math.prod(shape) * dtype.itemsize, os.SEEK_CUR)
            return cls._after_vectors(file)[1], shape[1]

    @staticmethod
    def is_ours(path: Path) -> bool:
        return _MARK in end_of(path)

    @staticmethod
    def _with_checksum(note: bytes) -> bytes:
        return b"%b\n%b %08x" % (note, _MARK, zlib.crc32(note))

    @classmethod
    def _after_vectors(cls, file: IO[bytes]) -> tuple[list[int], str]:
        """The checksums and the note. Raises if no array follows, as when damage has shrunk the shape."""
        rest = io.BytesIO(data := file.read())
        if not data or read_header(rest, len(data))[::2] != ((), cls.CHECKSUMS):
            return [], "{}"
        version, *checksums = np.frombuffer(rest.read(cls.CHECKSUMS.itemsize), cls.CHECKSUMS).tolist()[0]
        if version > FORMAT_VERSION:
            return [], json.dumps({"version": version})
        if rest.tell() == len(data):
            return checksums, "{}"
        stored = read_array(rest, len(data)).tobytes()
        if cls._with_checksum(note := stored.rpartition(b"\n")[0]) != stored:
            raise ValueError("the note's checksum differs")
        return checksums, note.decode()

    @staticmethod
    def _ids(path: Path) -> list[str]:
        data = Path(local_copy(path)).read_bytes()
        with suppress(UnicodeError):
            text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
            if "\0" not in text:
                ids = text.split("\n")
                while ids and not ids[-1].strip():
                    ids.pop()
                return ids
        raise EvitError(f"{path} is damaged, or is not UTF-8 or UTF-16 text: save it as UTF-8")


class _Parquet:
    """The columns `id` and `embedding`, then perhaps `label` and `split`. Each page has a checksum."""

    @classmethod
    def write(cls, path: Path, contents: _Contents) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        types = {"id": pa.string(), "embedding": pa.list_(pa.float32(), contents.dim)}
        schema = pa.schema(
            types | dict.fromkeys(contents.columns, pa.string()), {METADATA_KEY: contents.note()}
        )
        with (
            atomic_file(path) as file,
            pq.ParquetWriter(
                file, schema, use_dictionary=[*contents.columns], write_page_checksum=True
            ) as writer,
        ):
            start = 0
            for ids, embeddings in cls._row_groups(contents.batches):
                try:
                    names = pa.array(ids, pa.string())
                except UnicodeEncodeError as error:
                    raise EvitError(
                        f"the id {error.object!r} is not UTF-8: rename it, or write .npz"
                    ) from error
                vectors = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), contents.dim)
                others = (
                    [cell or None for cell in column[start : start + len(ids)].tolist()]
                    for column in contents.columns.values()
                )
                writer.write_table(pa.table([names, vectors, *others], schema=schema))
                start += len(ids)
            # The schema's copy of the note was written before the rows' marks were known.
            writer.add_key_value_metadata({METADATA_KEY: contents.note()})

    @classmethod
    def read(cls, path: Path) -> tuple[np.ndarray, np.ndarray, str]:
        with cls._opened(path) as (parquet, note):
            ids, embeddings, row = cls._text(parquet, "id"), np.empty((0, 0), np.float32), 0
            # A batch at a time, or Arrow's copy of the vectors would double the memory.
            for batch in parquet.iter_batches(ROW_GROUP_ROWS, columns=["embedding"]):
                vectors = np.stack(batch["embedding"].to_numpy(zero_copy_only=False))
                if not row:
                    embeddings = np.empty((len(ids), *vectors.shape[1:]), vectors.dtype)
                if vectors.shape[1:] != embeddings.shape[1:]:
                    raise ValueError("the vectors differ in size")
                embeddings[row : (row := row + len(vectors))] = vectors
            # The footer has no checksum, but it counts the rows twice.
            if not 0 < row == len(ids) == parquet.metadata.num_rows:
                raise ValueError("rows are missing")
            return id_column(ids), embeddings, note

    @classmethod
    def describe(cls, path: Path) -> tuple[str, int]:
        with cls._opened(path) as (parquet, note):
            return note, len(parquet.read_row_group(0, ["embedding"])["embedding"][0])

    @classmethod
    def columns(cls, path: Path) -> dict[str, list[str]]:
        with cls._opened(path) as (parquet, _):
            # Another program's words for labels and splits need the checks that a label file gets.
            names = parquet.schema_arrow.names if cls.is_ours(path) else ()
            return {name: cls._text(parquet, name) for name in names if name != "embedding"}

    @classmethod
    def is_ours(cls, path: Path) -> bool:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with path.open("rb") as file:
            try:
                metadata = pq.read_metadata(file)
                names = metadata.schema.to_arrow_schema().names
                note = (metadata.metadata or {}).get(_MARK, b"")
                # A column that someone has added must not be lost.
                return bool(note) and names == ["id", "embedding", *json.loads(note).get("columns", ())]
            except (OSError, ValueError, pa.ArrowException):
                return _MARK in end_of(path)

    @classmethod
    @contextmanager
    def _opened(cls, path: Path) -> Iterator[tuple[Any, str]]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        with open(local_copy(path), "rb") as file:
            try:
                parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
                if not {"id", "embedding"} <= {*parquet.schema_arrow.names}:
                    raise EvitError(
                        f"{path} lacks the columns id and embedding, or is damaged: make them with evit embed"
                    )
                yield parquet, (parquet.metadata.metadata or {}).get(_MARK, b"{}").decode()
            except (OSError, KeyError, pa.ArrowException) as error:
                # Arrow reports bytes that it cannot decode as an OSError with no number.
                raise (error if getattr(error, "errno", None) else ValueError(error)) from None

    @staticmethod
    def _text(parquet: Any, name: str) -> list[str]:
        cells = parquet.read([name])[name].to_pylist()
        return [
            cell.decode() if isinstance(cell, bytes) else "" if cell is None else str(cell) for cell in cells
        ]

    @staticmethod
    def _row_groups(batches: Iterable[Batch]) -> Iterator[tuple[list[str], np.ndarray]]:
        """Joins small batches: a Parquet writer keeps a record of every row group in memory."""
        ids: list[str] = []
        parts: list[np.ndarray] = []
        for batch in batches:
            ids.extend(batch.ids)
            parts.append(batch.embeddings)
            if len(ids) >= ROW_GROUP_ROWS:
                yield ids, np.concatenate(parts)
                ids, parts = [], []
        if ids:
            yield ids, np.concatenate(parts)


_FORMATS: dict[str, Any] = {".npz": _Npz, ".npy": _Npy, ".parquet": _Parquet}
SUFFIXES = tuple(_FORMATS)
