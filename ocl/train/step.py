"""The training state, and one update of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ocl.config.schedule import Schedule
from ocl.data.pixels import PixelFormat
from ocl.model.backbone import Weights
from ocl.objectives.base import Batch, Objective, Parts
from ocl.train.gradients import Seed, loss_and_gradients
from ocl.train.mesh import Devices
from ocl.train.optimisers import OPTIMISERS


class TrainState(NamedTuple):
    """All that a checkpoint needs: the data's position and every random key follow from `step`."""

    step: Any
    params: Weights
    mu: Weights  # the optimiser's moments
    nu: Weights

    @classmethod
    def fresh(cls, params: Weights) -> "TrainState":
        mu, nu = (jax.tree.map(np.zeros_like, params) for _ in range(2))
        return cls(np.zeros((), np.int32), params, mu, nu)


class Outputs(NamedTuple):
    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]
    vote: Int[Array, ""]  # the strongest that any process passed in


Step = Callable[[TrainState, Batch, Seed, Int[Array, " devices"]], tuple[TrainState, Outputs]]

# With its own matmul kernels in the place of cuBLAS, XLA is no faster on a ViT, and needs more memory.
GPU_OPTIONS: dict[str, str | bool] = {"xla_gpu_enable_triton_gemm": False}


def compile_step(objective: Objective, devices: Devices, schedule: Schedule, state: TrainState) -> Any:
    """The compiled `Step`: one update on the objective's loss. It consumes the state that it is given.

    Only the shapes of `state` are read here.
    """
    settings, train, peak = objective.settings, objective.settings.train, schedule.learning_rate
    final = min(objective.final_rate, peak)
    rate_at = optax.warmup_cosine_decay_schedule(0.0, peak, schedule.warmup_steps, schedule.steps, final)

    def step(state: TrainState, batch: Batch, seed: Seed, votes: Int[Array, " devices"]) -> tuple[TrainState, Outputs]:
        progress = state.step / max(schedule.steps - 1, 1)
        loss, grads, measured = loss_and_gradients(objective, devices, state.params, batch, seed, state.step, progress)
        grads = {
            part: {name: grad for name, grad in named.items() if objective.rate_scale(part, name)}
            for part, named in grads.items()
        }
        grad_norm, rate = optax.tree.norm(grads), jnp.asarray(rate_at(state.step))
        if train.clip_norm is not None:
            grads = optax.tree.scale(jnp.minimum(1.0, train.clip_norm / grad_norm), grads)
        return _updated(objective, state, grads, rate, measured), Outputs(loss, grad_norm, rate, votes.max())

    whole, rows, layout = devices.everywhere, devices.by_row, devices.layout(state, train.shard_weights)
    jitted = jax.jit(step, in_shardings=(layout, rows, whole, rows), out_shardings=(layout, whole), donate_argnums=0)
    spec: Any = jax.ShapeDtypeStruct
    pixels, size = PixelFormat.of(settings.data), settings.input_size
    images = spec((train.batch_size, size, size, pixels.channels), pixels.dtype)
    batch, shapes = (
        Batch(images, spec((train.batch_size,), np.int32)),
        jax.tree.map(lambda x: spec(x.shape, x.dtype), state),
    )
    lowered = jitted.lower(shapes, batch, spec((), np.uint32), spec((devices.count,), np.int32))
    return lowered.compile(GPU_OPTIONS if devices.platform == "gpu" else None)


def _updated(objective: Objective, state: TrainState, grads: Parts, rate: Array, measured: Parts) -> TrainState:
    params, mu, nu = ({part: dict(named) for part, named in tree.items()} for tree in state[1:])
    optimiser = OPTIMISERS[objective.optimiser]
    for part, named in grads.items():
        for name, grad in named.items():
            weight, decay = params[part][name], objective.settings.train.weight_decay * objective.decays(name)
            moments = mu[part][name], nu[part][name]
            direction, (mu[part][name], nu[part][name]) = optimiser(objective, weight, grad, moments, state.step, decay)
            params[part][name] = weight - rate * objective.rate_scale(part, name) * direction
    return TrainState(state.step + 1, params | measured, mu, nu)
