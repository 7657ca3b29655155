from types import SimpleNamespace

import jax
import jax.numpy as jnp

from ocl.config.schedule import Schedule
from ocl.distributed.mesh import Devices
from ocl.runs.clock import Clock
from ocl.runs.stopping import StopRequest
from ocl.train.loop import Loop
from ocl.train.step import Outputs
from tests.support.models import small_settings


def test_a_step_that_has_finished_is_reported_before_the_next_is_sent():
    """Otherwise the first row's speed would count three steps' time, and the last two rows' none."""
    settings, events = small_settings("train.steps=3"), []

    def step(state, *_):
        events.append("sent")
        return state, jax.block_until_ready(Outputs(*jnp.zeros(4), {}))

    feed, reporter = SimpleNamespace(take=lambda _: None), SimpleNamespace(report=lambda step, *_: events.append(step))
    schedule, devices = Schedule.of(settings, 100), Devices(jax.devices()[:1])
    Loop(settings, schedule, devices, step, feed, None, Clock(), StopRequest(), None, reporter).run(None, False)
    assert events == ["sent", 1, "sent", 2, "sent", 3]
