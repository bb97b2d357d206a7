"""Config fields that carry their own meaning, type and range."""

import dataclasses
import math
from types import UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

from evit_base.errors import EvitError

_LARGEST_WHOLE = 2**31 - 1


def setting(default: Any, doc: str = "", **marks: Any) -> Any:
    """A dataclass field. A number, or each number of a tuple, must be finite and within its bounds.

    Args:
        doc: What it means, for the reference.
        marks: The bounds `least` (0 unless given), `above`, `below` and `most`, and their `unit`. `free`
            for an encoder's field that leaves its weights usable, so that `--init` does not take it over.
            `late` for a field newer than version 1 of the workdir, which at its default changes no digest.
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "least": 0, **marks})


def limits(field: dataclasses.Field) -> dict[str, Any]:
    """A test for each bound of a field, under the words for it."""
    marks, unit = field.metadata, f", in {field.metadata['unit']}" if "unit" in field.metadata else ""
    forms = {
        "above": ("above {:.10g}", lambda number: number > marks["above"]),
        "least": ("{:.10g} or more", lambda number: number >= marks["least"]),
        "below": ("below {:.4g}", lambda number: number < marks["below"]),
        "most": ("at most {:.10g}", lambda number: number <= marks["most"]),
    }
    names = [name for name in forms if name in marks and (name != "least" or "above" not in marks)]
    return {forms[name][0].format(marks[name]) + unit: forms[name][1] for name in names}


class Section:
    """The base of a config's frozen dataclasses. One with its own `__post_init__` calls this one first."""

    section: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            name, value = f"{self.section}.{field.name}".lstrip("."), getattr(self, field.name)
            if field.type in (int, float, bool) and isinstance(value, str):
                raise EvitError(f"{name} must be of type {field.type.__name__}, not the text {value!r}")
            if field.type is int and isinstance(value, float):
                if not value.is_integer():
                    raise EvitError(f"{name} must be a whole number, not {value}")
                object.__setattr__(self, field.name, int(value))
            if Section in getattr(field.type, "__mro__", ()) and not isinstance(value, Section):
                raise EvitError(
                    f"{name} must be a config object, not {value!r}: to name one, use read_config"
                )
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise EvitError(
                    f"{name} must be {' or '.join(map(str, get_args(field.type)))}, not {value!r}"
                )
            for number in value if isinstance(value, tuple | list) else [value]:
                for words, holds in limits(field).items() if hasattr(number, "__float__") else ():
                    if not (holds(number) and math.isfinite(number)):
                        raise EvitError(f"{name} must be {words}, not {number}")


class Typed(str):
    """Text from `--set`, which becomes whatever type its field has."""


def checked_value(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as the type that `annotation` names, or says what the field `name` needs."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):
        return None if value == "none" else checked_value(name, value, arguments[0])
    if origin is tuple:
        if isinstance(value, Typed):
            value = [Typed(item) for item in value.strip("[]()").replace(",", " ").split()]
        if not isinstance(value, list):
            raise EvitError(f"{name} must be a list such as [1, 2], not {value!r}")
        return tuple(checked_value(name, item, arguments[0]) for item in value)
    if origin is Literal:
        for choice in arguments:
            if str(value) == str(choice):
                return choice
        raise EvitError(f"{name} must be {' or '.join(map(str, arguments))}, not {value!r}")
    if annotation is bool:
        if isinstance(value, bool | Typed) and str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        raise EvitError(f"{name} must be true or false, not {value!r}")
    if annotation in (int, float):
        return _number(name, value, annotation)
    if not isinstance(value, str):
        raise EvitError(f"{name} must be text in quotes, not {value!r}")
    return str(value)


def _number(name: str, value: Any, kind: type) -> float:
    try:
        number = float(value) if type(value) in (int, float, Typed) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if type(value) is str:
        raise EvitError(f"{name} must be a number without quotes, not {value!r}")
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise EvitError(f"{name} must be {'a whole' if kind is int else 'a finite'} number, not {value!r}")
    if kind is int and number > _LARGEST_WHOLE:
        raise EvitError(f"{name} must be at most {_LARGEST_WHOLE}, not {value}")
    return kind(number)
