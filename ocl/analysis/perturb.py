"""Blur and occlusion. The images have the same units as the mean of their pixel format."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from scipy import ndimage

Images = Float[np.ndarray, "batch size size channels"]
Ranking = Float[np.ndarray, "batch patches"]

# The kernel size and sigma of each blur, in pixels.
BLURS = ((5, 1), (5, 2), (5, 4), (5, 9), (7, 2), (7, 4), (7, 13.5), (7, 15), (11, 2), (11, 5))
HIDDEN = range(10, 100, 10)  # The percentages of the patches that occlusion hides.
# The perturbation and level of each set of images that `perturbed` gives.
CONDITIONS = [
    *(("blur", f"{kernel}/{sigma}") for kernel, sigma in BLURS),
    *((kind, percent) for kind in ("guided", "random") for percent in HIDDEN),
]


def blurred(images: Images, kernel: int, sigma: float) -> Images:
    """Applies a Gaussian blur of `kernel` pixels. The edges are reflected as in torchvision and OpenCV."""
    weights = np.exp(-(((np.arange(kernel) - kernel // 2) / sigma) ** 2) / 2)
    for axis in (1, 2):
        images = ndimage.correlate1d(images, weights / weights.sum(), axis, mode="mirror")
    return images


def occluded(images: Images, ranking: Ranking, percent: int, colour: Sequence[float]) -> Images:
    """Paints over this percentage of the patches, starting with the highest in the `ranking`."""
    grid = round(ranking.shape[1] ** 0.5)
    places, size = np.argsort(np.argsort(-ranking, axis=1, kind="stable"), axis=1), images.shape[1] // grid
    hidden = (places < round(percent * grid**2 / 100)).reshape(-1, grid, grid, 1)
    return np.where(hidden.repeat(size, 1).repeat(size, 2), np.array(colour, np.float32), images)


def perturbed(images: Images, guide: Ranking, random: Ranking, colour: Sequence[float]) -> Iterator[Images]:
    """Yields the images under each of the `CONDITIONS`, in that order."""
    yield from (blurred(images, *blur) for blur in BLURS)
    yield from (occluded(images, ranking, percent, colour) for ranking in (guide, random) for percent in HIDDEN)
