"""All devices as one data-parallel mesh."""

import collections
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ocl.config.settings import Settings
from ocl.errors import InputError

AXIS = "batch"
BATCH = PartitionSpec(AXIS)
WHOLE = PartitionSpec()

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in a device's kind applies.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GB200": 2500, "B200": 2250,
    "A100": 312, "L40S": 362, "L40": 181, "L4": 121,
    "TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459, "TPU v5p": 459, "TPU v6 lite": 918,
}  # fmt: skip


def peak_tflops(device_kind: str) -> float | None:
    words = f" {device_kind.replace('-', ' ')} "
    return next((peak for name, peak in _PEAK_TFLOPS.items() if f" {name} " in words), None)


def join_job(coordinator: str, bind_address: str, processes: int, rank: int, timeout: float) -> None:
    # ocl handles signals and dead peers itself, so JAX must neither take SIGTERM nor give up first.
    jax.config.update("jax_enable_preemption_service", False)
    # Every rank must compile the very same program: JAX 0.12 never matches up the CPU collectives of two that differ,
    # even if only in the Python call stacks noted in them, and rank 0 gets here by other calls than the rest.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=bind_address,
        initialization_timeout=int(timeout),
        heartbeat_timeout_seconds=int(timeout),
        shutdown_timeout_seconds=30,
    )
    if jax.default_backend() == "cpu":
        # A CPU program loaded from the compilation cache starts its collectives in any order, and Gloo deadlocks.
        jax.config.update("jax_enable_compilation_cache", False)


class Devices:
    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        # In the order of processes, so that each host holds one run of rows.
        ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
        shares = collections.Counter(device.process_index for device in ordered)
        if len(set(shares.values())) > 1:
            raise InputError(f"Every process needs the same number of devices, but they have {list(shares.values())}.")
        self.mesh = Mesh(np.array(ordered), (AXIS,))
        self.by_row = NamedSharding(self.mesh, BATCH)
        self.everywhere = NamedSharding(self.mesh, WHOLE)
        self.count, self.processes = len(ordered), len(shares)
        self.platform: str = ordered[0].platform
        self.kind: str = ordered[0].device_kind
        self._gather = jax.jit(lambda array: array, out_shardings=self.everywhere)
        self._first_local = next(device for device in ordered if device.process_index == jax.process_index())

    def own_rows(self, batch_size: int) -> range:
        share = batch_size // self.processes
        return range(jax.process_index() * share, (jax.process_index() + 1) * share)

    def shard(self, rows: np.ndarray) -> jax.Array:
        """A global array, from this host's rows of it."""
        return jax.make_array_from_process_local_data(self.by_row, rows)

    def replicate(self, tree: Any) -> Any:
        """Arrays that every host holds a copy of, on every device."""
        return self.place(tree, self.layout(tree, sharded=False))

    def layout(self, tree: Any, sharded: bool) -> Any:
        """Each array's sharding. A matrix is cut along the first axis that the devices divide; the rest stay whole."""

        def of(array: Any) -> NamedSharding:
            is_cut = sharded and self.count > 1 and array.ndim > 1
            axes = [axis for axis, length in enumerate(array.shape) if is_cut and length % self.count == 0]
            return NamedSharding(self.mesh, PartitionSpec(*[None] * axes[0], AXIS)) if axes else self.everywhere

        return jax.tree.map(of, tree)

    def place(self, tree: Any, layout: Any) -> Any:
        """Arrays that every host holds a copy of, laid out on the devices."""
        return jax.tree.map(lambda x, at: jax.make_array_from_callback(x.shape, at, x.__getitem__), tree, layout)

    def collect(self, tree: Any) -> Any:
        """Sharded arrays, whole and on the first host. Every process must call it, and the others get nothing.

        They go one at a time, since no device need have room for them all.
        """

        def whole(array: jax.Array) -> np.ndarray | None:
            gathered = self._gather(array).block_until_ready()
            return np.asarray(gathered) if jax.process_index() == 0 else None

        return jax.tree.map(whole, tree)

    def memory(self) -> int:
        """The bytes that JAX may use on a device. CPU devices share the host's."""
        limit = (self._first_local.memory_stats() or {}).get("bytes_limit")
        return limit or psutil.virtual_memory().total * self.processes // self.count

    def with_choices(self, settings: Settings) -> Settings:
        """The settings with the dtype and the attention that suit these devices, where they are not given."""
        settings = settings.replace({"model.dtype": self.choose_dtype(settings)})
        return settings.replace({"model.attention": self.choose_attention(settings)})

    def choose_dtype(self, settings: Settings) -> str:
        return settings.model.dtype or ("float32" if self.platform == "cpu" else "bfloat16")

    def choose_attention(self, settings: Settings) -> str:
        major, dot, _ = str(getattr(self._first_local, "compute_capability", "")).partition(".")
        is_ampere_or_later = self.platform == "gpu" and bool(dot) and int(major) >= 8
        fits = is_ampere_or_later and settings.suits_cudnn
        is_older_nvidia = self.platform == "gpu" and bool(dot) and not is_ampere_or_later
        if is_older_nvidia and "pallas" in (settings.model.attention, settings.model.fusions):
            raise InputError(f"The pallas kernels need an NVIDIA GPU from Ampere on, and this is a {self.kind}.")
        if settings.model.attention == "cudnn" and not fits:
            raise InputError(
                "model.attention=cudnn needs an NVIDIA GPU from Ampere on, model.dtype=bfloat16, and heads whose "
                "size is a multiple of 8 up to 128."
            )
        return settings.model.attention or ("cudnn" if fits else "xla")

    def choose_workers(self, settings: Settings, processes_here: int) -> int:
        """A process's share of the cores, less one, decode for its accelerators. A CPU step needs them itself."""
        if settings.data.workers is not None:
            return settings.data.workers
        if self.platform == "cpu" or settings.data.source == "digits":
            return 0
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(max(cores // processes_here - 1, 0), 16 * self.count // self.processes)
