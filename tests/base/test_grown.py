import copy
import pickle
from typing import NamedTuple

import pytest

from evit_base.grown import grown


@grown(2)
class Place(NamedTuple):
    x: int
    y: int = 0
    name: str = ""

    @property
    def label(self):
        return f"{self.name} at {self.x}"


def test_it_is_the_released_tuple_and_has_the_rest_by_name():
    x, y = place = Place(1, 2, "well")
    assert (x, y, len(place), place[-1], place.label) == (1, 2, 2, 2, "well at 1")
    assert place._asdict() == {"x": 1, "y": 2}
    assert place == (1, 2)
    assert place in {(1, 2)}
    assert Place._make([1, 2]).name == Place(1).name == ""
    with pytest.raises(TypeError, match="nome"):
        Place(1, nome="well")


def test_an_added_field_is_compared_replaced_and_copied():
    place = Place(1, name="well")
    assert place != Place(1)
    assert place._replace(name="") == Place(1)
    assert place._replace(y=3) == Place(1, 3, "well")
    for twin in (copy.deepcopy(place), pickle.loads(pickle.dumps(place))):
        assert (twin, twin.name) == (place, "well")
