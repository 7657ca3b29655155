"""Images as sequences of normalised patches."""

import math
from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

Values = TypeVar("Values", Array, np.ndarray)


def patchify(images: Shaped[Array, "batch size size channels"], size: int) -> Shaped[Array, "batch patches values"]:
    """Patches in row-major order, each flattened as (row, column, channel)."""
    batch, height, width, channels = images.shape
    tiles = images.reshape(batch, height // size, size, width // size, size * channels)
    return tiles.swapaxes(2, 3).reshape(batch, -1, size * size * channels)


def unpatchify(patches: Shaped[Array, "batch patches values"], size: int) -> Shaped[Array, "batch size size channels"]:
    """The inverse of `patchify`, for square images."""
    batch, grid = len(patches), math.isqrt(patches.shape[1])
    return patches.reshape(batch, grid, grid, size, -1).swapaxes(2, 3).reshape(batch, grid * size, grid * size, -1)


def unit_scale(pixels: Values) -> Values:
    """In the units of the mean and deviation: uint8 goes from 0 to 1, and floats stay as they are."""
    return pixels.astype(jnp.float32) / 255 if pixels.dtype == jnp.uint8 else pixels


def normalise(
    patches: Shaped[Array, "*batch values"], mean: Sequence[float], std: Sequence[float]
) -> Float[Array, "*batch values"]:
    """Subtracts each channel's mean, and divides by its standard deviation."""
    offset, scale = (np.resize(np.array(values, np.float32), patches.shape[-1]) for values in (mean, std))
    return (unit_scale(patches) - offset) / scale
