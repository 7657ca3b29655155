"""The training step on random images that are already on the devices, for timing it."""

import time

import numpy as np
from jaxtyping import Array, Float

from ocl.config.schedule import Schedule
from ocl.config.settings import Settings
from ocl.data.pixels import PixelFormat
from ocl.objectives.base import Batch
from ocl.objectives.table import objective_of
from ocl.train.mesh import Devices
from ocl.train.step import TrainState, compile_step

_CLASSES = 1000  # for a classifier


class SyntheticStep:
    def __init__(self, settings: Settings, devices: Devices, schedule: Schedule) -> None:
        """Compiles it. `settings` must hold the devices' choices."""
        objective, rows, size = objective_of(settings, _CLASSES), settings.train.batch_size, settings.input_size
        state, pixels = TrainState.fresh(objective.initial_params()), PixelFormat.of(settings.data)
        began = time.perf_counter()
        self.compiled = compile_step(objective, devices, schedule, state)
        self.compile_seconds = time.perf_counter() - began
        self._state = devices.place(state, devices.layout(state, settings.train.shard_weights))
        images = np.random.default_rng(0).integers(256, size=(rows, size, size, pixels.channels), dtype=np.uint8)
        self._batch = Batch(devices.shard(images.astype(pixels.dtype)), devices.shard(np.zeros(rows, np.int32)))
        self._seed, self._votes = (
            devices.replicate(np.zeros((), np.uint32)),
            devices.shard(np.zeros(devices.count, np.int32)),
        )

    def __call__(self, batch: Batch | None = None) -> Float[Array, ""]:
        """Sends a step, on `batch` if one is given. Reading the loss waits for it."""
        self._state, outputs = self.compiled(self._state, batch or self._batch, self._seed, self._votes)
        return outputs.loss
