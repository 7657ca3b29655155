"""What the best possible model could do in the audit: predict the texture, and read the label from one view."""

import math

import jax
import numpy as np
from jaxtyping import Bool

from ocl.objectives import Masked
from ocl.objectives.views import example_keys

_MASKS = 20_000


def texture_error(correlation: float) -> float:
    """The least squared error in predicting one unit Gaussian from another. It needs no label."""
    return 1 - correlation**2


def error_under_coins(hidden: float, copies: int) -> float:
    """Bayes's error for a bit whose copies are each hidden by a coin of their own."""
    return hidden**copies / 2


def lost_exactly(patches: int, copies: int, visible: int) -> float:
    """The chance that a uniform choice of `visible` patches has no copy."""
    return math.comb(patches - copies, visible) / math.comb(patches, visible)


def lost_by_sampler(objective: Masked, placements: Bool[np.ndarray, "placements patches"]) -> tuple[float, float]:
    """The same chance for the masks that training draws, over every placement, and its standard error."""
    order = jax.jit(lambda: objective.patch_order(example_keys(0, 0, np.arange(_MASKS))))()
    seen = np.zeros(order.shape, np.float32)
    np.put_along_axis(seen, np.asarray(order)[:, : objective.view_patches], 1, axis=1)
    lost = (seen @ placements.T == 0).mean(axis=1)
    return float(lost.mean()), float(lost.std(ddof=1) / _MASKS**0.5)
