"""What a process is doing now, and where its time has gone."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

import psutil

PHASES = {
    "startup": "starting up",
    "compiling": "compiling",
    "steps": "training steps",
    "input": "waiting for input",
    "saving": "saving",
    "monitoring": "monitoring",
}
SLOW_PHASES = ("startup", "compiling")  # they cannot report progress, and may rightly take long


def process_age() -> float:
    """Seconds since this process began, so that starting Python counts too."""
    began = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux gives the time of boot only to the second, but the uptime exactly
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (began - psutil.boot_time())
    return time.time() - began


def seconds_left(seconds: Mapping[str, float], steps_done: int, steps_to_go: int) -> float | None:
    """The time to the last step, at the pace of an attempt that has spent `seconds` on `steps_done`."""
    if steps_done <= 0 or steps_to_go <= 0:
        return None
    return (sum(seconds.values()) - seconds["startup"] - seconds["compiling"]) / steps_done * steps_to_go


class Clock:
    """The training thread sets the phase. The ledger and the watchdog read it from their own threads."""

    def __init__(self, age: float = 0.0) -> None:
        self.started = time.time() - age
        self.phase = "startup"
        self.step = 0  # the last one that has finished
        self.ticks = 0  # rises with every sign of progress
        self.under_way = False  # until a step has finished, data workers and collectives may still be starting
        self.on_peers = False  # blocked on the other processes, and so not the cause of a stall
        self._since = time.monotonic() - age
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._lock = threading.Lock()

    def enter(self, phase: str) -> None:
        with self._lock:
            now = time.monotonic()
            self._seconds[self.phase] += now - self._since
            self.phase, self._since = phase, now

    def tick(self) -> None:
        self.ticks += 1

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before = self.phase
        self.tick()
        self.enter(phase)
        try:
            yield
        finally:
            self.tick()
            self.enter(before)

    @contextlib.contextmanager
    def waiting_for_peers(self) -> Iterator[None]:
        self.on_peers = True
        try:
            yield
        finally:
            self.on_peers = False

    def seconds(self) -> dict[str, float]:
        """Time by phase. The phases add up to the clock's whole life."""
        with self._lock:
            return self._seconds | {self.phase: self._seconds[self.phase] + time.monotonic() - self._since}
