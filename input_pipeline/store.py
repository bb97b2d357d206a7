"""Opens features, whichever way they are stored."""

from evit_base.errors import DataError
from evit_base.locations import Location, locate, names_in
from input_pipeline.npz_store import read_npz, run_of
from input_pipeline.records import INPUT_MEMORY, FeatureStore
from input_pipeline.shards import find_parts, refuse_incomplete
from input_pipeline.tfds_store import INFO, OWN_FILE, TfdsStore


def is_feature_store(path: Location) -> bool:
    """Whether `path` is meant as features, whole or not, rather than as cipher files."""
    if locate(path).is_dir():
        return any(name == INFO or OWN_FILE.match(name) for name in names_in(path))
    return locate(path).suffix.lower() == ".npz"


def open_features(path: Location, memory: int = INPUT_MEMORY) -> FeatureStore:
    """Opens an `.npz` file or a TFDS folder, locally or under `gs://`, unless a shard is missing.

    Batches that are read ahead take up to `memory` MiB.
    """
    store = TfdsStore(path) if locate(path).is_dir() else _joined_npz(path)
    store.memory = memory
    return store


def _joined_npz(path: Location) -> FeatureStore:
    location = locate(path)
    if found := find_parts(names_in(location.parent), location.stem):
        # A shard that ran again after its set was joined leaves a part, which adds nothing.
        joined = run_of(path) if location.exists() else None
        if unjoined := {parts: present for parts, present in found.items() if parts.run != joined}:
            refuse_incomplete(path, unjoined)
            raise DataError(
                f"the shards of {path} were not joined: run evit extract with any one --shard again"
            )
    if not location.exists():
        raise DataError(f"{path} does not exist: make features with evit extract")
    return read_npz(path)
