"""The training state, and one update of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, UInt32

from ocl.config.schedule import Schedule
from ocl.model.backbone import Weights
from ocl.objectives.base import Batch, Context, Objective, Parts
from ocl.objectives.views import batch_key, example_keys
from ocl.train.mesh import BATCH, WHOLE, Devices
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
    stop: Bool[Array, ""]  # whether any process voted to stop


Seed = UInt32[Array, ""]
Step = Callable[[TrainState, Batch, Seed, Bool[Array, " devices"]], tuple[TrainState, Outputs]]


def batch_loss(
    objective: Objective, devices: Devices, params: Weights, batch: Batch, seed: Seed, step: Int[Array, ""]
) -> tuple[Float[Array, ""], Parts]:
    """Each device encodes its own rows, so only outputs and gradients pass between devices, unless inputs are mixed."""

    def forward(params: Weights, inputs: Any, rows: Int[Array, " batch"], seed: Seed, step: Array) -> Any:
        return objective.forward(params, inputs, example_keys(seed, step, rows))

    # cuDNN's attention has no rule for the check of varying axes.
    specs = (WHOLE, BATCH, BATCH, WHOLE, WHOLE)
    sharded = jax.shard_map(forward, mesh=devices.mesh, in_specs=specs, out_specs=BATCH, check_vma=False)
    inputs = objective.inputs(batch, batch_key(seed, step))
    return objective.loss(params, sharded(params, inputs, jnp.arange(len(batch.images)), seed, step), Context())


def make_step(objective: Objective, devices: Devices, schedule: Schedule) -> Any:
    """The jitted `Step`: one update on the objective's loss. It consumes the state that it is given."""
    train, peak = objective.settings.train, schedule.learning_rate
    final = min(objective.final_rate, peak)
    rate_at = optax.warmup_cosine_decay_schedule(0.0, peak, schedule.warmup_steps, schedule.steps, final)

    def step(state: TrainState, batch: Batch, seed: Seed, votes: Bool[Array, " devices"]) -> tuple[TrainState, Outputs]:
        (loss, measured), grads = jax.value_and_grad(batch_loss, argnums=2, has_aux=True)(
            objective, devices, state.params, batch, seed, state.step
        )
        grads = {
            part: {name: grad for name, grad in named.items() if objective.rate_scale(part, name)}
            for part, named in grads.items()
        }
        grad_norm, rate = optax.tree.norm(grads), jnp.asarray(rate_at(state.step))
        if train.clip_norm is not None:
            grads = optax.tree.scale(jnp.minimum(1.0, train.clip_norm / grad_norm), grads)
        return _updated(objective, state, grads, rate, measured), Outputs(loss, grad_norm, rate, votes.any())

    whole, rows = devices.everywhere, devices.by_row
    return jax.jit(step, in_shardings=(whole, rows, whole, rows), out_shardings=whole, donate_argnums=0)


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
