"""Named tuples that have gained fields since their release, and still unpack as they did."""

import inspect
from collections import namedtuple
from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def grown(released: int) -> Callable[[_Class], _Class]:
    """Keeps a `NamedTuple` to its first `released` fields, as `os.stat_result` is kept.

    The others need defaults. They are given, read and replaced as any field is, and are in `vars()`.
    They count when two of the class are compared, but not in `len`, unpacking, `_fields` or `_asdict`.
    """

    def shorten(whole: Any) -> Any:
        kept, added = whole._fields[:released], whole._fields[released:]
        base: Any = namedtuple(whole.__name__, kept)  # type: ignore[misc]

        class Short(base):
            __signature__, __hash__ = inspect.signature(whole), tuple.__hash__

            def __new__(cls, *values: Any, **named: Any) -> Any:
                values = whole(*values, **named)
                self = tuple.__new__(cls, values[:released])
                vars(self).update(zip(added, values[released:], strict=True))
                return self

            def _replace(self, **changes: Any) -> Any:
                return type(self)(**self._asdict() | vars(self) | changes)

            def __eq__(self, other: object) -> bool:
                if isinstance(other, Short) and any(getattr(self, n) != getattr(other, n) for n in added):
                    return False
                return tuple.__eq__(self, other)

            def __ne__(self, other: object) -> bool:
                return not self == other

        members = {
            name: getattr(whole, name) for name in ("__module__", "__qualname__", "__name__", "__doc__")
        }
        members |= {name: member for name, member in vars(whole).items() if not name.startswith("_")}
        members |= {name: whole._field_defaults[name] for name in added}
        for name in members.keys() - kept:
            setattr(Short, name, members[name])
        return Short

    return shorten
