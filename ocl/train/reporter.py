"""Turning finished steps into metric rows and progress."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ocl.config.schedule import due
from ocl.config.settings import Settings
from ocl.runs.clock import Clock, seconds_left
from ocl.runs.console import ProgressDisplay, log

Writer = Callable[[dict[str, Any]], None]

_JUDGED_AFTER_SECONDS = 20.0
_STARVED = 0.1  # the share of training time


class Reporter:
    """Passes a row of metrics to each writer when one is due, shows progress, and warns of slow input."""

    def __init__(
        self, settings: Settings, steps: int, clock: Clock, writers: Sequence[Writer], display: ProgressDisplay
    ):
        self._settings, self._steps, self._clock = settings, steps, clock
        self._writers, self._display = writers, display
        self._first_step = self._row_step = clock.step
        self._row_seconds = 0.0
        self._under_way: Mapping[str, float] | None = None  # the times at the first step, by when workers have started
        self._warned = False

    def report(self, step: int, values: Mapping[str, float], scores: Mapping[str, float]) -> None:
        """Reports a finished step. `values` come from the step, and `scores` from the monitor if it ran."""
        seconds = self._clock.seconds()
        row = None
        if scores or step == self._steps or due(step, self._settings.log.every_steps):
            row = {"step": step, **values}
            training = seconds["steps"] + seconds["input"]
            if step > self._row_step:
                images = (step - self._row_step) * self._settings.train.batch_size
                row["images_per_second"] = images / (training - self._row_seconds)
            self._row_step, self._row_seconds = step, training
            row |= scores
            for write in self._writers:
                write(dict(row))
        self._display.update(step, seconds_left(seconds, step - self._first_step, self._steps - step), row)
        if step > self._first_step and not self._warned:
            self._check_input(seconds)

    def _check_input(self, seconds: Mapping[str, float]) -> None:
        self._under_way = self._under_way or seconds
        waited, worked = (seconds[phase] - self._under_way[phase] for phase in ("input", "steps"))
        if waited + worked >= _JUDGED_AFTER_SECONDS and waited > _STARVED * (waited + worked):
            self._warned = True
            log.warning(
                "The devices wait for input %.0f%% of the time. Give the job more cores, or train from a smaller copy "
                "of the images (`ocl data pack`). `ocl bench` measures the input and the step apart.",
                100 * waited / (waited + worked),
            )
