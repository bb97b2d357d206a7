"""Keeps compiled programs on disk, for the same user's next process."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from evit_base.locations import cache_folder, is_remote

MAX_BYTES = 2 << 30


@contextmanager
def cached_compilation(*, quick_ones: bool = False) -> Iterator[None]:
    """Keeps what the block compiles in the user's cache folder, or in the one that JAX has been given.

    A cache holds machine code, so none is ever read from a workdir, which may be a stranger's.

    Args:
        quick_ones: Also keeps what took under a second, which JAX would compile again.
    """
    ours = _settings(quick_ones)
    before = {name: jax.config.values[name] for name in ours}
    _configure(ours)
    try:
        with warnings.catch_warnings():
            # A program that a full disk kept out of the cache, or cut short, is only compiled again.
            warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
            yield
    finally:
        _configure(before)


def _settings(quick_ones: bool) -> dict[str, Any]:
    if jax.process_count() > 1:
        # Only process 0 writes a cache. If it then finds a program that another does not, it skips its share
        # of the GPUs' autotuning, and the other waits for that share for ever.
        return {"jax_enable_compilation_cache": False}
    # The autotuner's own files know no buckets, and no limit of size.
    no_autotuner = {"jax_persistent_cache_enable_xla_caches": "none"}
    quick = {"jax_persistent_cache_min_compile_time_secs": 0} if quick_ones else {}
    if given := jax.config.values["jax_compilation_cache_dir"]:
        return quick | no_autotuner if is_remote(given) else quick
    folder = cache_folder() / "compiled"
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid == os.getuid() and not folder.stat().st_mode & 0o022:
            own = {"jax_compilation_cache_dir": str(folder), "jax_compilation_cache_max_size": MAX_BYTES}
            return own | no_autotuner | quick
    return {}


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
