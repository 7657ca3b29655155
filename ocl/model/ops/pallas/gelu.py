"""A layer's bias and the exact GELU in one pass. The backward pass also sums the bias's gradient."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from ocl.model.ops.pallas.launch import launch
from ocl.model.ops.pallas.tiles import Reference, Span, load, store

Rows = Float[Array, "rows width"]
Bias = Float[Array, " width"]

WARPS, COLUMNS, ROWS = 4, 256, 8
STEPS = 8  # tiles under each other that share one partial sum, which keeps those sums a small share of the traffic

# Triton's lowering has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of it, and
# whose exponential is the one that the derivative needs.
_ERF_SCALE = 0.3275911
_ERF_POLYNOMIAL = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def bias_gelu(x: Rows, bias: Bias, *, interpret: bool = False) -> Rows:
    """Returns `gelu(x + bias)`."""
    return _bias_gelu(interpret, x, bias)


def normal_distribution(x: Rows) -> tuple[Rows, Rows]:
    """The standard normal's distribution function and density."""
    bell = jnp.exp2(x * x * (-0.5 / math.log(2)))
    t = 1 / (1 + jnp.abs(x) * (_ERF_SCALE * 0.5**0.5))
    series = t * (_ERF_POLYNOMIAL[0] / 2)
    for coefficient in _ERF_POLYNOMIAL[1:]:
        series = t * (series + coefficient / 2)
    tail = series * bell
    return jnp.where(x < 0, tail, 1 - tail), bell * (2 * math.pi) ** -0.5


def _gelu_forward(x: Reference, bias: Reference, y: Reference) -> None:
    columns = Span.of(pl.program_id(0) * COLUMNS, COLUMNS, x.shape[1])
    rows = Span.of(pl.program_id(1) * ROWS, ROWS, x.shape[0])
    biased = load(x, rows, columns) + load(bias, Span.single(0), columns)
    store(y, rows, columns, biased * normal_distribution(biased)[0])


def _gelu_backward(x: Reference, bias: Reference, d_y: Reference, d_x: Reference, d_bias: Reference) -> None:
    columns, group = Span.of(pl.program_id(0) * COLUMNS, COLUMNS, x.shape[1]), pl.program_id(1)
    biases = load(bias, Span.single(0), columns)

    def step(number: Array, total: Rows) -> Rows:
        rows = Span.of((group * STEPS + number) * ROWS, ROWS, x.shape[0])
        biased = load(x, rows, columns) + biases
        below, density = normal_distribution(biased)
        gradient = load(d_y, rows, columns) * (below + biased * density)
        store(d_x, rows, columns, gradient)
        return total + gradient

    total = jax.lax.fori_loop(0, STEPS, step, jnp.zeros((ROWS, COLUMNS), jnp.float32))
    store(d_bias, Span.single(group), columns, total.sum(0, keepdims=True))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bias_gelu(interpret: bool, x: Rows, bias: Bias) -> Rows:
    grid = pl.cdiv(len(bias), COLUMNS), pl.cdiv(len(x), ROWS)
    return launch(_gelu_forward, (x, bias[None]), [x], grid, WARPS, interpret)[0]


def _forward(interpret: bool, x: Rows, bias: Bias) -> tuple[Rows, tuple[Rows, Bias]]:
    return _bias_gelu(interpret, x, bias), (x, bias)


def _backward(interpret: bool, saved: tuple[Rows, Bias], d_y: Rows) -> tuple[Rows, Bias]:
    x, bias = saved
    grid = pl.cdiv(len(bias), COLUMNS), pl.cdiv(len(x), ROWS * STEPS)
    sums = jax.ShapeDtypeStruct((grid[1], len(bias)), jnp.float32)
    d_x, d_bias = launch(_gelu_backward, (x, bias[None], d_y), (x, sums), grid, WARPS, interpret)
    return d_x, d_bias.sum(0)


_bias_gelu.defvjp(_forward, _backward)
