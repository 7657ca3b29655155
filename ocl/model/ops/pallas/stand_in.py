"""A kernel with the inputs and outputs of cuDNN's attention, which computes nothing.

cuDNN needs a driver to build its plans, so this takes its place in a step that is compiled without a GPU.
"""

import jax
from jaxtyping import Array

from ocl.model.ops.attention import Heads
from ocl.model.ops.pallas.launch import launch
from ocl.model.ops.pallas.tiles import Reference


@jax.custom_vjp
def cudnn_stand_in(query: Heads, key: Heads, value: Heads) -> Heads:
    """Reads and writes the arrays that cuDNN's attention would, so that the compiler counts their bytes."""
    return _opaque((query, key, value), outputs=1)[0]


def _forward(*qkv: Heads) -> tuple[Heads, tuple[Heads, ...]]:
    attended = cudnn_stand_in(*qkv)
    return attended, (*qkv, attended)


def _opaque(inputs: tuple[Heads, ...], outputs: int) -> tuple[Array, ...]:
    def cudnn_stand_in(*arrays: Reference) -> None:
        for output in arrays[-outputs:]:
            output[0, 0, 0, 0] = arrays[0][0, 0, 0, 0]

    return tuple(launch(cudnn_stand_in, inputs, inputs[:outputs], grid=(1,), warps=1, interpret=False))


cudnn_stand_in.defvjp(_forward, lambda saved, gradient: _opaque((*saved, gradient), outputs=3))
