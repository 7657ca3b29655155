"""One candidate's trial: a block's forward and backward passes, compared with plain JAX and then timed."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from ocl.distributed.mesh import Devices
from ocl.model.compute import Compute
from ocl.model.pure import PureModule, Weights, exact_products
from ocl.model.vit import Block
from ocl.train.kernels.candidates import Workload

Tokens = Float[Array, "sequences tokens width"]
Tensors = dict[str, Array]

# The largest difference from float32 that is allowed, relative to each tensor's largest value.
TOLERANCE = {"float32": 1e-4, "bfloat16": 4e-2}
_ROUNDS, _ROUND_SECONDS = 5, 0.05


class Measurement(NamedTuple):
    """How far a candidate is from plain JAX, and how long it takes."""

    error: float  # in the tensor that is furthest from the reference
    tensor: str
    milliseconds: float


def measure(compute: Compute, workloads: Sequence[Workload]) -> Measurement:
    """Checks the kernels of `compute` on every workload. The time is of those that are trained, if there are any."""
    errors, milliseconds = [], 0.0
    for workload in workloads:
        run, expected = _both_passes(compute, workload), _reference(workload, compute.dtype)
        errors += [(_error(actual, expected[name]), name) for name, actual in run().items()]
        if workload.is_trained or not any(other.is_trained for other in workloads):
            milliseconds += workload.shape.depth * _milliseconds(run)
    return Measurement(*max(errors), milliseconds)


@functools.cache
def _reference(workload: Workload, dtype: str) -> dict[str, np.ndarray]:
    """Plain JAX in float32. It waits on the host, so that each trial has the device's memory to itself."""
    return jax.device_get(_both_passes(Compute(), workload, inputs_dtype=dtype)())


def _both_passes(compute: Compute, workload: Workload, inputs_dtype: str | None = None) -> Callable[[], Tensors]:
    """Compiles one block, and returns a function that gives its output and all its gradients."""
    length, shape = workload.tokens, dataclasses.replace(workload.shape, depth=1)
    block = PureModule(nnx.eval_shape(lambda: Block(shape, compute, nnx.Rngs(0))))

    def passes(weights: Weights, x: Tokens, d_y: Tokens) -> Tensors:
        with exact_products(compute.dtype):
            y, pull_back = jax.vjp(lambda weights, x: block.bind(weights)(x, length), weights, x)
        if not workload.is_trained:
            return {"the output": y}
        # As in a step, the backward pass may use only what the forward pass left in memory.
        y, pull_back, d_y = jax.lax.optimization_barrier((y, pull_back, d_y))
        d_weights, d_x = pull_back(d_y)
        named = {f"the gradient of {name}": gradient for name, gradient in d_weights.items()}
        return {"the output": y, "the gradient of the input": d_x, **named}

    shapes = tuple((name, weight.shape) for name, weight in block.weights.items())
    weights, *tokens = _inputs(workload, shapes, inputs_dtype or compute.dtype)
    padding = (0, 0), (0, compute.padded_length(length, shape.head_size) - length), (0, 0)
    arguments = jax.device_put((weights, *(np.pad(each, padding).astype(jnp.dtype(compute.dtype)) for each in tokens)))
    compiled = Devices(jax.devices()[:1]).compile(jax.jit(passes).lower(*arguments))
    return functools.partial(compiled, *arguments)


@functools.cache
def _inputs(workload: Workload, shapes: tuple[tuple[str, tuple[int, ...]], ...], dtype: str) -> tuple[Any, ...]:
    """Weights, tokens and the output's gradient. No bias is zero and no scale is one, so each of them matters."""
    rng = np.random.default_rng(0)
    weights = {
        name: name.endswith("scale") + rng.standard_normal(shape, np.float32) * (shape[0] ** -0.5 if shape[1:] else 0.3)
        for name, shape in shapes
    }
    size = 2, workload.sequences, workload.tokens, workload.shape.width
    return weights, *rng.standard_normal(size, np.float32).astype(jnp.dtype(dtype))


def _error(actual: Array, expected: np.ndarray) -> float:
    unpadded = np.asarray(actual)[tuple(map(slice, expected.shape))].astype(np.float32)
    error = float(np.abs(unpadded - expected).max() / np.abs(expected).max())
    return error if math.isfinite(error) else math.inf


def _milliseconds(run: Callable[[], Tensors]) -> float:
    """The median round. Calls are sent back to back, as a step sends its blocks."""

    def seconds_each(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            results = run()
        jax.block_until_ready(results)
        return (time.perf_counter() - began) / calls

    calls = min(math.ceil(_ROUND_SECONDS / seconds_each(1)), 20)
    return 1000 * statistics.median(seconds_each(calls) for _ in range(_ROUNDS))
