"""RankMe: a sign of collapse that needs no labels."""

import numpy as np
from jaxtyping import Float

COLLAPSED_RANK = 2  # below this, all features lie very nearly along one line


def rankme(features: Float[np.ndarray, "images width"]) -> float:
    """The effective rank: the exponential of the entropy of the singular values (Garrido et al. 2023)."""
    singular = np.linalg.svd(features.astype(np.float64), compute_uv=False)
    shares = singular[singular > 0] / singular.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))
