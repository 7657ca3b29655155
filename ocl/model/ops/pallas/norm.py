"""LayerNorm in one pass over memory.

The backward pass recomputes the statistics, adds the gradient of the skip connection, and sums the gradients of the
scale and the offset.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from ocl.model.ops.pallas.launch import launch
from ocl.model.ops.pallas.tiles import Reference, Span, load, store

Rows = Float[Array, "rows width"]
Column = Float[Array, "rows 1"]
Vector = Float[Array, " width"]  # float32, as all weights are

TILE_VALUES = 2048
VALUES_PER_WARP = 512  # 16 for each thread, of each of the six or so tiles that the backward pass holds
ROWS_PER_SUM = 64  # which keeps the partial sums a small share of the traffic


def skip_and_norm(
    x: Rows, scale: Vector, offset: Vector, *, epsilon: float, interpret: bool = False
) -> tuple[Rows, Rows]:
    """Returns `x` itself and its LayerNorm."""
    return _skip_and_norm(epsilon, interpret, x, scale, offset)


def _tiling(width: int) -> tuple[int, int, int]:
    """A tile's rows and columns, and the warps that share it."""
    columns = pl.next_power_of_2(width)
    rows = min(max(TILE_VALUES // columns, 1), ROWS_PER_SUM)
    return rows, columns, max(rows * columns // VALUES_PER_WARP, 1)


def _standardise(values: Rows, columns: Span, width: int, epsilon: float) -> tuple[Rows, Column]:
    """Also returns one over each row's deviation. Columns outside the width stay zero."""
    centred = jnp.where(columns.inside[None, :], values - values.sum(1, keepdims=True) / width, 0.0)
    inverse = jax.lax.rsqrt((centred * centred).sum(1, keepdims=True) / width + epsilon)
    return centred * inverse, inverse


def _norm_forward(epsilon: float, x: Reference, scale: Reference, offset: Reference, normed: Reference) -> None:
    count, width = x.shape
    height, breadth, _ = _tiling(width)
    rows, columns, first = Span.of(pl.program_id(0) * height, height, count), Span.of(0, breadth, width), Span.single(0)
    standard, _ = _standardise(load(x, rows, columns), columns, width, epsilon)
    store(normed, rows, columns, standard * load(scale, first, columns) + load(offset, first, columns))


def _norm_backward(
    epsilon: float, x: Reference, scale: Reference, d_skip: Reference, d_normed: Reference, d_x: Reference,
    d_scale: Reference, d_offset: Reference,
) -> None:  # fmt: skip
    count, width = x.shape
    height, breadth, _ = _tiling(width)
    group, columns = pl.program_id(0), Span.of(0, breadth, width)
    scales = load(scale, Span.single(0), columns)

    def step(number: Array, totals: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
        # Rows past the last read gradients of zero, and so add nothing to any sum.
        rows = Span.of(group * ROWS_PER_SUM + number * height, height, count)
        values, d_out, gradient = (load(matrix, rows, columns) for matrix in (x, d_normed, d_skip))
        standard, inverse = _standardise(values, columns, width, epsilon)
        d_standard = d_out * scales
        shared = d_standard.sum(1, keepdims=True) / width
        along = (d_standard * standard).sum(1, keepdims=True) / width
        store(d_x, rows, columns, gradient + (d_standard - shared - standard * along) * inverse)
        return totals[0] + d_out * standard, totals[1] + d_out

    zeros = jnp.zeros((height, breadth), jnp.float32)
    totals = jax.lax.fori_loop(0, ROWS_PER_SUM // height, step, (zeros, zeros))
    for d_weight, total in zip((d_scale, d_offset), totals, strict=True):
        store(d_weight, Span.single(group), columns, total.sum(0, keepdims=True))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _skip_and_norm(epsilon: float, interpret: bool, x: Rows, scale: Vector, offset: Vector) -> tuple[Rows, Rows]:
    height, _, warps = _tiling(len(scale))
    inputs, grid = (x, scale[None], offset[None]), (pl.cdiv(len(x), height),)
    return x, launch(partial(_norm_forward, epsilon), inputs, [x], grid, warps, interpret)[0]


def _forward(
    epsilon: float, interpret: bool, x: Rows, scale: Vector, offset: Vector
) -> tuple[tuple[Rows, Rows], tuple[Rows, Vector]]:
    return _skip_and_norm(epsilon, interpret, x, scale, offset), (x, scale)


def _backward(
    epsilon: float, interpret: bool, saved: tuple[Rows, Vector], gradients: tuple[Rows, Rows]
) -> tuple[Rows, Vector, Vector]:
    x, scale = saved
    groups, (_, _, warps) = pl.cdiv(len(x), ROWS_PER_SUM), _tiling(len(scale))
    sums = jax.ShapeDtypeStruct((groups, len(scale)), jnp.float32)
    body, inputs = partial(_norm_backward, epsilon), (x, scale[None], *gradients)
    d_x, d_scale, d_offset = launch(body, inputs, (x, sums, sums), (groups,), warps, interpret)
    return d_x, d_scale.sum(0), d_offset.sum(0)


_skip_and_norm.defvjp(_forward, _backward)
