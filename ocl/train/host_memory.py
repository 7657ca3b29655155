"""Refusing a model that is too large for its host, where the kernel would otherwise kill the job without a word."""

import math
from pathlib import Path

import jax
import psutil

from ocl.config.schedule import Schedule
from ocl.distributed.mesh import Devices
from ocl.errors import InputError
from ocl.objectives.base import Objective
from ocl.train.memory import count_values
from ocl.train.state import abstract_state

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def check_host_memory(
    objective: Objective, schedule: Schedule, devices: Devices, neighbours: int = 1, resumes: bool = True
) -> None:
    """Raises if the state cannot fit in the memory of a host with `neighbours` processes. Nothing is allocated.

    It counts only what is certain to be needed, so it refuses no run that could train and resume.
    """
    state, sharded = abstract_state(objective, schedule), objective.settings.train.shard_weights

    def on_one_device(sharded: bool) -> int:
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(devices.layout(state, sharded)), strict=True)
        return sum(math.prod(at.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf, at in pairs)

    needed = on_one_device(sharded=False) if resumes else 0  # A resume reads the whole state.
    if devices.platform == "cpu":  # The devices' memory is the host's too.
        needed += on_one_device(sharded) * devices.count // devices.processes * neighbours
    if needed > (limit := host_memory()):
        raise InputError(
            f"A model of {count_values(state.params):,} parameters needs at least {needed / 2**30:,.1f} GiB of this "
            f"host's memory, and the job may use {limit / 2**30:,.1f} GiB. Use a smaller model, or ask for more memory."
        )


def host_memory() -> int:
    """The bytes of memory and swap that this process may use. Slurm and containers set their limits by cgroups."""
    limits = [psutil.virtual_memory().total]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # versions 2 and 1
            folder, name = _CGROUPS / controllers, "memory.limit_in_bytes" if controllers else "memory.max"
            files = [folder / each.relative_to("/") / name for each in (Path(group), *Path(group).parents)]
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()) != "max"]
    return min(limits) + psutil.swap_memory().total
