"""An MLP whose GELU is computed inside the matrix products, so that it costs no pass over memory.

The forward kernel multiplies by the first matrix, and writes GELU's value and its slope. The backward kernel multiplies
the gradient by the second matrix and then by that slope. cuBLAS does the four other products.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from ocl.model.ops.linear import precision
from ocl.model.ops.pallas.gelu import normal_distribution
from ocl.model.ops.pallas.launch import launch
from ocl.model.ops.pallas.tiles import Reference, Span, load, product, store

Rows = Float[Array, "rows width"]
Hidden = Float[Array, "rows hidden"]
First = Float[Array, "width hidden"]
Second = Float[Array, "hidden width"]
Bias = Float[Array, " hidden"]
Saved = tuple[Rows, First, Second, Hidden, Hidden]

# Three stages of these tiles take 96 KiB of shared memory. Two programs then fit on each core of an H100, and one can
# multiply while the other computes its GELU.
TILE, DEPTH_BYTES, WARPS, STAGES = 128, 128, 8, 3


def fused_mlp(x: Rows, first: First, bias: Bias, second: Second, *, interpret: bool = False) -> Rows:
    """Returns `gelu(x @ first + bias) @ second`."""
    return _fused_mlp(interpret, x, first, bias, second)


def _tile_of_product(left: Reference, right: Reference, rows: Span, columns: Span, transposed: bool) -> Hidden:
    """Those rows and columns of `left @ right`, or of `left @ right.T`."""
    width, depth = left.shape[1], DEPTH_BYTES // left.dtype.itemsize

    def step(number: Array, total: Hidden) -> Hidden:
        inner = Span.of(number * depth, depth, width)
        spans, over = ((columns, inner), (1, 1)) if transposed else ((inner, columns), (1, 0))
        return total + product(load(left, rows, inner, left.dtype), load(right, *spans, right.dtype), over)

    return jax.lax.fori_loop(0, pl.cdiv(width, depth), step, jnp.zeros((TILE, TILE), jnp.float32))


def _own_tile(hidden: Reference) -> tuple[Span, Span]:
    """Consecutive programs have the same rows, which the cache then holds for them."""
    rows, columns = hidden.shape
    return Span.of(pl.program_id(1) * TILE, TILE, rows), Span.of(pl.program_id(0) * TILE, TILE, columns)


def _matmul_gelu_forward(x: Reference, first: Reference, bias: Reference, value: Reference, *slope: Reference) -> None:
    rows, columns = _own_tile(value)
    biased = _tile_of_product(x, first, rows, columns, transposed=False) + load(bias, Span.single(0), columns)
    below, density = normal_distribution(biased)
    store(value, rows, columns, biased * below)
    if slope:
        store(slope[0], rows, columns, below + biased * density)


def _matmul_gelu_backward(
    d_y: Reference, second: Reference, slope: Reference, d_hidden: Reference, d_bias: Reference
) -> None:
    rows, columns = _own_tile(d_hidden)
    gradient = _tile_of_product(d_y, second, rows, columns, transposed=True) * load(slope, rows, columns)
    store(d_hidden, rows, columns, gradient)
    store(d_bias, Span.single(pl.program_id(1)), columns, gradient.sum(0, keepdims=True))


def _grid(rows: int, hidden: int) -> tuple[int, int]:
    return pl.cdiv(hidden, TILE), pl.cdiv(rows, TILE)


def _activate(interpret: bool, x: Rows, first: First, bias: Bias, with_slope: bool) -> list[Hidden]:
    hidden = jax.ShapeDtypeStruct((len(x), len(bias)), x.dtype)
    outputs = [hidden, hidden] if with_slope else [hidden]
    return launch(_matmul_gelu_forward, (x, first, bias[None]), outputs, _grid(*hidden.shape), WARPS, interpret, STAGES)


def _matmul(left: Array, right: Array) -> Array:
    # The precision is named, because these rules are traced outside whatever default the caller has set.
    return jnp.matmul(left, right, precision=precision(left.dtype))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused_mlp(interpret: bool, x: Rows, first: First, bias: Bias, second: Second) -> Rows:
    (value,) = _activate(interpret, x, first, bias, with_slope=False)
    return _matmul(value, second)


def _forward(interpret: bool, x: Rows, first: First, bias: Bias, second: Second) -> tuple[Rows, Saved]:
    value, slope = _activate(interpret, x, first, bias, with_slope=True)
    return _matmul(value, second), (x, first, second, value, slope)


def _backward(interpret: bool, saved: Saved, d_y: Rows) -> tuple[Rows, First, Bias, Second]:
    x, first, second, value, slope = saved
    grid = _grid(*slope.shape)
    sums = jax.ShapeDtypeStruct((grid[1], len(second)), jnp.float32)
    inputs = d_y, second, slope
    d_hidden, d_bias = launch(_matmul_gelu_backward, inputs, (slope, sums), grid, WARPS, interpret, STAGES)
    return _matmul(d_hidden, first.T), _matmul(x.T, d_hidden), d_bias.sum(0), _matmul(value.T, d_y)


# A forward pass that will be repeated, for `train.remat` or a microbatch, then writes no slope.
_fused_mlp.defvjp(_forward, _backward, optimize_remat=True)
