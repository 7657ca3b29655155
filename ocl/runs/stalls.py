"""Raising an exception in a training thread whose run has stopped making progress."""

from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult
from typing import Any

from ocl.errors import OclError


class StalledError(OclError):
    """A run of one process made no progress for `watchdog.stall_seconds`. The thread that is stuck stays stuck."""


@dataclass
class StallAlarm:
    """How the watchdog of a run of one process tells the training thread that the run has stalled.

    Attributes:
        limit: The seconds that one read of the data may take.
        message: The watchdog's description of the stall, once the watchdog has found a stall.
        raised: Whether the error has been raised. It is raised only once, so that it cannot interrupt the last save.
        reading: Whether the training thread is waiting for a read of the data.
    """

    limit: float
    message: str | None = None
    raised: bool = False
    reading: bool = False


stall_alarm: ContextVar[StallAlarm | None] = ContextVar("stall_alarm", default=None)


def raise_if_stalled(read_seconds: float = 0.0) -> None:
    """Raises `StalledError` if this thread's run has stalled, or if a read that has taken `read_seconds` is too slow.

    Code that waits for data calls this between short waits. Outside a run of one process, it does nothing.
    """
    alarm = stall_alarm.get()
    if alarm and not alarm.raised and (alarm.message or read_seconds > alarm.limit):
        alarm.raised = True
        # The watchdog and the read have the same limit, so either can notice a stuck read first.
        slow_read = f"No progress for {alarm.limit:g} s (watchdog.stall_seconds): a read of the data is stuck."
        raise StalledError(slow_read if alarm.reading else alarm.message)


def result_unless_stalled(read: AsyncResult) -> Any:
    """Waits for a read that another thread is making. Time is counted in rounds, so a suspended run does not stall."""
    alarm, seconds = stall_alarm.get(), 0.0
    if alarm is None:
        return read.get()
    raise_if_stalled()  # A stall from before this read must not be blamed on it.
    alarm.reading = True
    try:
        while not read.ready():
            raise_if_stalled(seconds)
            read.wait(0.5)
            seconds += 0.5
    finally:
        alarm.reading = False
    return read.get()
