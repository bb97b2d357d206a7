"""Which strings may name an image in an index."""

from evit_base.moved import forward
from evit_jax.jpeg.ids import MAX_ID_BYTES, check_id

__all__ = ["MAX_ID_BYTES", "check_id"]

__getattr__ = forward(__name__)
