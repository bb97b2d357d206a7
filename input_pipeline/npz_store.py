"""Features in memory, or in one `.npz` file. Needs only NumPy."""

import zipfile
from functools import cached_property

import numpy as np

from evit_base.atomic import atomic_file
from evit_base.errors import DataError
from evit_base.locations import Location
from input_pipeline import catalogues
from input_pipeline.archives import drop_pages, read_arrays, write_arrays
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS, Catalogue, Features, FeatureStore, Tags

SMALL_MEMBERS = ("format_version", "ids", "labels", "long_labels", "splits", "photos", "scheme", "quality")


class ArrayStore(FeatureStore):
    """A `FeatureStore` over arrays, which may be mapped from a file."""

    def __init__(self, catalogue: Catalogue, features: Features, tags: Tags) -> None:
        self.catalogue, self.features, self.tags = catalogue, features, tags

    @cached_property
    def fingerprint(self) -> str:
        return catalogues.fingerprint(self.catalogue, self.tags, catalogues.row_checksums(self.features))

    def read(self, rows: np.ndarray) -> Features:
        rows = np.asarray(rows, np.int64)
        features = Features(
            self.features.lengths[rows], self.features.huffman[rows].astype(np.int32, copy=False)
        )
        self.release()
        return features

    def release(self) -> None:
        """Keeps the memory of a pass over a mapped file flat. The rows can still be read."""
        for array in self.features:
            drop_pages(array)


def read_npz(path: Location) -> ArrayStore:
    """Opens a features file. A bare one, of `lengths` and `huffman` alone, has empty tags."""
    arrays = read_arrays(path, SMALL_MEMBERS, mapped=Features._fields)
    try:
        catalogues.check_version(path, arrays)
        lengths = _checked(path, arrays, "lengths", (BLOCKS, LENGTHS), np.uint8)
        huffman = _checked(path, arrays, "huffman", (HUFFMAN,), np.int32)
        if len(lengths) != len(huffman):
            raise DataError(f"{path} has lengths for {len(lengths)} images and huffman for {len(huffman)}")
        catalogue, tags = catalogues.from_arrays(path, arrays, len(lengths))
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"{path} is not a features file ({error}): make one with evit extract") from None
    return ArrayStore(catalogue, Features(lengths, huffman), tags)


def write_npz(path: Location, catalogue: Catalogue, features: Features, tags: Tags) -> None:
    """Writes a features file, uncompressed so that it can be mapped."""
    arrays = {
        "lengths": np.asarray(features.lengths, np.uint8),
        "huffman": np.asarray(features.huffman, "<i4"),
        **catalogues.to_arrays(catalogue, tags),
    }
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        write_arrays(archive, arrays)


def _checked(
    path: Location, arrays: dict[str, np.ndarray], name: str, shape: tuple[int, ...], dtype: type[np.integer]
) -> np.ndarray:
    if name not in arrays:
        raise DataError(
            f"{path} has no array {name!r}, so it is not a features file: make one with evit extract"
        )
    array = arrays[name]
    if array.shape[1:] != shape:
        raise DataError(
            f"{path}: {name} has shape {list(array.shape)}; it must be [N, {str(list(shape))[1:]}"
        )
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if not np.array_equal(converted, array) or (converted < 0).any():
        raise DataError(
            f"{path}: {name} must hold whole numbers from 0 to {np.iinfo(dtype).max}, and does not"
        )
    return converted
