"""The loss of the global batch and its gradients, whatever the devices and the microbatches.

Each device encodes its own rows, so only outputs, gradients and sharded weights pass between devices, unless an
objective mixes its inputs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from ocl.model.backbone import Weights
from ocl.objectives.base import Batch, Context, Objective, Parts
from ocl.objectives.views import batch_key, example_keys
from ocl.train.mesh import AXIS, BATCH, WHOLE, Devices

Seed = UInt32[Array, ""]
Losses = Float[Array, " rows"]


def loss_and_gradients(
    objective: Objective,
    devices: Devices,
    params: Weights,
    batch: Batch,
    seed: Seed,
    step: Int[Array, ""],
    progress: Float[Array, ""] | float = 0.0,
) -> tuple[Float[Array, ""], Parts, Parts]:
    """The loss, its gradients, and new values for the parts that are measured and not learned."""
    settings, inputs = objective.settings, objective.inputs(batch, batch_key(seed, step))
    specs = jax.tree.map(lambda sharding: sharding.spec, devices.layout(params, settings.train.shard_weights))
    count, size = settings.microbatches(devices.count)
    places = np.arange(count * size).reshape(count, size)  # the last may reach a little past a device's rows

    def on_devices(work: Callable[..., Any], out_specs: Any, params: Weights) -> Any:
        def on_device(shards: Weights, inputs: Any, rows: Int[Array, " rows"], seed: Seed, step: Array) -> Any:
            return work(shards, inputs, example_keys(seed, step, rows))

        # cuDNN's attention has no rule for the check of varying axes.
        in_specs = specs, BATCH, BATCH, WHOLE, WHOLE
        sharded = jax.shard_map(on_device, mesh=devices.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return sharded(params, inputs, jnp.arange(len(batch.images)), seed, step)

    if objective.separable and count > 1:

        def accumulate(shards: Weights, inputs: Any, keys: PRNGKeyArray) -> tuple[Losses, Parts]:
            losses, grads = _accumulated(objective, jax.tree.map(_gathered, shards, specs), inputs, keys, places)
            return losses, jax.tree.map(_summed, grads, specs)

        losses, grads = on_devices(accumulate, (BATCH, specs), params)
        return losses.mean(), grads, {}

    def forward(shards: Weights, inputs: Any, keys: PRNGKeyArray) -> Any:
        params = jax.tree.map(_gathered, shards, specs)
        return (
            _cached(objective, params, inputs, keys, places) if count > 1 else objective.forward(params, inputs, keys)
        )

    def batch_loss(params: Weights) -> tuple[Float[Array, ""], Parts]:
        return objective.loss(params, on_devices(forward, BATCH, params), Context(progress, devices.mesh))

    (loss, measured), grads = jax.value_and_grad(batch_loss, has_aux=True)(params)
    return loss, grads, measured


def _cached(
    objective: Objective, params: Weights, inputs: Any, keys: PRNGKeyArray, places: Int[np.ndarray, "count size"]
) -> Any:
    """`forward` with a gradient cache (Gao et al. 2021).

    It embeds one microbatch after the other, and keeps nothing but the outputs. The loss then sees the whole batch,
    and the backward pass computes each microbatch again, to carry its outputs' gradients back to the weights.
    """
    embed = jax.checkpoint(lambda rows: objective.forward(params, *_rows((inputs, keys), rows)), prevent_cse=False)
    return jax.tree.map(lambda output: jax.lax.collapse(output, 0, 2)[: len(keys)], jax.lax.map(embed, places))


def _accumulated(
    objective: Objective, params: Weights, inputs: Any, keys: PRNGKeyArray, places: Int[np.ndarray, "count size"]
) -> tuple[Losses, Parts]:
    """Where each example has a loss of its own, one pass over the microbatches is enough."""

    def add(total: Parts, rows: Int[Array, " size"]) -> tuple[Parts, Losses]:
        losses, backward = jax.vjp(lambda params: objective.forward(params, *_rows((inputs, keys), rows)), params)
        (grads,) = backward((rows < len(keys)) / objective.settings.train.batch_size)
        return optax.tree.add(total, grads), losses

    total, losses = jax.lax.scan(add, optax.tree.zeros_like(params), jnp.asarray(places))
    return losses.reshape(-1)[: len(keys)], total


def _rows(arrays: Any, rows: Int[Array, " size"]) -> Any:
    return jax.tree.map(lambda array: array[jnp.minimum(rows, len(array) - 1)], arrays)


def _gathered(shard: Array, spec: jax.P) -> Array:
    """The whole weight. Its gradient goes back as `_summed` sends it."""
    return shard if spec == WHOLE else jax.lax.all_gather(shard, AXIS, axis=len(spec) - 1, tiled=True)


def _summed(gradient: Array, spec: jax.P) -> Array:
    """This device's part of the sum over all devices."""
    if spec == WHOLE:
        return jax.lax.psum(gradient, AXIS)
    return jax.lax.psum_scatter(gradient, AXIS, scatter_dimension=len(spec) - 1, tiled=True)
