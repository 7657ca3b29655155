"""A Slurm job. Its batch script is the supervisor, and each attempt is one `srun`."""

import os
import subprocess
from typing import IO

from ocl.errors import InputError, OclError
from ocl.launch.backends import slurm_request
from ocl.launch.backends.base import Backend
from ocl.runs.files import read_json, write_json

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SUSPENDED"}
_ACTIVE = {"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "STOPPED", "RESIZING"}


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    # A user's own SQUEUE_* variables would filter or reshape the answer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return subprocess.run(command, capture_output=True, text=True, env=environment | {"SLURM_TIME_FORMAT": "%s"})


class Slurm(Backend):
    """Submits the job with `sbatch`, and runs one process on each node."""

    program = "sbatch"
    complete = staticmethod(slurm_request.complete)

    def devices(self) -> int:
        return self.placement.nodes * (self.placement.gpus_per_node or 1)

    def files(self) -> dict[str, str]:
        options = slurm_request.directives(self.placement, self.run)
        batch = self.job.render("slurm.sbatch.j2", options=options, supervisor=self.job.supervisor)
        return {"job.sbatch": batch, "rank.sh": self.job.render("slurm-rank.sh.j2")}

    def commands(self, port: int) -> list[list[str]]:
        # The ranks end together by themselves, with statuses that the supervisor needs: Slurm must not kill them.
        srun = ["srun", f"--ntasks={self.placement.nodes}", "--export=ALL", "--kill-on-bad-exit=0", "--wait=30"]
        return [["env", f"OCL_PORT={port}", f"OCL_JOB={self.job.id}", *srun, "bash", str(self.run.job / "rank.sh")]]

    def submission(self) -> list[str]:
        # SBATCH_* variables override a script's lines, but not these flags.
        chosen = {"partition": self.placement.partition, "account": self.placement.account, "time": self.placement.time}
        flags = [f"--{name}={value}" for name, value in chosen.items() if value]
        return ["sbatch", "--parsable", *flags, str(self.run.job / "job.sbatch")]

    def start(self, job_lock: IO[bytes]) -> str:
        answer = subprocess.run(self.submission(), capture_output=True, text=True)
        if answer.returncode:
            raise InputError(f"Slurm refused the job: {' '.join(answer.stderr.split())}")
        number = answer.stdout.split()[-1].partition(";")[0]
        write_json(self.run.job / "slurm.json", {"job": self.job.id, "number": number})
        return f"Slurm job {number}"

    def state(self) -> str | None:
        state = self._query("%T")
        return "queued" if state in _WAITING else "running" if state in _ACTIVE else None

    def queue_seconds(self) -> float:
        try:
            submitted, started = map(float, self._query("%V %S").split())  # A requeue resets the time of submission.
        except (ValueError, OclError):
            return 0.0
        return max(started - submitted, 0.0)

    def requeue(self) -> bool:
        # If the job is not RUNNING, Slurm has ended it. A cancelled job stays ended, and preemption requeues.
        at_time_limit = self._query("%L") in ("0:00", "INVALID")
        if self._query("%T") != "RUNNING" and not at_time_limit:
            return False
        answer = _slurm("scontrol", "requeue", self._number())
        if answer.returncode:
            raise OclError(f"Slurm did not requeue the job ({answer.stderr.strip()}). Submit it again to continue.")
        return True

    def dequeue(self) -> bool:
        return self.state() == "queued" and _slurm("scancel", self._number()).returncode == 0

    def _number(self) -> str:
        saved = read_json(self.run.job / "slurm.json")
        return saved["number"] if saved and saved["job"] == self.job.id else ""

    def _query(self, fields: str) -> str:
        """squeue's answer for this job, which is empty once Slurm has forgotten it."""
        if not self._number():
            return ""
        try:
            answer = _slurm("squeue", "--noheader", "--states=all", f"--jobs={self._number()}", f"--format={fields}|%o")
        except FileNotFoundError:
            raise OclError("Cannot ask Slurm about this run's job: squeue is not on the PATH.") from None
        if answer.returncode and "Invalid job id" not in answer.stderr:
            raise OclError(f"Cannot ask Slurm about this run's job: {answer.stderr.strip()}")
        values, _, script = answer.stdout.strip().partition("|")
        return values if script.endswith("/job/job.sbatch") else ""  # Slurm eventually reuses job numbers.
