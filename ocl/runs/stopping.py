"""Requests to save and stop: signals, and the file that `ocl cancel` and a job's supervisor write."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from ocl.errors import StoppedError
from ocl.runs.files import write_atomically
from ocl.runs.folder import RunFolder

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
CANCELLED = "it was cancelled"
OVER_BUDGET = "it reached train.max_device_hours"
TOO_DAMAGED = "the share of damaged files passed data.max_damaged"


def request_stop(run: RunFolder, reason: str) -> None:
    write_atomically(run.stop_request, reason.encode())


def requested_stop(run: RunFolder) -> str | None:
    try:
        return run.stop_request.read_text() or CANCELLED
    except FileNotFoundError:
        return None


class StopRequest:
    """Within its block, a signal only sets `reason`. The loop acts on it between steps."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._first_interrupt: float | None = None
        self._handlers: dict[int, Any] = {}
        self._over = threading.Event()

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def poll(self, look: Callable[[], str | None]) -> None:
        """Asks `look` for a reason twice a second, on a thread, as a shared file system can be slow."""

        def watch() -> None:
            while not self.reason and not self._over.wait(0.5):
                with contextlib.suppress(OSError):
                    self.reason = look() or self.reason

        threading.Thread(target=watch, name="stop requests", daemon=True).start()

    def _on_signal(self, number: int, frame: object) -> None:
        self.reason = self.reason or f"it received {signal.Signals(number).name}"
        if number != signal.SIGINT:
            return
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving a checkpoint. Press Ctrl-C again to leave without it.\n")
        elif time.monotonic() - self._first_interrupt > 1:  # a launcher may pass one Ctrl-C on a second time
            raise StoppedError("Stopped by a second Ctrl-C. The same command resumes from the last checkpoint.")
