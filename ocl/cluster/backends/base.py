"""What a back end provides. The defaults suit one with no scheduler, whose supervisor runs on this machine."""

import subprocess
import sys
import time
from abc import ABC, abstractmethod
from typing import IO, ClassVar

from ocl.cluster import member
from ocl.cluster.job import Job
from ocl.cluster.placement import Placement
from ocl.runs import lock


class Backend(ABC):
    program: ClassVar[str] = "bash"  # what must be installed to submit
    python: ClassVar[str] = sys.executable

    def __init__(self, job: Job) -> None:
        self.job, self.placement, self.run = job, job.placement, job.run

    @classmethod
    @abstractmethod
    def complete(cls, placement: Placement) -> Placement:
        """Checks the options, and fills in those that were left out."""

    @abstractmethod
    def devices(self) -> int:
        """The number of devices or, where that is unknown, a number that divides it."""

    @abstractmethod
    def commands(self, port: int) -> list[list[str]]:
        """What the supervisor runs, side by side, for one attempt."""

    def files(self) -> dict[str, str]:
        """The scripts in the run folder's `job/`."""
        return {"rank.sh": self.job.render("rank.sh.j2")}

    def submission(self) -> list[str]:
        return self.job.supervisor

    def start(self, job_lock: IO[bytes]) -> str:
        """Submits the job, and says what it is called. The supervisor inherits the lock, and so shows it is alive."""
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
        """`queued` or `running`, or None once the job is gone."""
        held = lock.is_held(self.job.lock)
        if held is None:
            held = time.time() - self.job.lock.stat().st_mtime < lock.STALE_SECONDS
        return "running" if held else None

    def queue_seconds(self) -> float:
        return 0.0

    def requeue(self) -> bool:
        """Puts a job that stopped with a checkpoint back in the queue, if there is one and the job is still wanted."""
        return False

    def dequeue(self) -> bool:
        """Withdraws the job if it has not started."""
        return False

    def rank_command(self, coordinator: str, size: int, rank: int, *variables: str) -> list[str]:
        place = [f"{name}={value}" for name, value in zip(member.VARIABLES, (coordinator, size, rank), strict=True)]
        return ["env", *place, f"{member.JOB}={self.job.id}", *variables, "bash", str(self.run.job / "rank.sh")]
