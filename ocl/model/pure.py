"""An NNX module as a pure function of named weights."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from ocl.model import shards
from ocl.model.initializers import InitialWeight

Weights = Mapping[str, Any]  # float32 arrays, by names such as `blocks.0.qkv.kernel`


class PureModule:
    """A module's structure apart from its weights, which are kept in a flat dict.

    Attributes:
        is_built_in: Whether it is one of ocl's own modules. Those draw their first weights on the host, and gather
            sharded weights one block at a time.
        weights: The weights of the module that was given, or their shapes if it was abstract.
    """

    def __init__(self, module: nnx.Module) -> None:
        self.is_built_in = type(module).__module__.startswith("ocl.model.")
        self._graph = nnx.graphdef(module)
        params, rest = nnx.state(module, nnx.Param, ...)
        if others := jax.tree.leaves_with_path(nnx.to_pure_dict(rest)):
            raise TypeError(
                f"{type(module).__name__} holds {_name(others[0][0])}, which is not an nnx.Param. Keep running "
                "statistics in the objective's state. Build dropout without rngs=, and pass a key when you call it"
            )
        leaves, self._tree = jax.tree.flatten_with_path(nnx.to_pure_dict(params))
        self.weights = {_name(path, self.is_built_in): leaf for path, leaf in leaves}

    def initial_weights(self, seed: int, part: str = "") -> dict[str, InitialWeight]:
        """The first weights of a built-in module."""
        return {name: InitialWeight(name, weight.shape, seed, part) for name, weight in self.weights.items()}

    def bind(self, weights: Weights) -> Any:
        """The module with these weights."""
        if missing := self.weights.keys() - weights.keys():
            raise KeyError(f"the weights lack {min(missing)}. Their first names are {[*weights][:3]}")
        values = [weights[name] for name in self.weights]
        return nnx.merge(
            self._graph, jax.tree.unflatten(self._tree, values if self.is_built_in else shards.gather(values))
        )


def exact_products(dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Accelerators round the inputs of float32 products to fewer bits, unless they are traced inside this context."""
    return jax.default_matmul_precision("highest") if dtype == "float32" else contextlib.nullcontext()


def _name(path: jax.tree_util.KeyPath, is_built_in: bool = False) -> str:
    """Checkpoints name a built-in block's layers without the `attn` or `mlp` that holds them."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return re.sub(r"\.(attn|mlp)\.", ".", name) if is_built_in else name
