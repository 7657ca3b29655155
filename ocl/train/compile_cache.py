"""Keeping compiled programs in the run folder, so that a restart does not compile them again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from ocl.runs.files import read_json, write_json


@contextlib.contextmanager
def compiled_in(folder: Path) -> Iterator[None]:
    """What compiles inside is read from `folder`, or written there, unless JAX already has a cache of the user's."""
    if jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]:
        yield
        return
    # JAX writes an entry in place and never replaces it, so one that a kill cut short would be in the way for good.
    whole, writes = folder / "whole.json", jax.process_index() == 0
    if writes:
        known = read_json(whole) or []
        for entry in folder.glob("*-cache"):
            if entry.name not in known:
                entry.unlink()
    _use(str(folder))
    try:
        yield
    finally:
        _use(None)
    if writes and (entries := sorted(entry.name for entry in folder.glob("*-cache"))):
        write_json(whole, entries)


def _use(folder: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()
