"""Weighted k-nearest-neighbour classification, as DINO does it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ocl.objectives.tsp import unit

NEIGHBOURS = 20
TEMPERATURE = 0.07
# The device holds one block of each at a time, and their 256 MB of similarities.
_BANK_ROWS, _QUERY_ROWS = 2**16, 2**10


def knn_predict(
    bank: Float[np.ndarray, "bank width"],
    labels: Int[np.ndarray, " bank"],
    queries: Float[np.ndarray, "queries width"],
    neighbours: int = NEIGHBOURS,
) -> Int[np.ndarray, " queries"]:
    cosines, nearest = _neighbours(bank, queries, min(neighbours, len(bank)))
    votes = zip(labels[nearest], np.exp(cosines / TEMPERATURE), strict=True)
    return np.array([np.bincount(classes, weights).argmax() for classes, weights in votes])


def _neighbours(
    bank: Float[np.ndarray, "bank width"], queries: Float[np.ndarray, "queries width"], k: int
) -> tuple[Float[np.ndarray, "queries k"], Int[np.ndarray, "queries k"]]:
    cosines, nearest = np.full((len(queries), k), -np.inf, np.float32), np.zeros((len(queries), k), np.int32)
    for first in range(0, len(bank), _BANK_ROWS):
        block = _unit(bank[first : first + _BANK_ROWS])
        for start in range(0, len(queries), _QUERY_ROWS):
            rows = slice(start, start + _QUERY_ROWS)
            cosines[rows], nearest[rows] = _merge(cosines[rows], nearest[rows], queries[rows], block, first, k)
    return cosines, nearest


_unit = jax.jit(unit)


@functools.partial(jax.jit, static_argnames="k")
def _merge(
    cosines: Float[Array, "queries k"],
    nearest: Int[Array, "queries k"],
    queries: Float[Array, "queries width"],
    block: Float[Array, "bank width"],
    first: int,
    k: int,
) -> tuple[Float[Array, "queries k"], Int[Array, "queries k"]]:
    """The nearest so far, after one more block of the bank, which starts at its row `first`."""
    new, places = jax.lax.top_k(jnp.matmul(unit(queries), block.T, precision="highest"), min(k, len(block)))
    cosines, order = jax.lax.top_k(jnp.hstack([cosines, new]), k)
    return cosines, jnp.take_along_axis(jnp.hstack([nearest, places + first]), order, axis=1)
