"""Starting a kernel through Pallas's Triton back end."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

# Users can do nothing about this warning. If the back end is removed, ocl chooses other kernels.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


def launch(
    body: Callable[..., None], inputs: Sequence[Any], outputs: Sequence[Any], grid: tuple[int, ...], warps: int,
    interpret: bool, stages: int = 1,
) -> Any:  # fmt: skip
    """Runs `body` at each point of the grid, on references to the whole of each input and then of each output.

    Only the shapes and dtypes of `outputs` are read. A loop in `body` loads its tiles `stages` turns ahead.
    """
    return pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in outputs],
        grid=grid,
        # These parameters also choose Triton: without them, JAX 0.10 compiles for Mosaic GPU.
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
        name=getattr(body, "func", body).__name__.strip("_"),
    )(*inputs)
