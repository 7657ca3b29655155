"""The interface of a back end. The defaults assume no scheduler, and a supervisor on this machine."""

import subprocess
import sys
import time
from abc import ABC, abstractmethod
from typing import IO, ClassVar

from ocl.distributed import process
from ocl.launch.job import Job
from ocl.launch.placement import Placement
from ocl.runs import lock


class Backend(ABC):
    """A way to run a job's processes. Each subclass serves one value of `--on`.

    Attributes:
        program: The program that must be installed to submit a job.
        python: The hosts' Python, unless `--python` is given.
    """

    program: ClassVar[str] = "bash"
    python: ClassVar[str] = sys.executable

    def __init__(self, job: Job) -> None:
        self.job, self.placement, self.run = job, job.placement, job.run

    @staticmethod
    @abstractmethod
    def complete(placement: Placement) -> Placement:
        """Checks the options, and fills in those that were left out."""

    @abstractmethod
    def devices(self) -> int:
        """Returns the number of devices or, if that is unknown, a number that divides it."""

    @abstractmethod
    def commands(self, port: int) -> list[list[str]]:
        """Returns the commands that the supervisor runs side by side for one attempt."""

    def files(self) -> dict[str, str]:
        """Returns the scripts for the run folder's `job/`, by file name."""
        return {"rank.sh": self.job.render("rank.sh.j2")}

    def submission(self) -> list[str]:
        """Returns the command that starts the job."""
        return self.job.supervisor

    def start(self, job_lock: IO[bytes]) -> str:
        """Submits the job, and returns its name. The supervisor inherits the lock, which shows that it is alive."""
        with (self.run.logs / "job.log").open("ab") as log:
            supervisor = subprocess.Popen(
                self.submission(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[job_lock.fileno()],
            )
        return f"a job, supervised by process {supervisor.pid} on this machine"

    def state(self) -> str | None:
        """Returns `queued` or `running`, or None once the job is gone."""
        held = lock.is_held(self.job.lock)
        if held is None:
            held = time.time() - self.job.lock.stat().st_mtime < lock.STALE_SECONDS
        return "running" if held else None

    def queue_seconds(self) -> float:
        """Returns how long the job waited in a scheduler's queue."""
        return 0.0

    def requeue(self) -> bool:
        """Puts a stopped job back in the scheduler's queue, unless it was cancelled. Returns whether it did so."""
        return False

    def dequeue(self) -> bool:
        """Withdraws the job if it has not started. Returns whether it did so."""
        return False

    def rank_command(self, coordinator: str, size: int, rank: int, *variables: str) -> list[str]:
        """Returns the command that runs one rank, with further environment `variables` as `NAME=VALUE`."""
        place = [f"{name}={value}" for name, value in zip(process.VARIABLES, (coordinator, size, rank), strict=True)]
        return ["env", *place, f"{process.JOB}={self.job.id}", *variables, "bash", str(self.run.job / "rank.sh")]
