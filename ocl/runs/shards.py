"""Writing a checkpoint's arrays through Orbax, with each process writing only its own shards.

Orbax's own handlers do not suit a job that must outlive its faults. They write host arrays only from JAX's process 0,
wait at barriers for every other process, take file locks, and keep several copies of the state.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from ocl.runs.alias import alias_of

_BYTES_AT_ONCE = 32 * 2**20  # TensorStore holds about three copies of what it is writing
_NO_PROCESS = -1


@dataclass(frozen=True)
class Shards:
    """The parts of one array that this process writes, in host memory. Each part has its index in the whole array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    shard_shape: tuple[int, ...]
    parts: Sequence[tuple[tuple[slice, ...], np.ndarray]]

    @classmethod
    def of(cls, array: jax.Array, alone: bool) -> "Shards":
        """Copies an array's shards to the host. Unless this process is `alone`, it takes only the first replica's."""
        # The next step overwrites a CPU device's memory. An accelerator's transfer is a copy already.
        copy = True if next(iter(array.devices())).platform == "cpu" else None
        parts = [(shard.index, np.array(shard.data, copy=copy)) for shard in _own(array, alone)]
        return cls(array.shape, array.dtype, array.sharding.shard_shape(array.shape), parts)

    @property
    def nbytes(self) -> int:
        """The size of the parts."""
        return sum(part.nbytes for _, part in self.parts)


def copy_to_host(tree: Any, alone: bool) -> Any:
    """A tree of arrays as `Shards`. All the transfers start at once, so that the training thread waits less."""
    jax.copy_to_host_async([shard.data for array in jax.tree.leaves(tree) for shard in _own(array, alone)])
    return jax.tree.map(lambda array: Shards.of(array, alone), tree)


def _own(array: jax.Array, alone: bool) -> Iterable[jax.Shard]:
    return {str(shard.index): shard for shard in array.addressable_shards if alone or shard.replica_id == 0}.values()


def own_folder(path: Path, rank: int) -> Path:
    """The folder within a checkpoint's arrays that only this rank writes."""
    return path / f"ocdbt.process_{rank}"


def write_shards(path: Path, tree: Mapping[str, Any], rank: int) -> None:
    """Writes a tree of `Shards` and reads them back. Rank 0 also writes the tree's structure.

    Orbax refuses empty arrays, so they are left out.
    """
    own_folder(path, rank).mkdir()
    unused = jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None)  # Orbax warns without this handler.
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,  # Trained weights hardly compress.
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((Shards, _ShardsHandler(rank)), unused),
        multiprocessing_options=ocp.options.MultiprocessingOptions(_NO_PROCESS if rank else jax.process_index()),
    )
    arrays = jax.tree.map(lambda array: array if all(array.shape) else None, tree)
    with alias_of(path) as alias:
        handler.save(epath.Path(alias), args=ocp.args.PyTreeSave(arrays))


def merge_shards(path: Path) -> None:
    """Writes one index of all the ranks' shards. No array is copied. The path must be a plain one."""
    _wait_for(ocp.type_handlers.merge_ocdbt_per_process_files(epath.Path(path), _context(), use_zarr3=False))


def check_whole(path: Path, tree: Mapping[str, Any]) -> None:
    """Raises `ValueError` unless the merged checkpoint has every shard of every array in `tree`, at its shape."""
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}).result()
    for keys, array in jax.tree.leaves_with_path(tree):
        if all(array.shape):
            name = jax.tree_util.keystr(keys, simple=True, separator=".")
            found = tensorstore.open({"driver": "zarr"}, kvstore=store / f"{name}/", shape=array.shape).result()
            if not found.storage_statistics(query_fully_stored=True).result().fully_stored:
                raise ValueError(f"a part of {name} is missing")


class _ShardsHandler(ocp.type_handlers.NumpyHandler):
    """Writes `Shards` as ordinary NumPy arrays, which Orbax alone can restore."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        return [(value.nbytes, value.nbytes) for value in values]

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        context, group, size = _context(), [], 0
        for value, info in zip(values, infos, strict=True):
            group += [(value, info)] if value.parts else []
            size += value.nbytes
            if size >= _BYTES_AT_ONCE or info is infos[-1]:
                await self._write(group, context)
                group, size = [], 0
        return []

    async def _write(self, group: Sequence[tuple[Shards, Any]], context: tensorstore.Context) -> None:
        """Writes some arrays in one transaction, because each commit waits for the disk, and then reads them back."""
        written = []
        async with tensorstore.Transaction(atomic=True) as transaction:
            for array, info in group:
                spec = ocp.type_handlers.get_json_tspec_write(
                    info, True, array.shape, array.shard_shape, array.dtype, process_index=self._rank
                )
                store = await tensorstore.open(spec, create=True, context=context, transaction=transaction)
                for index, part in array.parts:
                    await store[index].write(part, can_reference_source_data_indefinitely=True)
                    written.append((info.name, store[index], part))
        for name, stored, part in written:
            if not np.array_equal(await stored.with_transaction(None).read(), part):
                raise ValueError(f"{name} does not read back as it was written")


def _context() -> tensorstore.Context:
    # Each store has one writer, so it needs no lock. Some file systems have none, such as Lustre with `noflock`.
    return tensorstore.Context({"file_io_locking": {"mode": "none"}, "cache_pool#ocdbt": {"total_bytes_limit": 2**23}})


def _wait_for(coroutine: Any) -> None:
    """Runs a coroutine on a thread of its own, because a notebook's thread has an event loop already."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, coroutine).result()
