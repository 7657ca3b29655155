"""Reading and writing part of a matrix inside a kernel, where every array's sides must be powers of two."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from ocl.model.ops.linear import precision

Reference = Any  # to a matrix in the device's memory


class Span(NamedTuple):
    """Consecutive rows or columns, of which the last few may lie outside what is wanted."""

    indices: Int[Array, " size"]
    inside: Bool[Array, " size"]

    @classmethod
    def of(cls, start: Int[Array, ""] | int, size: int, stop: Int[Array, ""] | int) -> "Span":
        """`size` indices from `start`, of which those before `stop` are inside."""
        indices = start + jax.lax.iota(jnp.int32, size)
        return cls(indices, indices < stop)

    @classmethod
    def single(cls, index: Int[Array, ""] | int) -> "Span":
        """One row or column."""
        return cls.of(index, 1, index + 1)

    def moved(self, by: Int[Array, ""] | int) -> "Span":
        """The same span, shifted."""
        return Span(self.indices + by, self.inside)


def load(
    matrix: Reference, rows: Span, columns: Span, dtype: jax.typing.DTypeLike = jnp.float32
) -> Float[Array, "rows columns"]:
    """Reads a tile, with zeros outside the spans."""
    tile, inside = _tile(matrix, rows, columns)
    return triton.load(tile, mask=inside, other=0.0).astype(dtype)


def store(matrix: Reference, rows: Span, columns: Span, values: Float[Array, "rows columns"]) -> None:
    """Writes the part of a tile that is inside the spans."""
    tile, inside = _tile(matrix, rows, columns)
    triton.store(tile, values.astype(matrix.dtype), mask=inside)


def product(left: Array, right: Array, over: tuple[int, int] = (1, 0)) -> Float[Array, "rows columns"]:
    """The float32 product of two tiles, summed over one axis of each."""
    axes = (over[:1], over[1:]), ((), ())
    return jax.lax.dot_general(left, right, axes, precision(left.dtype), jnp.float32)


def _tile(matrix: Reference, rows: Span, columns: Span) -> tuple[Reference, Bool[Array, "rows columns"]]:
    return matrix.at[rows.indices[:, None], columns.indices[None, :]], rows.inside[:, None] & columns.inside[None, :]
