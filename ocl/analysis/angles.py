"""The smallest principal angles between subspaces of tokens, for a sample of images and for resamples of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg

from ocl.analysis.bootstrap import resamples

RESAMPLES = 50
_MIN_SPAN = 64


class Subspaces(NamedTuple):
    """The leading directions of one set of tokens in one layer.

    Attributes:
        span: The leading right singular vectors. There are several times as many as are compared.
        within: Each resample's leading directions, as coordinates in `span`. The first is the sample itself.
    """

    span: Float[np.ndarray, "width span"]
    within: Float[np.ndarray, "1+resamples span k"]

    @classmethod
    def of(cls, grams: Float[np.ndarray, "groups width width"], k: int, stream: int) -> "Subspaces":
        """Finds the directions from the Gram matrix of each group of images.

        Resampling within the span avoids a large eigenproblem for each resample.
        """
        width = grams.shape[1]
        size = min(max(4 * k, _MIN_SPAN), width)
        span = linalg.eigh(grams.sum(axis=0, dtype=float), subset_by_index=(width - size, width - 1))[1]
        resampled = np.tensordot(resamples(len(grams), RESAMPLES, stream), span.T @ grams @ span, 1)
        return cls(span.astype(np.float32), np.linalg.eigh(resampled)[1][:, :, : -k - 1 : -1].astype(np.float32))


def smallest_angles(
    first: Sequence[Subspaces], second: Sequence[Subspaces], pairs: Int[np.ndarray, "2 pairs"], ks: Sequence[int]
) -> Float[np.ndarray, "1+resamples ks pairs"]:
    """Returns the smallest principal angle in degrees, for each pair of an index into `first` and into `second`."""
    angles = np.empty((1 + RESAMPLES, len(ks), pairs.shape[1]))
    for resample in range(1 + RESAMPLES):
        a, b = (np.hstack([span @ within[resample] for span, within in side]).astype(float) for side in (first, second))
        cosines = (a.T @ b).reshape(len(first), -1, len(second), a.shape[1] // len(first))[pairs[0], :, pairs[1]]
        largest = [np.linalg.svd(cosines[:, :k, :k], compute_uv=False)[:, 0] for k in ks]
        angles[resample] = np.degrees(np.arccos(np.clip(largest, 0, 1)))
    return angles
