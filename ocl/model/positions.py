"""Tables of positions. Row 0 is CLS's, and the patches follow in row-major order."""

import math

import numpy as np
from jaxtyping import Float

from ocl.data.transforms import resize

Table = Float[np.ndarray, "tokens width"]


def sincos_positions(grid: int, width: int) -> Table:
    """The fixed 2-D table: sines and cosines of a patch's column, then of its row. CLS has zeros."""
    quarter = width // 4
    frequencies = 10_000.0 ** (-np.arange(quarter) / quarter)
    rows, columns = (np.outer(index, frequencies) for index in np.divmod(np.arange(grid * grid), grid))
    patches = np.hstack([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)])
    return np.vstack([np.zeros(4 * quarter), patches]).astype(np.float32)


def resampled(table: Table, grid: int) -> Table:
    """The table stretched over another grid, with the antialiased bicubic filter that timm uses for this."""
    side = math.isqrt(len(table) - 1)
    if side == grid:
        return table
    patches = np.asarray(resize(table[1:].reshape(side, side, -1), grid, grid, "bicubic"))
    return np.vstack([table[:1], patches.reshape(grid * grid, -1)])
