"""Keeps a slip in the arguments from destroying a key, a gallery or the embeddings."""

from pathlib import Path

from evit_jax.errors import EvitError
from evit_jax.shield.envelope import KINDS, open_envelope


def check_output(path: Path, kind: str) -> None:
    """Allows a new or empty file, or one that holds an earlier output of the same `kind`."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    refusal = EvitError(f"{path} exists and does not hold {KINDS[kind]}: name a new file for the output")
    if not path.is_file():
        raise refusal
    try:
        with open_envelope(path, kind):
            pass
    except EvitError as error:
        raise refusal from error
