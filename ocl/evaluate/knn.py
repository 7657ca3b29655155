"""Weighted k-nearest-neighbour classification, as DINO does it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ocl.objectives.tsp import unit

NEIGHBOURS = 20
TEMPERATURE = 0.07
_SIMILARITIES_AT_ONCE = 2**25


def knn_predict(
    bank: Float[np.ndarray, "bank width"], labels: Int[np.ndarray, " bank"], queries: Float[np.ndarray, "queries width"]
) -> Int[np.ndarray, " queries"]:
    rows = max(_SIMILARITIES_AT_ONCE // len(bank), 1)
    on_device = jnp.asarray(bank)
    predictions: list[int] = []
    for start in range(0, len(queries), rows):
        cosines, nearest = jax.device_get(_nearest(on_device, queries[start : start + rows]))
        votes = zip(labels[nearest], np.exp(cosines / TEMPERATURE), strict=True)
        predictions += [int(np.bincount(classes, weights).argmax()) for classes, weights in votes]
    return np.array(predictions)


@jax.jit
def _nearest(
    bank: Float[Array, "bank width"], queries: Float[Array, "queries width"]
) -> tuple[Float[Array, "queries k"], Int[Array, "queries k"]]:
    cosines = jnp.matmul(unit(queries), unit(bank).T, precision="highest")
    return jax.lax.top_k(cosines, min(NEIGHBOURS, len(bank)))
