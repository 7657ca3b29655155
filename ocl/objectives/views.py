"""Hiding patches, and splitting the rest into two views."""

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, UInt32


def example_keys(
    seed: UInt32[Array, ""] | int, step: Int[Array, ""] | int, rows: Int[Array | np.ndarray, " batch"]
) -> PRNGKeyArray:
    """A key for each row of the global batch. It does not depend on which device holds the row."""
    step_key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
    return jax.vmap(lambda row: jax.random.fold_in(step_key, row))(rows)


def batch_key(seed: UInt32[Array, ""] | int, step: Int[Array, ""] | int) -> PRNGKeyArray:
    """A key for the step's batch as a whole: that of a row which no batch has."""
    return example_keys(seed, step, np.array([2**31 - 1]))[0]


def split_views(keys: PRNGKeyArray, patches: int, view_patches: int) -> Int[Array, "batch 2 view_patches"]:
    """Shuffles each image's patches. The first run is view A, the next is view B, and the rest are hidden."""
    order = jax.vmap(lambda key: jax.random.permutation(key, patches))(keys)
    return order[:, : 2 * view_patches].reshape(-1, 2, view_patches)
