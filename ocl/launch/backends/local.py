"""Several processes on this machine, each with its share of the GPUs."""

import os
import shutil
import subprocess

from ocl.distributed import process
from ocl.errors import InputError
from ocl.launch.backends.base import Backend
from ocl.launch.placement import Placement


def visible_gpus() -> list[str]:
    """Returns the ids of the GPUs that this process may use, without starting JAX."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    listing = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listing is None and shutil.which("nvidia-smi"):
        query = subprocess.run(
            ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True, text=True
        )
        listing = query.stdout if query.returncode == 0 else ""
    return [gpu for gpu in (listing or "").replace(",", " ").split() if gpu != "-1"]


class Local(Backend):
    """Runs every process on this machine."""

    @staticmethod
    def complete(placement: Placement) -> Placement:
        gpus = visible_gpus()
        if len(gpus) % placement.processes:
            raise InputError(f"--processes ({placement.processes}) must divide this machine's {len(gpus)} GPUs.")
        return placement

    def devices(self) -> int:
        return len(visible_gpus()) or self.placement.processes

    def commands(self, port: int) -> list[list[str]]:
        gpus, size = visible_gpus(), self.placement.processes
        each = len(gpus) // size
        commands = []
        for rank in range(size):
            own = ",".join(gpus[rank * each : (rank + 1) * each])
            variables = [f"CUDA_VISIBLE_DEVICES={own}", f"{process.GPUS}={each}"] if gpus else []
            commands.append(self.rank_command(f"127.0.0.1:{port}", size, rank, *variables))
        return commands
