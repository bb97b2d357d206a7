"""Arrays of labels or ids in which one long entry does not widen every row."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np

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
