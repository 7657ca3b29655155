"""A small objective on some of this process's devices."""

import functools
from pathlib import Path

import jax
import numpy as np

from ocl.config.schedule import Schedule
from ocl.distributed.mesh import Devices
from ocl.objectives.base import Batch
from ocl.objectives.registry import create_objective
from ocl.train.gradients import loss_and_gradients
from ocl.train.state import initial_state
from ocl.train.step import compile_step, step_context
from tests.support.models import disturbed, pictures, small_settings

SEED = np.uint32(3)
TEACHER = f"{Path(__file__).with_name('teacher.py')}:MeanTeacher"
SIGMOID = f"{Path(__file__).parents[2]}/examples/custom_objective.py:SigmoidOCL"
EXAMPLES, CLASSES = 10_000, 5


class Case:
    def __init__(self, devices, *overrides):
        self.settings = small_settings(*overrides)
        self.devices = Devices(jax.devices()[:devices])
        self.objective = create_objective(self.settings, EXAMPLES, CLASSES)
        self.params = {part: disturbed(weights) for part, weights in self.objective.init_params().items()}
        self.votes = self.devices.shard(np.zeros(devices, np.int32))
        self.schedule = Schedule.of(self.settings, EXAMPLES)

        def gradients(params, batch, step, progress):
            state, context = (
                self.objective.init_state(params),
                step_context(self.settings, self.devices, step, progress),
            )
            return loss_and_gradients(self.objective, self.devices, params, state, batch, SEED, context)[:2]

        self._gradients = jax.jit(gradients, compiler_options={"xla_backend_optimization_level": 0})  # to save time

    @functools.cached_property
    def batch(self):
        size = self.settings.train.batch_size
        return jax.tree.map(self.devices.shard, batch_of(pictures(size, self.settings.input_size)))

    @functools.cached_property
    def step(self):
        return compile_step(self.objective, self.devices, self.schedule)

    def loss_and_gradients(self, params, step=0, progress=0.0):
        placed = self.devices.place(params, self.devices.layout(params, self.settings.train.shard_weights))
        return jax.device_get(self._gradients(placed, self.batch, step, progress))

    def state(self):
        return initial_state(self.objective, self.schedule, self.devices, self.params)


def batch_of(images):
    indices = np.arange(len(images), dtype=np.int32)
    return Batch(images, indices % CLASSES, indices)
