"""A layer's bias, the residual add and the next LayerNorm in one pass.

The backward pass recomputes the statistics from the stream, and sums the gradients of the bias, scale and offset.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from ocl.model.kernels.dispatch import kernel_or_twin
from ocl.model.kernels.launch import launch
from ocl.model.kernels.tiles import Reference, Span, load, store

Rows = Float[Array, "rows width"]
Column = Float[Array, "rows 1"]
Vector = Float[Array, " width"]  # float32, as all weights are

TILE_VALUES = 2048
VALUES_PER_WARP = 512  # 16 for each thread, of each of the seven or so tiles that the backward pass holds
ROWS_PER_SUM = 64  # which keeps the partial sums a small share of the traffic
WIDEST = 8192


@partial(jax.jit, static_argnames=("epsilon", "interpret"))
def add_norm(
    x: Rows, branch: Rows, bias: Vector, scale: Vector, offset: Vector, gate: Column | None = None, *,
    epsilon: float, interpret: bool = False,
) -> tuple[Rows, Rows]:  # fmt: skip
    """The stream `x + gate * (branch + bias)`, and its norm. The gate is drop path's draw, so it gets no gradient."""

    def twin(
        x: Rows, branch: Rows, bias: Vector, scale: Vector, offset: Vector, gate: Column | None
    ) -> tuple[Rows, Rows]:
        return add_norm_twin(x, branch, bias, scale, offset, jax.lax.stop_gradient(gate), epsilon=epsilon)

    forward, backward = partial(_forward, epsilon), partial(_backward, epsilon)
    function = twin if len(bias) > WIDEST else kernel_or_twin(forward, backward, twin, interpret, _save, _restore)
    return function(x, branch.astype(x.dtype), bias, scale, offset, gate)


def add_norm_twin(
    x: Rows, branch: Rows, bias: Vector, scale: Vector, offset: Vector, gate: Column | None = None, *, epsilon: float
) -> tuple[Rows, Rows]:
    update = branch.astype(jnp.float32) + bias
    stream = (x + (update if gate is None else gate * update)).astype(x.dtype)
    wide = stream.astype(jnp.float32)
    centred = wide - wide.mean(1, keepdims=True)
    standard = centred * jax.lax.rsqrt((centred * centred).mean(1, keepdims=True) + epsilon)
    return stream, (standard * scale + offset).astype(x.dtype)


def _tiling(width: int) -> tuple[int, int, int]:
    """A tile's rows and columns, and the warps that share it."""
    columns = pl.next_power_of_2(width)
    rows = min(max(TILE_VALUES // columns, 1), ROWS_PER_SUM)
    return rows, columns, max(rows * columns // VALUES_PER_WARP, 1)


def _standardise(stream: Rows, columns: Span, width: int, epsilon: float) -> tuple[Rows, Column]:
    """Also one over each row's deviation. Columns outside the width stay zero."""
    centred = jnp.where(columns.inside[None, :], stream - stream.sum(1, keepdims=True) / width, 0.0)
    inverse = jax.lax.rsqrt((centred * centred).sum(1, keepdims=True) / width + epsilon)
    return centred * inverse, inverse


def _add_norm_forward(
    epsilon: float, x: Reference, branch: Reference, bias: Reference, scale: Reference, offset: Reference,
    gate: Reference | None, stream: Reference, normed: Reference,
) -> None:  # fmt: skip
    count, width = x.shape
    height, breadth, _ = _tiling(width)
    rows, columns, first = Span.of(pl.program_id(0) * height, height, count), Span.of(0, breadth, width), Span.single(0)
    update = load(branch, rows, columns) + load(bias, first, columns)
    if gate is not None:
        update *= load(gate, rows, first)
    # Rounded first, so that the backward pass finds the same statistics in what was stored.
    total = (load(x, rows, columns) + update).astype(stream.dtype)
    store(stream, rows, columns, total)
    standard, _ = _standardise(total.astype(jnp.float32), columns, width, epsilon)
    store(normed, rows, columns, standard * load(scale, first, columns) + load(offset, first, columns))


def _add_norm_backward(
    epsilon: float, stream: Reference, scale: Reference, gate: Reference | None, d_stream: Reference,
    d_normed: Reference, d_x: Reference, d_branch: Reference | None, *d_weights: Reference,
) -> None:  # fmt: skip
    count, width = stream.shape
    height, breadth, _ = _tiling(width)
    group, columns, first = pl.program_id(0), Span.of(0, breadth, width), Span.single(0)
    scales = load(scale, first, columns)

    def step(number: Array, totals: tuple[Rows, Rows, Rows]) -> tuple[Rows, Rows, Rows]:
        # Rows past the last read gradients of zero, and so add nothing to any sum.
        rows = Span.of(group * ROWS_PER_SUM + number * height, height, count)
        values, d_out, gradient = (load(matrix, rows, columns) for matrix in (stream, d_normed, d_stream))
        standard, inverse = _standardise(values, columns, width, epsilon)
        d_standard = d_out * scales
        shared = d_standard.sum(1, keepdims=True) / width
        along = (d_standard * standard).sum(1, keepdims=True) / width
        gradient += (d_standard - shared - standard * along) * inverse
        store(d_x, rows, columns, gradient)
        if gate is not None:
            gradient *= load(gate, rows, first)
            store(d_branch, rows, columns, gradient)
        return totals[0] + gradient, totals[1] + d_out * standard, totals[2] + d_out

    zeros = jnp.zeros((height, breadth), jnp.float32)
    totals = jax.lax.fori_loop(0, ROWS_PER_SUM // height, step, (zeros, zeros, zeros))
    for d_weight, total in zip(d_weights, totals, strict=True):  # of the bias, the scale and the offset
        store(d_weight, Span.single(group), columns, total.sum(0, keepdims=True))


def _forward(
    epsilon: float, interpret: bool, x: Rows, branch: Rows, bias: Vector, scale: Vector, offset: Vector,
    gate: Column | None,
) -> tuple[Rows, Rows]:  # fmt: skip
    height, _, warps = _tiling(len(bias))
    inputs, grid = (x, branch, bias[None], scale[None], offset[None], gate), (pl.cdiv(len(x), height),)
    stream, normed = launch(partial(_add_norm_forward, epsilon), inputs, (x, x), grid, warps, interpret)
    return stream, normed


def _save(inputs: tuple[Array, ...], outputs: tuple[Rows, Rows]) -> tuple[Rows, Vector, Column | None]:
    (*_, scale, _, gate), (stream, _) = inputs, outputs
    return stream, scale, gate


def _restore(stream: Rows, scale: Vector, gate: Column | None) -> tuple[Array | None, ...]:
    """Adding nothing to the stream gives the same stream, and so the same derivative."""
    return stream, jnp.zeros_like(stream), jnp.zeros_like(scale), scale, jnp.zeros_like(scale), gate


def _backward(
    epsilon: float, interpret: bool, gradients: tuple[Rows, Rows], stream: Rows, scale: Vector, gate: Column | None
) -> tuple[Array | None, ...]:
    groups, (_, _, warps) = pl.cdiv(len(stream), ROWS_PER_SUM), _tiling(len(scale))
    sums = jax.ShapeDtypeStruct((groups, len(scale)), jnp.float32)
    # Without a gate, the branch's gradient is the stream's, and is written once.
    inputs, outputs = (stream, scale[None], gate, *gradients), (stream, None if gate is None else stream, *[sums] * 3)
    body = partial(_add_norm_backward, epsilon)
    d_x, d_branch, *d_weights = launch(body, inputs, outputs, (groups,), warps, interpret)
    d_bias, d_scale, d_offset = (partial_sums.sum(0) for partial_sums in d_weights)
    if gate is None:
        return d_x, d_x, d_bias, d_scale, d_offset, None
    return d_x, d_branch, d_bias, d_scale, d_offset, jnp.zeros_like(gate)
