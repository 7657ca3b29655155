"""A small objective on some of this process's devices."""

import functools

import jax
import numpy as np

from ocl.config.schedule import Schedule
from ocl.objectives.base import Batch
from ocl.objectives.table import objective_of
from ocl.train.gradients import loss_and_gradients
from ocl.train.mesh import Devices
from ocl.train.step import TrainState, compile_step
from tests.support.models import disturbed, pictures, small_settings

SEED = np.uint32(3)
CLASSES = 5


class Case:
    def __init__(self, devices, *overrides):
        self.settings = small_settings(*overrides)
        self.devices = Devices(jax.devices()[:devices])
        self.objective = objective_of(self.settings, CLASSES)
        self.params = {part: disturbed(weights) for part, weights in self.objective.initial_params().items()}
        self.votes = self.devices.shard(np.zeros(devices, np.int32))
        gradients = functools.partial(loss_and_gradients, self.objective, self.devices)
        self._gradients = jax.jit(gradients, compiler_options={"xla_backend_optimization_level": 0})  # to save time

    @functools.cached_property
    def batch(self):
        size = self.settings.train.batch_size
        labels = np.arange(size, dtype=np.int32) % CLASSES
        return Batch(self.devices.shard(pictures(size, self.settings.input_size)), self.devices.shard(labels))

    @functools.cached_property
    def step(self):
        schedule = Schedule.of(self.settings, 10_000)
        return compile_step(self.objective, self.devices, schedule, TrainState.fresh(self.params))

    def loss_and_gradients(self, params, step=0, progress=0.0):
        return jax.device_get(self._gradients(self._placed(params), self.batch, SEED, step, progress))[:2]

    def state(self):
        return self._placed(TrainState.fresh(self.params))

    def _placed(self, tree):
        return self.devices.place(tree, self.devices.layout(tree, self.settings.train.shard_weights))
