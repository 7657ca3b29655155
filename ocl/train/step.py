"""The training state, and one update of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, UInt32

from ocl.config.schedule import Schedule
from ocl.config.settings import TrainSettings
from ocl.model.backbone import Images, Weights
from ocl.objectives.table import Objective
from ocl.objectives.views import example_keys
from ocl.train.mesh import BATCH, WHOLE, Devices


class TrainState(NamedTuple):
    """All that a checkpoint needs: the data's position and every random key follow from `step`."""

    step: Any
    params: Weights
    mu: Weights  # Adam's moments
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
Step = Callable[[TrainState, Images, Seed, Bool[Array, " devices"]], tuple[TrainState, Outputs]]


def batch_loss(
    objective: Objective, devices: Devices, params: Weights, images: Images, seed: Seed, step: Int[Array, ""]
) -> Float[Array, ""]:
    """Each device encodes its own rows, so only outputs and gradients ever pass between devices."""

    def forward(params: Weights, images: Images, rows: Int[Array, " batch"], seed: Seed, step: Array) -> Array:
        return objective.forward(params, images, example_keys(seed, step, rows))

    # cuDNN's attention has no rule for the check of varying axes.
    specs = (WHOLE, BATCH, BATCH, WHOLE, WHOLE)
    sharded = jax.shard_map(forward, mesh=devices.mesh, in_specs=specs, out_specs=BATCH, check_vma=False)
    return objective.loss(sharded(params, images, jnp.arange(len(images)), seed, step))


def make_step(objective: Objective, devices: Devices, train: TrainSettings, schedule: Schedule) -> Any:
    """The jitted `Step`: AdamW on the objective's loss. It consumes the state that it is given."""
    rate_at = optax.warmup_cosine_decay_schedule(0.0, schedule.learning_rate, schedule.warmup_steps, schedule.steps)
    adam = optax.scale_by_adam(b1=0.9, b2=0.95)
    decay = optax.add_decayed_weights(train.weight_decay, mask=_decayed)

    def step(
        state: TrainState, images: Images, seed: Seed, votes: Bool[Array, " devices"]
    ) -> tuple[TrainState, Outputs]:
        loss, grads = jax.value_and_grad(batch_loss, argnums=2)(
            objective, devices, state.params, images, seed, state.step
        )
        grad_norm, rate = optax.tree.norm(grads), rate_at(state.step)
        if train.clip_norm is not None:
            grads = optax.tree.scale(jnp.minimum(1.0, train.clip_norm / grad_norm), grads)
        updates, moments = adam.update(grads, optax.ScaleByAdamState(state.step, state.mu, state.nu))
        updates, _ = decay.update(updates, decay.init(state.params), state.params)
        params = optax.apply_updates(state.params, optax.tree.scale(-rate, updates))
        return TrainState(state.step + 1, params, moments.mu, moments.nu), Outputs(loss, grad_norm, rate, votes.any())

    whole, rows = devices.everywhere, devices.by_row
    return jax.jit(step, in_shardings=(whole, rows, whole, rows), out_shardings=whole, donate_argnums=0)


def _decayed(params: Weights) -> Any:
    return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith((".bias", ".scale")), params)
