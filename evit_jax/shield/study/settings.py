"""What a comparison can be asked to vary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evit_jax.errors import EvitError
from evit_jax.shield.polyprotect import HashSettings

FEWEST_ROWS = 16
MOST_ROWS = 10_000


@dataclass(frozen=True)
class Settings:
    """The options of `evaluate`.

    Attributes:
        identity_column: By default `identity`, or else `label`.
        attributes: By default each other column of a few classes, or of numbers.
        dim: The compressed size. By default 64, or the embeddings' own if that is less.
        window: PolyProtect's m.
        coefficient_range: Its C.
        epsilon: The budget of Laplace noise.
        rows: The most rows to fit on, and the most to test on. Time and memory grow with its square.
        encrypted_queries: How many searches are really run under each CKKS scheme.
    """

    identity_column: str | None = None
    attributes: Sequence[str] | None = None
    dim: int | None = None
    window: int = 5
    coefficient_range: int = 50
    epsilon: float = 0.1
    rows: int = 2000
    encrypted_queries: int = 4
    sweeps: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        self.hashing(0)
        if not (math.isfinite(self.epsilon) and self.epsilon >= 1e-6):
            raise EvitError(f"epsilon is {self.epsilon}: give a number of at least 1e-6")
        if not FEWEST_ROWS <= self.rows <= MOST_ROWS:
            raise EvitError(f"--rows is {self.rows}: choose from {FEWEST_ROWS} to {MOST_ROWS:,}")
        if self.encrypted_queries < 1:
            raise EvitError(f"--encrypted-queries is {self.encrypted_queries}: ask for at least 1")

    def hashing(self, overlap: int) -> HashSettings:
        return HashSettings(self.window, self.coefficient_range, overlap)
