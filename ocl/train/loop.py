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
from ocl.train.reporter import Reporter
from ocl.train.step import Outputs, Step, TrainState
from ocl.train.storage import Saver

# A step's few scalars are read this many steps after it was sent, so the devices always have work queued.
LAG = 2

Monitor = Callable[[Weights, int], Mapping[str, float]]


@dataclass
class Loop:
    """Every process runs it. Only the first has a `saver` and a `reporter`."""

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
    _in_flight: collections.deque[Outputs] = field(default_factory=collections.deque)
    _end: int = 0

    def run(self, state: TrainState, monitor_first: bool) -> None:
        """Trains from `clock.step` to the last step, or to the one where all processes agree to stop."""
        devices, sent = self.devices, self.clock.step
        seed = devices.replicate(np.array(self.settings.seed, np.uint32))
        votes = [devices.shard(np.full(devices.count // devices.processes, vote)) for vote in (False, True)]
        self._end = self.schedule.steps
        if monitor_first and self.monitor:
            self._report({}, self.monitor(state.params, sent))
        self.clock.enter("steps")
        # A lone process needs no vote, and so stops without another step.
        while sent < self._end and not (self.stop.reason and devices.processes == 1):
            try:
                batch = self.feed.take(self._devices_idle)
            except OclError:
                self._finish(state)  # data that cannot be read costs no finished step
                raise
            state, outputs = self.step(state, batch, seed, votes[self.stop.reason is not None])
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
        if values.pop("stop"):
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
        return self.saver is not None and (self.saver.overdue() or any(due(step, every) for every in intervals))

    def _save(self, state: TrainState) -> None:
        """Saves after the rows of all steps so far are written, and their losses known to be finite."""
        self._settle(leave=0)
        if self.saver:
            with self.clock.during("saving"):
                self.saver.save(state, self.clock.step, due(self.clock.step, self.schedule.milestone_every))

    def _finish(self, state: TrainState) -> None:
        self._save(state)
        self.clock.enter("saving")
        if self.saver:
            self.saver.wait()
