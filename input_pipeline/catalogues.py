"""A store's catalogue and tags as named arrays, which is how both kinds of store keep them."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from evit_base.errors import DataError
from evit_base.locations import Location
from input_pipeline.records import Catalogue, Features, Tags
from input_pipeline.split_words import ADVICE, SPLITS
from input_pipeline.text_columns import as_text, join_columns, pack_labels, unpack_labels

FORMAT_VERSION = 1
_EMPTY = Catalogue(np.array([], str), None, None, np.array([], np.int64)), Tags()


def tag_arrays(tags: Tags) -> dict[str, np.ndarray]:
    """The format's version, and the tags that are known."""
    values = {"format_version": FORMAT_VERSION, **vars(tags)}
    return {name: np.asarray(value) for name, value in values.items() if value is not None}


def to_arrays(catalogue: Catalogue, tags: Tags) -> dict[str, np.ndarray]:
    """What is unknown or absent is left out."""
    arrays = {name: np.asarray(value) for name, value in vars(catalogue).items() if value is not None}
    for name in {"ids", "splits"} & set(arrays):
        arrays[name] = as_text(arrays[name])
    if "labels" in arrays:
        arrays |= pack_labels(list(map(str, arrays["labels"])))
    return {**tag_arrays(tags), **arrays}


def check_version(path: Location, arrays: Mapping[str, np.ndarray]) -> None:
    """Refuses a store written by a later release."""
    if (version := int(arrays.get("format_version", FORMAT_VERSION))) > FORMAT_VERSION:
        raise DataError(
            f"{path} has features format {version}; this release reads {FORMAT_VERSION}: upgrade evit-jax"
        )


def from_arrays(path: Location, arrays: Mapping[str, np.ndarray], count: int) -> tuple[Catalogue, Tags]:
    """Checks `arrays` against `count` rows. Where there are no ids, row numbers stand in."""
    columns = {name: arrays[name] for name in ("ids", "labels", "splits", "photos") if name in arrays}
    for name, column in columns.items():
        if column.shape != (count,):
            raise DataError(
                f"{path}: {name} has shape {list(column.shape)} for {count} images; give one for each"
            )
    rows = np.arange(count)
    photos = np.array(columns.pop("photos", rows))
    if photos.dtype.kind not in "iu" or not np.isin(photos, rows[photos == rows]).all():
        raise DataError(f"{path}: photos must give the row of a photo for each image; extract it again")
    text = {name: as_text(column) for name, column in columns.items()}
    if "splits" in text and len(unknown := np.setdiff1d(text["splits"], (*SPLITS, ""))):
        raise DataError(f"{path}: {str(unknown[0])[:80]!r} is not a split; {ADVICE}")
    if "labels" in text:
        text["labels"] = unpack_labels(text["labels"], arrays)
    ids = text["ids"] if "ids" in text else np.array([str(row) for row in range(count)], str)
    return Catalogue(ids, text.get("labels"), text.get("splits"), photos.astype(np.int64)), tags_in(arrays)


def tags_in(arrays: Mapping[str, np.ndarray]) -> Tags:
    return Tags(
        str(arrays["scheme"]) if "scheme" in arrays else None,
        int(arrays["quality"]) if "quality" in arrays else None,
    )


def common_tags(path: Location, tags: Sequence[Tags]) -> Tags:
    """Refuses shards that were made in different ways. `tags` are of those that hold any row."""
    if not tags:
        raise DataError(f"no shard of {path} holds an image: see what each of them reported")
    for other in tags:
        if other != tags[0]:
            raise DataError(
                f"the shards of {path} mix {describe(tags[0])} with {describe(other)}: "
                "encrypt all photos with the same --scheme and --quality"
            )
    return tags[0]


def join(path: Location, parts: Sequence[tuple[Catalogue, Tags]]) -> tuple[Catalogue, Tags]:
    """The catalogue of consecutive runs of rows."""
    if not any(len(catalogue.ids) for catalogue, _ in parts):
        return _EMPTY
    tags = common_tags(path, [tags for catalogue, tags in parts if len(catalogue.ids)])
    catalogues = [catalogue for catalogue, _ in parts if len(catalogue.ids)]
    if len(catalogues) == 1:
        return catalogues[0], tags
    starts = np.cumsum([0] + [len(catalogue.ids) for catalogue in catalogues[:-1]])

    def column(name: str) -> np.ndarray | None:
        values = [getattr(catalogue, name) for catalogue in catalogues]
        return None if values[0] is None else join_columns(values)

    ids = join_columns([catalogue.ids for catalogue in catalogues])
    photos = np.concatenate([part.photos + start for part, start in zip(catalogues, starts, strict=True)])
    return Catalogue(ids, column("labels"), column("splits"), photos), tags


def describe(tags: Tags) -> str:
    """`tags` in words, for messages."""
    return f"scheme {tags.scheme} at quality {tags.quality}"


def row_checksums(features: Features) -> np.ndarray:
    """A CRC-32 for each image, so that a fingerprint does not depend on how the rows were sharded."""
    rows = zip(*features, strict=True)
    sums = (
        zlib.crc32(np.ascontiguousarray(lengths).data, zlib.crc32(huffman.astype("<i4").tobytes()))
        for lengths, huffman in rows
    )
    return np.fromiter(sums, "<u4", len(features.lengths))


def fingerprint(catalogue: Catalogue, tags: Tags, checksums: np.ndarray) -> str:
    """The same for the same rows, in either kind of store."""
    digest = hashlib.blake2b(f"{tags.scheme},{tags.quality}".encode(), digest_size=16)
    for column in (catalogue.ids, catalogue.labels, catalogue.splits):
        text = "" if column is None else "\0".join(map(str, column))
        digest.update(text.encode(errors="surrogateescape") + b"\1")
    digest.update(np.asarray(catalogue.photos, "<i8").tobytes() + checksums.astype("<u4").tobytes())
    return digest.hexdigest()
