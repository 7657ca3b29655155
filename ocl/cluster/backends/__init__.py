"""The back ends, by the name that `--on` takes."""

from ocl.cluster.backends.base import Backend
from ocl.cluster.backends.local import Local
from ocl.cluster.backends.slurm import Slurm
from ocl.cluster.backends.ssh import Ssh
from ocl.cluster.backends.tpu import Tpu
from ocl.cluster.job import Job
from ocl.errors import InputError

BACKENDS: dict[str, type[Backend]] = {"local": Local, "ssh": Ssh, "slurm": Slurm, "tpu": Tpu}


def backend_named(name: str) -> type[Backend]:
    if name not in BACKENDS:
        raise InputError(f"--on must be one of {', '.join(BACKENDS)}, but is {name!r}.")
    return BACKENDS[name]


def backend_of(job: Job) -> Backend:
    return backend_named(job.placement.on)(job)
