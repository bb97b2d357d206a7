"""Embeddings as the columns `id` and `embedding` of a Parquet file, with a checksum on each page."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from evit_base.atomic import atomic_file
from evit_base.guard import end_of
from evit_base.locations import local_copy
from evit_jax.errors import EvitError
from evit_jax.evaluation.formats import METADATA_KEY, Rows
from input_pipeline.tables import id_column

_COLUMNS = ["id", "embedding"]


def write(path: Path, batches: Iterable[Rows], dim: int, note: str) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema(
        [("id", pa.string()), ("embedding", pa.list_(pa.float32(), dim))], {METADATA_KEY: note}
    )
    rows = 0
    with (
        atomic_file(path) as file,
        pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        for ids, embeddings in batches:
            try:
                names = pa.array(ids, pa.string())
            except UnicodeEncodeError as error:
                raise EvitError(f"the id {error.object!r} is not UTF-8: rename it, or write .npz") from error
            vectors = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), dim)
            writer.write_table(pa.table([names, vectors], schema=schema))
            rows += len(ids)
    return rows


def read(path: Path) -> tuple[np.ndarray, np.ndarray, str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open(local_copy(path), "rb") as file:
        try:
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            note = (parquet.schema_arrow.metadata or {}).get(METADATA_KEY.encode(), b"{}").decode()
            if not {*_COLUMNS} <= {*parquet.schema_arrow.names}:
                raise EvitError(
                    f"{path} lacks the columns id and embedding, or is damaged: make them with evit embed"
                )
            table = parquet.read(_COLUMNS)
            # The footer has no checksum, but it counts the rows twice.
            if len(table) != parquet.metadata.num_rows:
                raise ValueError("rows are missing")
            ids = [
                cell.decode() if isinstance(cell, bytes) else str(cell) for cell in table["id"].to_pylist()
            ]
            return id_column(ids), np.stack(table["embedding"].to_numpy()), note
        except (OSError, pa.ArrowException) as error:
            # Arrow reports bytes that it cannot decode as an OSError with no number.
            raise (error if getattr(error, "errno", None) else ValueError(error)) from None


def is_ours(path: Path) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        try:
            schema = pq.read_schema(file)
            return schema.names == _COLUMNS and METADATA_KEY.encode() in (schema.metadata or {})
        except (OSError, ValueError, pa.ArrowException):
            return METADATA_KEY.encode() in end_of(path)
