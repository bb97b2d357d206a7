"""The encoders, by the name that configs and saved models give them."""

import pkgutil

from evit_jax.errors import EvitError
from evit_jax.models.encoder import EncoderConfig

_CONFIGS = {
    "compact": "evit_jax.models.compact:CompactConfig",
    "histogram": "evit_jax.models.histogram:HistogramConfig",
    "resnet": "evit_jax.models.resnet:ResNetConfig",
    "vit": "evit_jax.models.vit:ViTConfig",
}


def config_class(kind: str) -> type[EncoderConfig]:
    """The dataclass that describes an encoder of this kind."""
    if kind not in _CONFIGS:
        raise EvitError(f"unknown model kind {kind!r}: choose one of {', '.join(_CONFIGS)}")
    return pkgutil.resolve_name(_CONFIGS[kind])
