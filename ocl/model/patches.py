"""Images as sequences of patches, and the patches' positions."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8


def patchify(images: Shaped[Array, "batch size size channels"], size: int) -> Shaped[Array, "batch patches values"]:
    """Patches in row-major order, each flattened as (row, column, channel)."""
    batch, height, width, channels = images.shape
    tiles = images.reshape(batch, height // size, size, width // size, size * channels)
    return tiles.swapaxes(2, 3).reshape(batch, -1, size * size * channels)


def normalise(
    patches: UInt8[Array, "*batch values"], mean: Sequence[float], std: Sequence[float]
) -> Float[Array, "*batch values"]:
    offset, scale = (np.resize(np.array(values, np.float32), patches.shape[-1]) for values in (mean, std))
    return (patches.astype(jnp.float32) / 255 - offset) / scale


def sincos_positions(grid: int, width: int) -> Float[np.ndarray, "patches width"]:
    """The fixed 2-D table: sines and cosines of a patch's column, then of its row."""
    quarter = width // 4
    frequencies = 10_000.0 ** (-np.arange(quarter) / quarter)
    rows, columns = (np.outer(index, frequencies) for index in np.divmod(np.arange(grid * grid), grid))
    return np.hstack([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)]).astype(np.float32)
