"""A device's part of the weights, inside `shard_map`: how they are gathered, and how their gradients are summed."""

import contextlib
import itertools
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

Tree = TypeVar("Tree")

WEIGHTS_SCOPE, GRADIENTS_SCOPE = "weights", "gradients"  # they label the transfers in profiles and compiled programs


class Transfer(NamedTuple):
    """How one weight and its gradient pass between devices."""

    mesh_axis: str
    dimension: int | None  # the one that is cut among the devices, or None if each has the whole weight
    gradient_dtype: str
    weight_dtype: str | None = None  # None sends the weight as it is


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """One device's part of a weight. It takes the weight's place in a module until `gather` is called."""

    value: Float[Array, "*shape"]
    transfer: Transfer = field(metadata={"static": True})


def gather(tree: Tree, dtype: str | None = None) -> Tree:
    """Replaces each `Shard` by the whole weight. In the backward pass, their gradients are summed as one bucket.

    With a `dtype`, the weights that are cut among the devices are rounded to it before they are sent.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_shard)
    shards = list(filter(_is_shard, leaves))
    if not shards:
        return tree
    transfers = tuple(shard.transfer._replace(weight_dtype=dtype) for shard in shards)
    whole = iter(_gather(transfers, [shard.value for shard in shards]))
    return jax.tree.unflatten(structure, [next(whole) if _is_shard(leaf) else leaf for leaf in leaves])


def schedule_with(tree: Tree, x: Array) -> tuple[Tree, Array]:
    """Returns both unchanged, but ties the transfers of the tree's shards to the point where `x` is computed.

    The weights cannot be gathered before that point, and their gradients must be summed by the time that the backward
    pass gets back to it. Left to itself, XLA's scheduler sums nearly all gradients after the backward pass.
    """
    if not any(map(_is_shard, jax.tree.leaves(tree, is_leaf=_is_shard))):
        return tree, x
    return jax.lax.optimization_barrier((tree, x))


def hiding_transfers(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes a bucket of whole gradients start as early as it can beside the kernels that are traced inside.

    XLA starts a transfer just early enough for a fast network. Told that these kernels take almost no time, it puts
    all of them beside the transfer. Cut weights make several transfers for each block, of which one would get all the
    kernels, so their schedule is left to XLA.
    """
    shards = list(filter(_is_shard, jax.tree.leaves(tree, is_leaf=_is_shard)))
    if shards and all(shard.transfer.dimension is None for shard in shards):
        return set_xla_metadata(latency_metadata=1000)  # in nanoseconds
    return contextlib.nullcontext()


def _is_shard(leaf: Any) -> bool:
    return isinstance(leaf, Shard)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
@jax.named_scope(WEIGHTS_SCOPE)
def _gather(transfers: tuple[Transfer, ...], values: list[Array]) -> list[Array]:
    def whole(transfer: Transfer, value: Array) -> Array:
        if transfer.dimension is None:
            return value
        sent = value.astype(transfer.weight_dtype or value.dtype)
        return jax.lax.all_gather(sent, transfer.mesh_axis, axis=transfer.dimension, tiled=True)

    return list(map(whole, transfers, values))


@jax.named_scope(GRADIENTS_SCOPE)
def _sum_gradients(transfers: tuple[Transfer, ...], _: None, gradients: list[Array]) -> tuple[list[Array]]:
    """One all-reduce serves the whole weights, and one reduce-scatter those that are cut."""
    axis, dtype, sums = transfers[0].mesh_axis, transfers[0].gradient_dtype, {}
    for is_cut in (True, False):
        # Each array gets a first axis with one entry for each device that ends up with different values.
        pieces = {
            index: _by_owner(gradient.astype(dtype), transfer)
            for index, (transfer, gradient) in enumerate(zip(transfers, gradients, strict=True))
            if is_cut == (transfer.dimension is not None)
        }
        if not pieces:
            continue
        bucket = jnp.concatenate([piece.reshape(len(piece), -1) for piece in pieces.values()], axis=1)
        total = jax.lax.psum_scatter(bucket, axis) if is_cut else jax.lax.psum(bucket[0], axis)
        ends = list(itertools.accumulate(piece[0].size for piece in pieces.values()))
        for (index, piece), part in zip(pieces.items(), jnp.split(total, ends[:-1]), strict=True):
            sums[index] = part.reshape(piece.shape[1:]).astype(jnp.float32)
    return ([sums[index] for index in range(len(gradients))],)


def _by_owner(gradient: Float[Array, "*shape"], transfer: Transfer) -> Float[Array, "owners ..."]:
    if (cut := transfer.dimension) is None:
        return gradient[None]
    shape = *gradient.shape[:cut], jax.lax.axis_size(transfer.mesh_axis), -1, *gradient.shape[cut + 1 :]
    return jnp.moveaxis(gradient.reshape(shape), cut, 0)


_gather.defvjp(lambda transfers, values: (_gather(transfers, values), None), _sum_gradients)
