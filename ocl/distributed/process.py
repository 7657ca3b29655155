"""A process's place in a job, from the three variables that any launcher can set."""

import ipaddress
import os
import socket
from dataclasses import dataclass

from ocl.errors import InputError

COORDINATOR, PROCESSES, RANK = VARIABLES = ("OCL_COORDINATOR", "OCL_NUM_PROCESSES", "OCL_PROCESS_ID")
# Only `ocl submit` sets these variables: the job's name, and the number of GPUs that it got for this process.
JOB, GPUS = "OCL_JOB", "OCL_GPUS"


def is_loopback(host: str) -> bool:
    """Returns whether a host name or address is this machine's loopback."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class ProcessInfo:
    """A process's place in its job.

    Attributes:
        host: The host on which rank 0 listens.
        port: The port on which rank 0 listens.
        size: The number of processes.
        rank: This process's number, from 0.
        job: The job's id, if `ocl submit` started the job.
        gpus: The number of GPUs that `ocl submit` reserved for this process.
    """

    host: str = "127.0.0.1"
    port: int = 0
    size: int = 1
    rank: int = 0
    job: str = ""
    gpus: int = 0

    @classmethod
    def from_environment(cls) -> "ProcessInfo":
        """Reads the `OCL_*` variables. Without them, this process is a job of its own."""
        job = os.environ.get(JOB, "")
        given = [os.environ.get(name, "").strip() for name in VARIABLES]
        if not any(given):
            return cls(job=job)
        if missing := [name for name, value in zip(VARIABLES, given, strict=True) if not value]:
            raise InputError(f"To join a job, set all of {', '.join(VARIABLES)}. Not set: {', '.join(missing)}.")
        address, size, rank = given
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise InputError(f"{COORDINATOR} must be HOST:PORT, but is {address!r}.")
        if not (size.isdecimal() and rank.isdecimal() and int(rank) < int(size)):
            raise InputError(f"{RANK} ({rank}) must be a number from 0 to one below {PROCESSES} ({size}).")
        return cls(host.strip("[]"), int(port), int(size), int(rank), job, int(os.environ.get(GPUS, 0)))

    @property
    def is_leader(self) -> bool:
        """Whether this process is rank 0."""
        return self.rank == 0

    @property
    def listen_host(self) -> str:
        """The address on which rank 0 listens, which is loopback unless the job spans hosts.

        Otherwise it is every interface, because a host's own name may resolve to an address that no peer can reach.
        """
        if is_loopback(self.host):
            return self.host
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"

    def address(self, host: str) -> str:
        """Returns `HOST:PORT` for the job's port, with brackets around an IPv6 address."""
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
