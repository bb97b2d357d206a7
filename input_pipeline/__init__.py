"""The feature stores, labels, the sampler and tf.data."""

from typing import Any

__all__ = ["dataset"]


def __getattr__(name: str) -> Any:
    if name != "dataset":
        raise AttributeError(f"module 'input_pipeline' has no attribute {name!r}")
    from input_pipeline.tf_data import dataset

    return dataset
