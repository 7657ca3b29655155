"""The training loop."""

import collections
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from ocl.config.schedule import Schedule, due
from ocl.config.settings import Settings
from ocl.errors import DivergedError, OclError
from ocl.model.backbone import Weights
from ocl.runs.clock import Clock
from ocl.runs.stopping import StopRequest
from ocl.train.feed import Feed
from ocl.train.mesh import Devices
from ocl.train.profiler import Profiler
from ocl.train.reporter import Reporter
from ocl.train.step import Outputs, Step, TrainState
from ocl.train.storage import Saver

# A step's few scalars are read this many steps after it was sent, so the devices always have work queued.
LAG = 2
GO_ON, SAVE, STOP = VOTES = range(3)  # each process passes one into the step, and all read the strongest

Monitor = Callable[[Weights, int], Mapping[str, float]]


@dataclass
class Loop:
    """Every process runs it. Only the first has a `saver`, a `reporter` and any `profiler`."""

    settings: Settings
    schedule: Schedule
    devices: Devices
    step: Step
    feed: Feed
    monitor: Monitor | None
    clock: Clock
    stop: StopRequest
    saver: Saver | None
    reporter: Reporter | None
    profiler: Profiler | None = None
    _in_flight: collections.deque[Outputs] = field(default_factory=collections.deque)
    _end: int = 0
    _save_agreed: bool = False

    @property
    def _saves_together(self) -> bool:
        """Whether a checkpoint needs weights that only other processes hold."""
        return self.settings.train.shard_weights and self.devices.processes > 1

    def run(self, state: TrainState, monitor_first: bool) -> None:
        """Trains from `clock.step` to the last step, or to the one where all processes agree to stop."""
        devices, sent = self.devices, self.clock.step
        seed = devices.replicate(np.array(self.settings.seed, np.uint32))
        votes = [devices.shard(np.full(devices.count // devices.processes, vote, np.int32)) for vote in VOTES]
        self._end = self.schedule.steps
        if monitor_first and self.monitor:
            self._report({}, self.monitor(state.params, sent))
        self.clock.enter("steps")
        # A lone process needs no vote, and so stops without another step.
        while sent < self._end and not (self.stop.reason and devices.processes == 1):
            try:
                batch = self.feed.take(self._devices_idle)
            except OclError:
                if not self._saves_together:  # the others know nothing of this, and would not take part
                    self._finish(state)  # data that cannot be read costs no finished step
                raise
            if self.profiler:
                self.profiler.before(sent + 1, state)
            state, outputs = self.step(state, batch, seed, votes[self._vote()])
            jax.copy_to_host_async(outputs)
            self._in_flight.append(outputs)
            sent += 1
            monitored = sent == self.schedule.steps or due(sent, self.schedule.monitor_every)
            if monitored and self.monitor:
                self._settle(leave=1)
                self._report(self._read_oldest(), self.monitor(state.params, sent))
            if self._checkpoint_is_due(sent):
                self._save(state)
            self._settle(leave=LAG)
        self._finish(state)

    def _vote(self) -> int:
        if self.stop.reason:
            return STOP
        return SAVE if self._saves_together and self.saver and self.saver.overdue() else GO_ON

    def _devices_idle(self) -> bool:
        return not self._in_flight or self._in_flight[-1].loss.is_ready()  # type: ignore[attr-defined]

    def _settle(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            self._report(self._read_oldest(), {})

    def _read_oldest(self) -> dict[str, float]:
        values = {name: float(value) for name, value in self._in_flight.popleft()._asdict().items()}
        self.clock.step += 1
        self.clock.under_way = True
        self.clock.tick()
        vote = values.pop("vote")
        self._save_agreed |= vote == SAVE
        if vote == STOP:
            # No process sends more than LAG further steps before it reads this vote, so all can end there.
            self._end = min(self._end, self.clock.step + LAG)
        for name in ("loss", "grad_norm"):
            if not math.isfinite(values[name]):
                raise DivergedError(f"The {name} is not finite ({values[name]}) at step {self.clock.step}.")
        return values

    def _report(self, values: Mapping[str, float], scores: Mapping[str, float]) -> None:
        if self.reporter:
            self.reporter.report(self.clock.step, values, scores)

    def _checkpoint_is_due(self, step: int) -> bool:
        intervals = self.settings.checkpoint.every_steps, self.schedule.milestone_every
        is_counted = any(due(step, every) for every in intervals)
        if self._saves_together:  # only the first process's clock counts, and all hear of it at the same step
            return is_counted or self._save_agreed
        return self.saver is not None and (self.saver.overdue() or is_counted)

    def _save(self, state: TrainState) -> None:
        """Saves after the rows of all steps so far are written, and their losses known to be finite."""
        self._settle(leave=0)
        self._save_agreed = False
        with self.clock.during("saving"):
            if self._saves_together:
                with self.clock.waiting_for_peers():
                    state = self.devices.collect(state)
            if self.saver:
                self.saver.save(state, self.clock.step, due(self.clock.step, self.schedule.milestone_every))

    def _finish(self, state: TrainState) -> None:
        self._save(state)
        self.clock.enter("saving")
        if self.saver:
            self.saver.wait()
