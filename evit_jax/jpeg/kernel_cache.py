"""Loads the kernels' cached machine code without first loading Numba's whole compiler."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numba

# This leans on Numba's internals, so any version but those that it has been tried with goes the usual way.
_TRIED = {(0, 68)}


class _ForLoading:
    """A target context whose `refresh` starts the runtime alone, which is all that compiled code needs.

    The real one also imports every overload, and SciPy with them. A compilation still calls that.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def refresh(self) -> None:
        from numba.core.runtime import rtsys

        rtsys.initialize(self._context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def load_lightly(kernels: ModuleType) -> None:
    """Applies to each of the module's compiled functions, when it is first called."""

    def load(usual: Callable[..., Any], signature: Any, context: Any) -> Any:
        return usual(signature, _ForLoading(context))

    if numba.version_info.short in _TRIED:
        for kernel in vars(kernels).values():
            if isinstance(kernel, numba.core.dispatcher.Dispatcher):
                cache = vars(kernel)["_cache"]
                cache.load_overload = partial(load, cache.load_overload)
