"""A kernel and its twin as one differentiable function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

Function = Callable[..., Any]


def kernel_or_twin(
    forward: Function,
    backward: Function,
    twin: Function,
    interpret: bool,
    save: Function = lambda inputs, outputs: inputs,
    restore: Function = lambda *saved: saved,
) -> Function:
    """The kernels in a program compiled for CUDA, and otherwise the twin. `interpret` emulates the kernels anywhere.

    They are called as `forward(interpret, *inputs)` and `backward(interpret, gradients, *saved)`. `restore` makes,
    from what was saved, inputs at which the twin has the same derivative.
    """

    # Each pass chooses for itself. Differentiating one choice would save the twin's intermediates too, as zeros.
    def choose(kernel: Function, plain: Function, *arrays: Any) -> Any:
        if interpret:
            return kernel(True, *arrays)
        return jax.lax.platform_dependent(*arrays, cuda=partial(kernel, False), default=plain)

    def run(*inputs: Any) -> Any:
        return choose(forward, twin, *inputs)

    def run_and_save(*inputs: Any) -> tuple[Any, Any]:
        outputs = run(*inputs)
        return outputs, save(inputs, outputs)

    def twin_backward(gradients: Any, *saved: Any) -> Any:
        return jax.vjp(twin, *restore(*saved))[1](gradients)

    function = jax.custom_vjp(run)
    function.defvjp(run_and_save, lambda saved, gradients: choose(backward, twin_backward, gradients, *saved))
    return function
