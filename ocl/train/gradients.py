"""The loss of the global batch and its gradients, whatever the devices and the microbatches.

Each device encodes its own rows, so only outputs, gradients and sharded weights pass between devices, unless an
objective mixes its examples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from ocl.distributed.mesh import BATCH, REPLICATED, Devices
from ocl.distributed.sharding import WeightLayout
from ocl.model.pure import exact_products
from ocl.objectives.base import Batch, Context, Objective, Params, State
from ocl.objectives.views import batch_key, example_keys

Seed = UInt32[Array, ""]
Losses = Float[Array, " rows"]
Rows = tuple[Batch, PRNGKeyArray]  # one device's examples and their keys
Forward = Callable[[Params, Rows], Any]
Microbatches = Int[np.ndarray, "count size"]  # the rows of each. The last may reach a little past a device's rows.


class Gradients(NamedTuple):
    """The loss of a batch with its gradients, the objective's extra metrics, and the outputs of its forward pass."""

    loss: Float[Array, ""]
    grads: Params
    metrics: dict[str, Array]
    outputs: Any


def loss_and_gradients(
    objective: Objective, devices: Devices, params: Params, state: State, batch: Batch, seed: Seed, context: Context
) -> Gradients:
    """Runs the objective's forward pass on each device's rows, and its loss on the whole batch."""
    settings, batch = objective.settings, objective.prepare(batch, batch_key(seed, context.step))
    layout, state_layout = (WeightLayout(tree, settings, devices) for tree in (params, state))
    count, size = settings.microbatches(devices.count)
    microbatches = np.arange(count * size).reshape(count, size)

    def on_devices(work: Callable[[Forward, Params, Rows], Any], out_specs: Any) -> Any:
        def on_device(shards: Params, state: State, batch: Batch, rows: Array, seed: Seed, step: Array) -> Any:
            whole = state_layout.for_model(state)
            keys = example_keys(seed, step, rows)
            return work(lambda weights, rows: objective.forward(weights, whole, *rows), shards, (batch, keys))

        in_specs = layout.specs, state_layout.specs, BATCH, BATCH, REPLICATED, REPLICATED
        rows = jnp.arange(settings.train.batch_size)
        return devices.shard_map(on_device, in_specs, out_specs)(params, state, batch, rows, seed, context.step)

    if count > 1 and type(objective).loss is Objective.loss:  # The loss is the plain mean of each example's own.

        def accumulate(forward: Forward, shards: Params, rows: Rows) -> tuple[Losses, Params]:
            weights, sum_over_devices = jax.vjp(layout.for_model, shards)
            losses, grads = _accumulated(forward, weights, rows, microbatches, settings.train.batch_size)
            return losses, sum_over_devices(grads)[0]

        losses, grads = on_devices(accumulate, (BATCH, layout.specs))
        return Gradients(losses.mean(), grads, {}, losses)

    # Both passes are written out, because differentiating `shard_map` would sum all gradients at the very end.
    def forward_pass(forward: Forward, shards: Params, rows: Rows) -> tuple[Any, Any]:
        def encode(shards: Params) -> Any:
            weights = layout.for_model(shards)
            return _cached(forward, weights, rows, microbatches) if count > 1 else forward(weights, rows)

        outputs, pull_back = jax.vjp(encode, shards)
        return outputs, jax.tree.map(lambda residual: jnp.asarray(residual)[None], pull_back)

    def backward_pass(pull_back: Any, d_outputs: Any) -> Params:
        return jax.tree.map(lambda residual: residual[0], pull_back)(d_outputs)[0]

    outputs, pull_back = on_devices(forward_pass, BATCH)
    batch_loss = jax.value_and_grad(loss_with_metrics, argnums=(1, 3), has_aux=True, allow_int=True)
    (loss, metrics), (direct, d_outputs) = batch_loss(objective, params, state, outputs, context)
    through_outputs = devices.shard_map(backward_pass, BATCH, layout.specs)(pull_back, d_outputs)
    return Gradients(loss, optax.tree.add(through_outputs, direct), metrics, outputs)


def loss_with_metrics(
    objective: Objective, params: Params, state: State, outputs: Any, context: Context
) -> tuple[Any, Any]:
    """The objective's loss and its extra metrics, which it may leave out."""
    with exact_products("float32"):
        found = objective.loss(params, state, outputs, context)
    return found if isinstance(found, tuple) and len(found) == 2 else (found, {})


def _cached(forward: Forward, params: Params, rows: Rows, microbatches: Microbatches) -> Any:
    """`forward` with a gradient cache (Gao et al. 2021).

    It embeds one microbatch after the other, and keeps nothing but the outputs. The loss then sees the whole batch,
    and the backward pass computes each microbatch again, to carry its outputs' gradients back to the weights.
    """
    embed = jax.checkpoint(lambda chosen: forward(params, _take(rows, chosen)), prevent_cse=False)
    outputs = jax.lax.map(embed, microbatches)
    return jax.tree.map(lambda output: jax.lax.collapse(output, 0, 2)[: len(rows[1])], outputs)


def _accumulated(
    forward: Forward, params: Params, rows: Rows, microbatches: Microbatches, batch_size: int
) -> tuple[Losses, Params]:
    """Where each example has a loss of its own, one pass over the microbatches is enough."""

    def add(total: Params, chosen: Int[Array, " size"]) -> tuple[Params, Losses]:
        losses, backward = jax.vjp(lambda params: forward(params, _take(rows, chosen)), params)
        (grads,) = backward(((chosen < len(rows[1])) / batch_size).astype(losses.dtype))
        return optax.tree.add(total, grads), losses

    total, losses = jax.lax.scan(add, optax.tree.zeros_like(params), jnp.asarray(microbatches))
    return losses.reshape(-1)[: len(rows[1])], total


def _take(rows: Rows, chosen: Int[Array, " size"]) -> Rows:
    return jax.tree.map(lambda array: array[jnp.minimum(chosen, len(array) - 1)], rows)
