"""Which photos a model has learned from, so that it is not scored on them by mistake.

A run records them in `trained-on.npz`, in its workdir and beside its saved model, which may be copied away.
"""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from etils import epath

from evit_base.errors import EvitError
from evit_base.locations import Location, is_remote, locate
from evit_base.outputs import replace_file
from input_pipeline.records import Features, FeatureStore

NAME, VERSION = "trained-on.npz", 1
#: What a photo is to a model: new to it, a training photo by its id, or a copy of one under another id.
UNSEEN, TRAINED_ON, COPY = range(3)
_READ_AT_ONCE = 256


class Provenance(NamedTuple):
    """Digests of the training photos' `ids` and `contents`, and the path of the `features`, if known."""

    ids: np.ndarray = np.empty(0, np.uint64)
    contents: np.ndarray = np.empty(0, np.uint64)
    features: str = ""

    @property
    def is_empty(self) -> bool:
        return not (self.ids.size or self.contents.size)

    def marks(self, ids: Sequence[str], features: Features | None = None) -> np.ndarray:
        """`UNSEEN`, `TRAINED_ON` or `COPY` for each photo. Copies are known only by their `features`."""
        marks = np.full(len(ids), UNSEEN, np.uint8)
        if features is not None and self.contents.size:
            marks[_among(_content_digests(features), self.contents)] = COPY
        if self.ids.size:
            marks[_among(_id_digests(ids), self.ids)] = TRAINED_ON
        return marks


def workdir_of(model: object) -> epath.Path | None:
    """The workdir that `model` names: by itself, its saved model or one of its checkpoints."""
    if (path := _folder_of(model)) is None:
        return None
    if path.name == "model" and (path / "model.json").exists():
        path = path.parent
    elif path.parent.name == "checkpoints" and not (path / "run.json").exists():
        path = path.parent.parent
    return path if any((path / name).exists() for name in ("run.json", "metrics.jsonl")) else None


def read_provenance(model: object, store: FeatureStore | None = None) -> Provenance:
    """The record of a workdir, a checkpoint, a saved model or an opened one. It is empty if there is none.

    A run without a record still knows its own features, should `store` be those.
    """
    folder, workdir = _folder_of(model), workdir_of(model)
    for path in (place / NAME for place in (workdir, folder) if place is not None):
        if path.exists():
            return _read(path)
    if store and (fingerprint := features_fingerprint(model)) and fingerprint == store.fingerprint:
        ids, splits = store.catalogue.ids, store.catalogue.splits
        return Provenance(
            np.unique(_id_digests((ids if splits is None else ids[splits == "train"]).tolist()))
        )
    return Provenance()


def features_fingerprint(model: object) -> str | None:
    """That of the features on which a workdir's model was trained, if it says."""
    if (workdir := workdir_of(model)) is not None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return str(json.loads((workdir / "run.json").read_bytes())["data"]["features"])
    return None


def write_provenance(
    workdir: Location, store: FeatureStore, rows: np.ndarray, data: object, start: object
) -> None:
    """Records that a run trains on `rows` of `store`.

    Args:
        data: What the store was opened from. A path is recorded.
        start: The model that the run starts from, whose photos count too; or `workdir`, if it resumes.
    """
    folder, earlier, catalogue = locate(workdir), read_provenance(start, store), store.catalogue
    photos, contents = np.intersect1d(rows, catalogue.photo_rows), [earlier.contents]
    if not (earlier.contents.size and workdir_of(start) == workdir_of(folder)):
        contents += [_content_digests(features) for _, features in store.in_batches(photos, _READ_AT_ONCE)]
    ids = catalogue.ids[photos].tolist()
    # Bare features have row numbers for ids, which any other bare features have too.
    is_numbered = all(name == str(row) for name, row in zip(ids, photos.tolist(), strict=True))
    features = ""
    if isinstance(data, str | os.PathLike):
        features = os.fspath(data) if is_remote(data) else os.path.abspath(data)
    digests = np.union1d(earlier.ids, _id_digests([] if is_numbered else ids))
    distinct = np.unique(np.concatenate(contents))
    # The saved model is what gets published, so its copy names no path.
    for place, path in ((folder, features), (folder / "model", "")):
        np.savez(file := io.BytesIO(), version=VERSION, digests=digests, contents=distinct, features=path)
        replace_file(place / NAME, file.getvalue())


def _folder_of(model: object) -> epath.Path | None:
    if origin := getattr(model, "origin", None):
        model = origin.folder
    if not isinstance(model, str | os.PathLike) or model in ("default", "histogram"):
        return None
    return locate(model if is_remote(model) else os.path.abspath(model))


def _read(path: epath.Path) -> Provenance:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes())) as record:
            if (version := int(record["version"])) <= VERSION:
                contents = record.get("contents", Provenance().contents)
                return Provenance(record["digests"], contents, str(record["features"]))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise EvitError(f"{path} is damaged: restore it, or delete it") from error
    raise EvitError(f"{path} has format {version}: upgrade evit-jax to read it")


def _among(digests: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """`np.isin` would sort the whole record again for each batch."""
    return rising[np.searchsorted(rising, digests) % len(rising)] == digests


def _id_digests(ids: Iterable[str]) -> np.ndarray:
    return _digests(each.encode(errors="surrogatepass") for each in ids)


def _content_digests(features: Features) -> np.ndarray:
    """They are the same under any key, name and order of blocks."""
    sums = features.lengths.sum(axis=1, dtype=np.int32)
    return _digests(row.tobytes() for row in np.hstack([sums, features.huffman]).astype("<i4"))


def _digests(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(each).digest()[:8] for each in contents), "<u8")
