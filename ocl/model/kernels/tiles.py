"""Reading and writing part of a matrix inside a kernel, where every array's sides must be powers of two."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

Reference = Any  # to a matrix in the device's memory


class Span(NamedTuple):
    """Consecutive rows or columns, of which the last few may lie outside what is wanted."""

    indices: Int[Array, " size"]
    inside: Bool[Array, " size"]

    @classmethod
    def of(cls, start: Int[Array, ""] | int, size: int, stop: Int[Array, ""] | int) -> "Span":
        indices = start + jax.lax.iota(jnp.int32, size)
        return cls(indices, indices < stop)

    @classmethod
    def single(cls, index: Int[Array, ""] | int) -> "Span":
        return cls.of(index, 1, index + 1)

    def moved(self, by: Int[Array, ""] | int) -> "Span":
        return Span(self.indices + by, self.inside)


def load(matrix: Reference, rows: Span, columns: Span) -> Float[Array, "rows columns"]:
    """As float32, with zeros outside."""
    tile, inside = _tile(matrix, rows, columns)
    return triton.load(tile, mask=inside, other=0.0).astype(jnp.float32)


def store(matrix: Reference, rows: Span, columns: Span, values: Float[Array, "rows columns"]) -> None:
    tile, inside = _tile(matrix, rows, columns)
    triton.store(tile, values.astype(matrix.dtype), mask=inside)


def _tile(matrix: Reference, rows: Span, columns: Span) -> tuple[Reference, Bool[Array, "rows columns"]]:
    return matrix.at[rows.indices[:, None], columns.indices[None, :]], rows.inside[:, None] & columns.inside[None, :]
