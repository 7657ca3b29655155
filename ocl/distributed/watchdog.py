"""Ends a job that cannot go on, on every rank, with the cause named."""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from ocl.config.settings import WatchdogSettings
from ocl.distributed.control_plane import ControlPlane
from ocl.distributed.process import ProcessInfo
from ocl.errors import OclError, StoppedError, UnexpectedError, explain, from_status
from ocl.runs.clock import PHASES, SLOW_PHASES, Clock
from ocl.runs.console import log_ending
from ocl.runs.stalls import StallAlarm, raise_if_stalled, stall_alarm
from ocl.runs.stopping import StopRequest, handling_signals

_ROUND_SECONDS = 0.5
_SLOW_PHASE_SECONDS = 1800.0
_FIRST_STEP_SECONDS = 120.0
_JOIN_AFTER_STOP_SECONDS = 15.0
_LEAVE_SECONDS = 20.0
_UNWIND_SECONDS = 30.0  # for the training thread to raise a stall, before the process exits instead
_WAKE = signal.SIGURG  # It is ignored by default, so it does no harm if it arrives after its handler is gone.


class _Stopwatch:
    """Measures how long a counter has stood still, by counting the watchdog's own rounds.

    No rounds pass while Ctrl-Z or a scheduler suspends the whole job, so the job can continue afterwards.
    """

    def __init__(self) -> None:
        self._seen: object = None
        self._seconds = 0.0

    def after_round(self, counter: object) -> float:
        self._seconds = self._seconds + _ROUND_SECONDS if counter == self._seen else 0.0
        self._seen = counter
        return self._seconds


class Watchdog:
    """Watches its block for stalls, and for ranks that are missing, silent or dead.

    In a job of several processes, a failure anywhere makes every process exit through `os._exit`, because the main
    thread may be inside a collective that will never return. In a run of one process, a stall is raised as a
    `StalledError` in the training thread. That process exits only if the thread cannot be woken, as in a device call.
    """

    def __init__(self, process: ProcessInfo, limits: WatchdogSettings, clock: Clock, stop: StopRequest) -> None:
        self.control_plane = ControlPlane(process, self.abort)
        self.on_failure: Callable[[OclError], None] = lambda error: None
        self._limits, self._clock, self._stop = limits, clock, stop
        self._aborting = threading.Lock()
        self._over = threading.Event()
        self._alarm, self._held = StallAlarm(limits.stall_seconds), contextlib.ExitStack()
        self._idle, self._joining, self._stopping = _Stopwatch(), _Stopwatch(), _Stopwatch()
        self._silence = {rank: _Stopwatch() for rank in range(process.size)}

    def __enter__(self) -> "Watchdog":
        self.control_plane.start()
        if self.control_plane.process.size == 1:
            self._held.callback(stall_alarm.reset, stall_alarm.set(self._alarm))
            self._held.enter_context(handling_signals([_WAKE], lambda *_: raise_if_stalled()))
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._held.close()
        if error is None:
            self.control_plane.leave()
        elif self.control_plane.process.size == 1:
            self.on_failure(explain(error))
        elif isinstance(error, OclError) and self.control_plane.process.is_leader:
            self.abort(error)
        else:
            cause = explain(error)
            if isinstance(cause, UnexpectedError):
                time.sleep(2)  # A dead peer shows first as a failed collective, so wait for the real cause.
                with self._aborting:
                    traceback.print_exception(error)
            self.abort(from_status(cause.status, f"On {self.control_plane.name}: {cause}"))
        self._over.set()

    def abort(self, error: OclError, wait_for_latecomers: bool = True) -> NoReturn:
        """Logs and records the error, tells the other ranks, and exits the process with the error's status."""
        self._aborting.acquire()  # The first cause wins. Later callers wait here until the process exits.
        threading.Timer(_LEAVE_SECONDS, os._exit, [error.status]).start()  # in case the file system hangs
        try:
            log_ending(error)
            self.on_failure(error)
            self.control_plane.announce(error, wait_for_latecomers)
        finally:
            os._exit(error.status)

    def _watch(self) -> None:
        while not self._over.wait(_ROUND_SECONDS):
            clock = self._clock
            beat = {"phase": clock.phase, "step": clock.step, "on_peers": clock.on_peers}
            beat["under_way"] = clock.under_way
            beat["idle"] = self._idle.after_round(clock.ticks)
            self.control_plane.send(beat=beat)
            if problem := self._absent() or self._silent() or self._stalled(beat):
                if self.control_plane.process.size > 1 or self._alarm.message:
                    self.abort(problem, wait_for_latecomers=False)
                self._alarm.message = str(problem)
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)  # interrupts a blocking call there
                self._over.wait(_UNWIND_SECONDS)

    def _absent(self) -> OclError | None:
        links, process = self.control_plane.links, self.control_plane.process
        if self.control_plane.assembled.is_set():
            return None
        if self._stopping.after_round(self._stop.reason) > _JOIN_AFTER_STOP_SECONDS and self._stop.reason:
            return StoppedError(f"Stopped before all processes had joined, because {self._stop.reason}.")
        if self._joining.after_round(0) <= self._limits.join_seconds:
            return None
        expected = range(1, process.size) if process.is_leader else [0]
        return OclError(
            f"{', '.join(f'rank {rank}' for rank in expected if rank not in links)} never joined the job at "
            f"{process.address(process.host)} within {self._limits.join_seconds:g} s (watchdog.join_seconds)."
        )

    def _silent(self) -> OclError | None:
        links, limit = list(self.control_plane.links.items()), self._limits.silence_seconds
        quiet = [(self._silence[rank].after_round(link.heard), link) for rank, link in links]
        if silent := [link.name for seconds, link in quiet if seconds > limit and not link.has_left.is_set()]:
            return OclError(
                f"Nothing came from {', '.join(silent)} for {limit:g} s (watchdog.silence_seconds): "
                "the process is frozen, or the link to it is cut."
            )
        return None

    def _stalled(self, own: dict[str, Any]) -> OclError | None:
        if not self.control_plane.process.is_leader:
            return None
        peers = {link.name: link.beat for link in list(self.control_plane.links.values()) if link.beat}
        beats = {self.control_plane.name: own} | peers
        limit = self._limits.stall_seconds
        if any(beat["phase"] in SLOW_PHASES for beat in beats.values()):
            limit = max(limit, _SLOW_PHASE_SECONDS, self._limits.join_seconds)
        elif not all(beat["under_way"] for beat in beats.values()):
            limit = max(limit, _FIRST_STEP_SECONDS)
        if min(beat["idle"] for beat in beats.values()) <= limit:
            return None
        # A rank that is in a step, or in a collective outside a step, is only waiting for the stuck rank.
        stuck = {name: beat for name, beat in beats.items() if beat["phase"] != "steps" and not beat["on_peers"]}
        lowest = min(beat["step"] for beat in beats.values())
        stuck = stuck or {name: beat for name, beat in beats.items() if beat["step"] == lowest}
        places = [
            f"{name} is stuck after step {beat['step']} ({PHASES[beat['phase']]})" for name, beat in stuck.items()
        ]
        return OclError(f"No progress for {limit:g} s (watchdog.stall_seconds): {'; '.join(places[:8])}.")
