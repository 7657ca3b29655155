"""A process of its own for the trials, so that a kernel that crashes or hangs cannot take the job down."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe

import jax

from ocl.model.compute import Compute
from ocl.runs.stopping import blocking_signals
from ocl.train.kernels.candidates import Workload
from ocl.train.kernels.trial import Measurement, measure

_LONGEST_REASON = 300
_PARTING_SECONDS = 10
_POLL_SECONDS = 0.1


class TrialError(Exception):
    """A trial gave no result. The message is a clause that says why, such as "it crashed with SIGSEGV"."""

    @property
    def is_out_of_memory(self) -> bool:
        """Whether the trial ran out of memory."""
        return any(words in str(self) for words in ("RESOURCE_EXHAUSTED", "ut of memory", "ALLOC_FAILED", "SIGKILL"))

    @property
    def may_pass(self) -> bool:
        """Whether a busy machine could be the cause, and not the kernel."""
        return self.is_out_of_memory or "watchdog.kernel_seconds" in str(self)


class TrialWorker:
    """Runs trials in a child process. After a failure the next trial gets a new one, since a GPU's errors stick."""

    def __init__(self, gpu: int | None, while_waiting: Callable[[], None]) -> None:
        """The child uses the visible GPU of that number. `while_waiting` is called often, and may raise."""
        self._gpu, self._while_waiting = gpu, while_waiting
        self._held: contextlib.ExitStack | None = None

    def measure(self, compute: Compute, workloads: Sequence[Workload], seconds: float) -> Measurement:
        """Raises `TrialError` if the trial fails, or takes longer than `seconds`."""
        if self._held is None:
            self._start()
        try:
            self._link.send((compute, workloads))
            # Polls are counted in place of time, so that a job that was suspended as a whole wakes unharmed.
            for _ in range(round(seconds / _POLL_SECONDS)):
                if self._link.poll(_POLL_SECONDS):
                    break
                self._while_waiting()
            else:
                raise TimeoutError
            answer = self._link.recv()
        except TimeoutError:
            answer = f"it did not finish in {seconds:g} s (watchdog.kernel_seconds)"
        except (EOFError, ConnectionError):
            answer = self._crash()
        if isinstance(answer, str):
            self.close()
            raise TrialError(" ".join(answer.split())[:_LONGEST_REASON].rstrip("."))
        return answer

    @property
    def is_running(self) -> bool:
        """Whether the child process has been started and has not failed."""
        return self._held is not None

    def close(self) -> None:
        """Ends the child process, if there is one."""
        if self._held:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may linger
                self._process.wait(_PARTING_SECONDS)
            self._held.close()
            self._held = None

    def _start(self) -> None:
        held = contextlib.ExitStack()
        self._link, theirs = Pipe()
        held.enter_context(self._link)
        self._output = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [
            sys.executable,
            "-P",
            "-m",
            __name__,
            str(theirs.fileno()),
            "all" if self._gpu is None else str(self._gpu),
        ]
        # The child inherits this mask. A scheduler's SIGTERM reaches it too, and must not look like a kernel's crash.
        with theirs, blocking_signals():
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                # The job's own process holds the GPU too, so the child takes only the memory that it needs.
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._held = held

    def _crash(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_PARTING_SECONDS)
        status = self._process.returncode or 0
        self._output.seek(0)
        last_words = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = signal.Signals(-status).name if status < 0 else f"status {status}"
        return ": ".join([f"it crashed with {cause}", *last_words])


def _serve(link: Connection) -> None:
    with contextlib.suppress(EOFError):
        while True:
            compute, workloads = link.recv()
            try:
                link.send(measure(compute, workloads))
            except Exception as error:
                link.send(f"it failed with {type(error).__name__}: {error}")


def _leave_with(parent: int) -> None:
    """A hung trial must not hold the GPU after its job was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    jax.config.update("jax_cuda_visible_devices", sys.argv[2])
    threading.Thread(target=_leave_with, args=(os.getppid(),), daemon=True).start()
    _serve(Connection(int(sys.argv[1])))
