"""How many vectors fit in how many ciphertexts."""

from typing import NamedTuple

MAX_DIM = 4096
BABY_STEPS = 16


class Geometry(NamedTuple):
    """A block of `items` vectors of `length` numbers, in ciphertexts of `slots` numbers.

    The slots form runs of `width`. Each run holds `diagonals` items, and a vector's parts lie `diagonals`
    slots apart. In a full block a slot is one item. A block with few items takes fewer ciphertexts.
    """

    slots: int
    length: int
    items: int

    @property
    def width(self) -> int:
        """`length` padded with zeros, so that copies of a query fill a ciphertext exactly."""
        return _power_of_two(self.length)

    @property
    def diagonals(self) -> int:
        """The number of ciphertexts."""
        return _power_of_two(-(-self.items * self.width // self.slots))

    @property
    def baby_steps(self) -> int:
        return min(self.diagonals, BABY_STEPS)

    @property
    def giant_steps(self) -> int:
        return self.diagonals // self.baby_steps


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
