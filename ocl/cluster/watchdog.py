"""Ends a job that cannot go on, on every rank, with the cause named."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from ocl.cluster.member import Member
from ocl.cluster.team import Team
from ocl.config.settings import WatchdogSettings
from ocl.errors import OclError, StoppedError, UnexpectedError, explain, from_status
from ocl.runs.clock import PHASES, SLOW_PHASES, Clock
from ocl.runs.console import log_ending
from ocl.runs.stopping import StopRequest

_ROUND_SECONDS = 0.5
_SLOW_PHASE_SECONDS = 1800.0
_FIRST_STEP_SECONDS = 120.0
_JOIN_AFTER_STOP_SECONDS = 15.0
_LEAVE_SECONDS = 20.0


class _Stopwatch:
    """How long a counter has stood still, in the watchdog's own rounds.

    A job that was suspended as a whole, by Ctrl-Z or by a scheduler, has had no rounds, and so wakes unharmed.
    """

    def __init__(self) -> None:
        self._seen: object = None
        self._seconds = 0.0

    def after_round(self, counter: object) -> float:
        self._seconds = self._seconds + _ROUND_SECONDS if counter == self._seen else 0.0
        self._seen = counter
        return self._seconds


class Watchdog:
    """Guards its block. In a job of several processes, a failure anywhere makes each of them exit.

    They leave through `os._exit`, because the main thread may be inside a collective that will never return.
    """

    def __init__(self, member: Member, limits: WatchdogSettings, clock: Clock, stop: StopRequest) -> None:
        self.team = Team(member, self.abort)
        self.on_failure: Callable[[OclError], None] = lambda error: None
        self._limits, self._clock, self._stop = limits, clock, stop
        self._aborting = threading.Lock()
        self._over = threading.Event()
        self._idle, self._joining, self._stopping = _Stopwatch(), _Stopwatch(), _Stopwatch()
        self._silence = {rank: _Stopwatch() for rank in range(member.size)}

    def __enter__(self) -> "Watchdog":
        self.team.start()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.team.leave()
        elif self.team.member.size == 1:
            self.on_failure(explain(error))
        elif isinstance(error, OclError) and self.team.member.leads:
            self.abort(error)
        else:
            cause = explain(error)
            if isinstance(cause, UnexpectedError):
                time.sleep(2)  # a dead peer shows first as a failed collective: let the real cause arrive
                with self._aborting:
                    traceback.print_exception(error)
            self.abort(from_status(cause.status, f"On {self.team.name}: {cause}"))
        self._over.set()

    def abort(self, error: OclError, wait_for_latecomers: bool = True) -> NoReturn:
        self._aborting.acquire()  # the first cause wins, and later ones wait here for the exit
        threading.Timer(_LEAVE_SECONDS, os._exit, [error.status]).start()  # in case the file system hangs
        try:
            log_ending(error)
            self.on_failure(error)
            self.team.announce(error, wait_for_latecomers)
        finally:
            os._exit(error.status)

    def _watch(self) -> None:
        while not self._over.wait(_ROUND_SECONDS):
            clock = self._clock
            beat = {"phase": clock.phase, "step": clock.step, "on_peers": clock.on_peers}
            beat["under_way"] = clock.under_way
            beat["idle"] = self._idle.after_round(clock.ticks)
            self.team.send(beat=beat)
            if problem := self._absent() or self._silent() or self._stalled(beat):
                self.abort(problem, wait_for_latecomers=False)

    def _absent(self) -> OclError | None:
        team, member = self.team, self.team.member
        if team.assembled.is_set():
            return None
        if self._stopping.after_round(self._stop.reason) > _JOIN_AFTER_STOP_SECONDS and self._stop.reason:
            return StoppedError(f"Stopped before all processes had joined, because {self._stop.reason}.")
        if self._joining.after_round(0) <= self._limits.join_seconds:
            return None
        expected = range(1, member.size) if member.leads else [0]
        return OclError(
            f"{', '.join(f'rank {rank}' for rank in expected if rank not in team.links)} never joined the job at "
            f"{member.address(member.host)} within {self._limits.join_seconds:g} s (watchdog.join_seconds)."
        )

    def _silent(self) -> OclError | None:
        links, limit = list(self.team.links.items()), self._limits.silence_seconds
        quiet = [(self._silence[rank].after_round(link.heard), link) for rank, link in links]
        if silent := [link.name for seconds, link in quiet if seconds > limit and not link.has_left.is_set()]:
            return OclError(
                f"Nothing came from {', '.join(silent)} for {limit:g} s (watchdog.silence_seconds): "
                "the process is frozen, or the link to it is cut."
            )
        return None

    def _stalled(self, own: dict[str, Any]) -> OclError | None:
        if not self.team.member.leads:
            return None
        beats = {self.team.name: own} | {link.name: link.beat for link in list(self.team.links.values()) if link.beat}
        limit = self._limits.stall_seconds
        if any(beat["phase"] in SLOW_PHASES for beat in beats.values()):
            limit = max(limit, _SLOW_PHASE_SECONDS, self._limits.join_seconds)
        elif not all(beat["under_way"] for beat in beats.values()):
            limit = max(limit, _FIRST_STEP_SECONDS)
        if min(beat["idle"] for beat in beats.values()) <= limit:
            return None
        # The others wait for the stuck rank in a step, or in a collective outside one.
        stuck = {name: beat for name, beat in beats.items() if beat["phase"] != "steps" and not beat["on_peers"]}
        lowest = min(beat["step"] for beat in beats.values())
        stuck = stuck or {name: beat for name, beat in beats.items() if beat["step"] == lowest}
        places = [
            f"{name} is stuck after step {beat['step']} ({PHASES[beat['phase']]})" for name, beat in stuck.items()
        ]
        return OclError(f"No progress for {limit:g} s (watchdog.stall_seconds): {'; '.join(places[:8])}.")
