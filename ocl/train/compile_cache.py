"""Keeping compiled programs in the run folder, so that a restart does not compile them again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from ocl.runs.files import read_json, write_json

_WHOLE = "whole.json"


def discard_unfinished(folder: Path) -> None:
    """JAX writes an entry in place and never replaces it, so one that a kill cut short would be in the way for good.

    It is for the first process, before the others look: GPUs share out their tuning, so all or none must compile.
    """
    whole = read_json(folder / _WHOLE) or []
    for entry in folder.glob("*-cache"):
        if entry.name not in whole:
            entry.unlink()


@contextlib.contextmanager
def compiled_in(folder: Path) -> Iterator[None]:
    """What compiles inside is read from `folder`, or written there, unless JAX already has a cache of the user's."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        yield
        return
    # XLA's own caches would put the folder's path into every key, and a run may move.
    others = jax.config.values["jax_persistent_cache_enable_xla_caches"]
    _use(str(folder), "none")
    try:
        yield
    finally:
        _use(None, others)
    if jax.process_index() == 0 and (entries := sorted(entry.name for entry in folder.glob("*-cache"))):
        write_json(folder / _WHOLE, entries)


def _use(folder: str | None, xla_caches: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_enable_xla_caches", xla_caches)
    compilation_cache.reset_cache()
