"""Finds encoders and objectives by their kind, among our own and the user's."""

import dataclasses
import importlib
import importlib.util
import os
import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from evit_base.errors import EvitError

VARIABLE = "EVIT_PLUGINS"


def named_plugins() -> list[str]:
    """The modules and `.py` files that the environment names."""
    return [name.strip() for name in os.environ.get(VARIABLE, "").split(",") if name.strip()]


def load_plugins() -> None:
    """Imports what the user has installed or named. No model, config or workdir ever names code."""
    for name in [*_installed(), *named_plugins()]:
        try:
            _import_file(Path(name).resolve()) if name.endswith(".py") else importlib.import_module(name)
        except Exception as error:
            raise EvitError(
                f"the plug-in {name} cannot be imported ({error!r}): mend it, or correct {VARIABLE}"
            ) from error


@cache
def _installed() -> list[str]:
    return [entry.module for entry in entry_points(group="evit_jax.plugins")]


@cache
def _import_file(path: Path) -> None:
    # A second run of a file that the program imported would put other classes in the place of its own.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    if any(file and file.endswith(path.name) and Path(file).resolve() == path for file in files):
        return
    spec = importlib.util.spec_from_file_location(f"evit_plugin_{path.stem}", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[spec.name])
    except Exception:
        del sys.modules[spec.name]
        raise


def outdated(cls: type, name: str, *by: str) -> bool:
    """Whether `cls` inherits `name` from further away than it does one of `by`, which `name` describes."""
    return name not in next(vars(each) for each in cls.__mro__ if vars(each).keys() & {name, *by})


class Kinds:
    """The classes of one interface. The built-in kinds cannot be displaced.

    Each of `built_in` is a module of `package`. `elsewhere` gives the module of a kind with another name.
    """

    def __init__(self, noun: str, package: str, *built_in: str, **elsewhere: str) -> None:
        modules = {kind: kind for kind in built_in} | elsewhere
        self._noun, self.built_in = noun, {kind: f"{package}.{name}" for kind, name in modules.items()}
        self._classes: dict[str, Any] = {}

    def add(self, cls: Any) -> None:
        """Registers a class that declares a `kind` of its own."""
        if "kind" in vars(cls) and self.built_in.get(cls.kind, cls.__module__) == cls.__module__:
            self._classes[cls.kind] = cls

    def __getitem__(self, kind: str) -> Any:
        importlib.import_module(self.built_in[kind]) if kind in self.built_in else load_plugins()
        if kind not in self._classes:
            raise EvitError(
                f"unknown {self._noun} {kind!r}: choose one of {', '.join(self.built_in | self._classes)}, "
                f"or name the module that defines it in {VARIABLE}"
            )
        if not dataclasses.is_dataclass(self._classes[kind]):
            raise EvitError(f"the {self._noun} {kind!r} is no dataclass: add @dataclass(frozen=True)")
        for field in dataclasses.fields(self._classes[kind]):
            if field.default is field.default_factory is dataclasses.MISSING:
                raise EvitError(f"the {self._noun} {kind!r} has no default for {field.name}: give it one")
        return self._classes[kind]

    def check(self, config: Any) -> None:
        """Refuses a config that its kind and fields would not bring back. Other defaults do no harm."""
        known, own = self[config.kind], type(config).__mro__
        names = {name for cls in own if cls not in known.__mro__ for name in vars(cls) if name[:2] != "__"}
        names |= {field.name for field in dataclasses.fields(config)}
        if known not in own or names - {field.name for field in dataclasses.fields(known)}:
            raise EvitError(
                f"{own[0].__name__} would be saved as the {self._noun} {config.kind!r}, which is another "
                'class: give yours a kind of its own, as in `kind: ClassVar[str] = "mine"`'
            )
