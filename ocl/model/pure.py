"""An NNX module as a pure function of named weights."""

import contextlib
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from ocl.model.positions import sincos_positions

Weights = Mapping[str, Any]  # float32 arrays, by names such as `blocks.0.qkv.kernel`


class PureModule:
    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module], dtype: str) -> None:
        self._dtype = dtype
        self._graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
        leaves, self._tree = jax.tree.flatten_with_path(nnx.to_pure_dict(state))
        self.weight_shapes: dict[str, tuple[int, ...]] = {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf.shape for path, leaf in leaves
        }

    def initial_weights(self, seed: int, part: str = "") -> dict[str, np.ndarray]:
        """Drawn on the host, so that they need no compiling and are the same on every kind of device.

        Modules that name another `part` get other draws for weights of the same name.
        """
        return {
            name: _initial(name, shape, np.random.default_rng([seed, zlib.crc32((part + name).encode())]))
            for name, shape in self.weight_shapes.items()
        }

    def __call__(self, weights: Weights, *arguments: Any, method: str = "__call__") -> Any:
        state = jax.tree.unflatten(self._tree, [weights[name] for name in self.weight_shapes])
        module: Any = nnx.merge(self._graph, state)
        # Accelerators round the inputs of float32 products to fewer bits unless they are told not to.
        with jax.default_matmul_precision("highest") if self._dtype == "float32" else contextlib.nullcontext():
            return getattr(module, method)(*arguments)


def _initial(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if name == "positions":
        return sincos_positions(math.isqrt(shape[0] - 1), shape[1])
    if name.endswith("_token"):
        return 0.02 * rng.standard_normal(shape, np.float32)
    if name.endswith(".kernel"):
        xavier_limit = (6 / sum(shape)) ** 0.5
        return (2 * rng.random(shape, np.float32) - 1) * xavier_limit
    return np.full(shape, name.endswith(".scale"), np.float32)
