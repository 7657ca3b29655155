"""Hiding patches, and splitting the rest into two views."""

import math

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from ocl.objectives.masks import shuffled_patches


def example_keys(
    seed: UInt32[Array, ""] | int, step: Int[Array, ""] | int, rows: Int[Array | np.ndarray, " batch"]
) -> PRNGKeyArray:
    """A key for each row of the global batch. It does not depend on which device holds the row."""
    step_key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
    return jax.vmap(lambda row: jax.random.fold_in(step_key, row))(rows)


def batch_key(seed: UInt32[Array, ""] | int, step: Int[Array, ""] | int) -> PRNGKeyArray:
    """A key for the step's batch as a whole. It is the key of a row number that no batch has."""
    return example_keys(seed, step, np.array([2**31 - 1]))[0]


def split_views(
    keys: PRNGKeyArray, patches: int, view_patches: int, mask: str = "independent", shared_centre: float = 0.0
) -> Int[Array, "batch 2 view_patches"]:
    """Shuffles each image's patches. The first run is view A, the next is view B, and the rest are hidden.

    With a `shared_centre`, that share of both views is the central patches, and only the remainder is disjoint.
    """
    central = math.ceil(shared_centre * view_patches)
    visible = 2 * view_patches - central
    order = jax.vmap(lambda key: shuffled_patches(key, patches, visible, mask, central))(keys)
    places = np.r_[:view_patches, :central, view_patches:visible]
    return (order[:, places] if central else order[:, :visible]).reshape(-1, 2, view_patches)
