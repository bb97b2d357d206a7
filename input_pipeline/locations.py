"""Paths that may be local or in a bucket."""

import os

from etils import epath

Location = str | os.PathLike[str]


def is_remote(path: Location) -> bool:
    """Whether `path` is a URL such as `gs://bucket/features`."""
    return "://" in os.fspath(epath.Path(path))
