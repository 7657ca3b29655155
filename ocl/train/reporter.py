"""Turning finished steps into metric rows and progress."""

from collections.abc import Mapping

from ocl.config.schedule import due
from ocl.config.settings import Settings
from ocl.runs.clock import Clock, seconds_left
from ocl.runs.console import ProgressDisplay
from ocl.runs.metrics import MetricsLog


class Reporter:
    def __init__(self, settings: Settings, steps: int, clock: Clock, metrics: MetricsLog, display: ProgressDisplay):
        self._settings, self._steps, self._clock = settings, steps, clock
        self._metrics, self._display = metrics, display
        self._first_step = self._row_step = clock.step
        self._row_seconds = 0.0

    def report(self, step: int, values: Mapping[str, float], scores: Mapping[str, float]) -> None:
        """`values` are the step's own, and `scores` the monitor's if it ran."""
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
            self._metrics.write(row)
        self._display.update(step, seconds_left(seconds, step - self._first_step, self._steps - step), row)
