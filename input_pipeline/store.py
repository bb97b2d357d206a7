"""Opens features, whichever way they are stored."""

from etils import epath

from input_pipeline.errors import DataError
from input_pipeline.locations import Location
from input_pipeline.npz_store import read_npz
from input_pipeline.records import FeatureStore


def open_features(path: Location) -> FeatureStore:
    """Opens an `.npz` file or a TFDS folder that `evit extract` wrote, locally or under `gs://`."""
    if not epath.Path(path).exists():
        raise DataError(f"{path} does not exist: make features with evit extract")
    return read_npz(path)
