"""Weighted k-nearest-neighbour classification, as DINO does it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ocl.objectives.tsp import l2_normalize

NEIGHBOURS = 20
TEMPERATURE = 0.07
# The device holds one block of the bank and one block of the queries at a time. Their similarities take 256 MB.
_BANK_ROWS, _QUERY_ROWS = 2**16, 2**10

Features = Float[np.ndarray, "images width"]
# The cosines of each query's nearest neighbours, and the neighbours' rows in the bank.
Neighbours = tuple[Float[np.ndarray, "queries k"], Int[np.ndarray, "queries k"]]


def knn_predict(
    bank: Features, labels: Int[np.ndarray, " bank"], queries: Features, neighbours: int = NEIGHBOURS
) -> Int[np.ndarray, " queries"]:
    """Returns the label that each query's nearest rows of the bank vote for, with weights exp(cosine / 0.07)."""
    k = min(neighbours, len(bank))
    cosines, nearest = np.full((len(queries), k), -np.inf, np.float32), np.zeros((len(queries), k), np.int32)
    for first in range(0, len(bank), _BANK_ROWS):
        block = jax.jit(l2_normalize)(bank[first : first + _BANK_ROWS])
        for start in range(0, len(queries), _QUERY_ROWS):
            rows = slice(start, start + _QUERY_ROWS)
            cosines[rows], nearest[rows] = _merge((cosines[rows], nearest[rows]), queries[rows], block, first)
    votes = zip(labels[nearest], np.exp(cosines / TEMPERATURE), strict=True)
    return np.array([np.bincount(classes, weights).argmax() for classes, weights in votes])


@jax.jit
def _merge(best: Neighbours, queries: Array, block: Float[Array, "bank width"], first: int) -> tuple[Array, Array]:
    """Updates the nearest neighbours with a normalised block of the bank, which starts at the bank's row `first`."""
    (cosines, nearest), k = best, best[0].shape[1]
    new, places = jax.lax.top_k(jnp.matmul(l2_normalize(queries), block.T, precision="highest"), min(k, len(block)))
    merged, order = jax.lax.top_k(jnp.hstack([cosines, new]), k)
    return merged, jnp.take_along_axis(jnp.hstack([nearest, places + first]), order, axis=1)
