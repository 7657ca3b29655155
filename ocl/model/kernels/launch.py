"""Starting a kernel through Pallas's Triton back end."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton


def launch(
    body: Callable[..., None], inputs: Sequence[Any], outputs: Sequence[Any], grid: tuple[int, ...], warps: int,
    interpret: bool,
) -> Any:  # fmt: skip
    """Runs `body` at each point of the grid, on references to the whole of each input and then of each output.

    Only the shapes and dtypes of `outputs` are read. An input or output that is None stays None.
    """
    given = [array is not None for array in (*inputs, *outputs)]

    def program(*references: Any) -> None:
        remaining = iter(references)
        body(*(next(remaining) if is_given else None for is_given in given))

    results = pl.pallas_call(
        program,
        [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in outputs if like is not None],
        grid=grid,
        # These parameters also choose Triton: without them, JAX 0.10 compiles for Mosaic GPU.
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
        interpret=interpret,
        name=getattr(body, "func", body).__name__.strip("_"),
    )(*(array for array in inputs if array is not None))
    remaining = iter(results)
    return [None if like is None else next(remaining) for like in outputs]
