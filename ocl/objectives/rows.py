"""The mean of a loss whose every row compares one example with the whole batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

RowLoss = Callable[..., Float[Array, ""]]  # It takes a row's number and the whole arrays.
MeanOverRows = Callable[..., Float[Array, ""]]

MOST_ROWS = 1024  # that a device works on at once


def mean_over_rows(row_loss: RowLoss, *arrays: Array) -> Float[Array, ""]:
    """The mean of `row_loss(row, *arrays)` over all rows."""
    if len({jnp.shape(array)[:1] for array in arrays}) != 1:
        raise ValueError("Each array must have a row for each example. Let row_loss close over any other array.")
    return jax.vmap(lambda row: row_loss(row, *arrays))(jnp.arange(len(arrays[0]))).mean()


def sharded_mean_over_rows(mesh: Mesh, at_once: int, row_loss: RowLoss, *arrays: Array) -> Float[Array, ""]:
    """The same mean, without any device holding a batch x batch matrix.

    Each device gathers the arrays, and works through its own rows, `at_once` of them at a time.
    """
    by_row = PartitionSpec(mesh.axis_names)

    def on_device(rows: Int[Array, " rows"], own: tuple[Array, ...]) -> Float[Array, " rows"]:
        whole = jax.lax.all_gather(own, mesh.axis_names, tiled=True)
        if len(rows) <= at_once:
            return jax.vmap(lambda row: row_loss(row, *whole))(rows)
        # Without the checkpoint, the backward pass would keep every block of rows.
        return jax.lax.map(jax.checkpoint(lambda row: row_loss(row, *whole)), rows, batch_size=at_once)

    losses = jax.shard_map(on_device, mesh=mesh, in_specs=by_row, out_specs=by_row, check_vma=False)
    return losses(jnp.arange(len(arrays[0])), arrays).mean()
