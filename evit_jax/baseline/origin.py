"""`evit.json`, which carries our features' tags beside the baseline's files, since those have no room."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evit_base.atomic import replace_file
from evit_base.guard import check_replaceable
from evit_jax.errors import EvitError
from input_pipeline.records import Features, Tags, row_checksums

NAME = "evit.json"
FORMAT = "evit-exported-features"
VERSION = 1


class Origin(NamedTuple):
    """How some features were made. The checksums keep that from being said of others put in their place."""

    path: Path
    tags: Tags
    checksums: frozenset[int]

    def checked(self, batches: Iterator[Features]) -> Iterator[Features]:
        """Passes `batches` on. Images may have been dropped or reordered, but not changed."""
        for features in batches:
            if not self.checksums.issuperset(row_checksums(features).tolist()):
                raise EvitError(
                    f"{self.path} was written for other features than those beside it: "
                    "convert ours again, or remove it if these are the baseline's own"
                )
            yield features


def check_origin(folder: Path) -> None:
    """Refuses a folder in which `recorded` would fail, or would replace another's file."""
    check_replaceable(folder / NAME, (), FORMAT.encode(), "ours")


def recorded(folder: Path, tags: Tags, batches: Iterator[Features]) -> Iterator[Features]:
    """Passes `batches` on, and writes their origin after the last: so before the files that hold them."""
    checksums: list[int] = []
    for features in batches:
        checksums += row_checksums(features).tolist()
        yield features
    record = {"format": FORMAT, "version": VERSION, "tags": vars(tags), "checksums": checksums}
    replace_file(folder / NAME, json.dumps(record).encode() + b"\n")


def read_origin(folder: Path) -> Origin | None:
    """None if the folder has no record, as the baseline's own has not."""
    if not (path := folder / NAME).exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise ValueError(record["format"])
        if record["version"] > VERSION:
            raise EvitError(f"{path} has format {record['version']}: upgrade evit-jax to read it")
        tags = Tags(**record["tags"])
        if not isinstance(tags.scheme, str | None) or not isinstance(tags.quality, int | None):
            raise TypeError(tags)
        return Origin(path, tags, frozenset(record["checksums"]))
    except EvitError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise EvitError(
            f"{path} is damaged: convert our features again, or remove it if these are the baseline's own"
        ) from error
