"""The ViT as a pure function from named weights and raw pixels to features."""

import contextlib
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

from ocl.config.settings import Settings
from ocl.model.patches import normalise, patchify
from ocl.model.positions import sincos_positions
from ocl.model.shape import ViTShape
from ocl.model.vit import Gates, ViT

Weights = Mapping[str, Any]  # float32 arrays, by names such as `blocks.0.qkv.kernel`
Images = Shaped[Array, "batch size size channels"]  # uint8, or float32 in the units of the mean


class Backbone:
    def __init__(
        self,
        shape: ViTShape,
        mean: Sequence[float],
        std: Sequence[float],
        dtype: str = "float32",
        attention: str = "xla",
    ) -> None:
        self.shape, self.mean, self.std, self.dtype = shape, mean, std, dtype
        self._graph, state = nnx.split(nnx.eval_shape(lambda: ViT(shape, dtype, attention, nnx.Rngs(0))))
        leaves, self._tree = jax.tree.flatten_with_path(nnx.to_pure_dict(state))
        self.weight_shapes: dict[str, tuple[int, ...]] = {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf.shape for path, leaf in leaves
        }

    @classmethod
    def of(cls, settings: Settings, dtype: str, attention: str) -> "Backbone":
        assert settings.data.mean is not None and settings.data.std is not None
        return cls(ViTShape.of(settings), settings.data.mean, settings.data.std, dtype, attention)

    def initial_weights(self, seed: int) -> dict[str, np.ndarray]:
        """Drawn on the host, so that they need no compiling and are the same on every kind of device."""
        return {name: _initial(name, shape, seed) for name, shape in self.weight_shapes.items()}

    def embed(
        self, weights: Weights, images: Images, pool: str = "cls", gates: Gates = None
    ) -> Float[Array, "batch ... width"]:
        """The output for whole images, pooled as `ViT` describes."""
        patches = patchify(images, self.shape.patch_size)
        return self._apply(weights, patches, jnp.arange(patches.shape[1])[None], pool, gates)

    def embed_views(
        self, weights: Weights, images: Images, views: Int[Array, "batch views patches"]
    ) -> Float[Array, "batch views width"]:
        """The CLS output for each view. Only the views' patches are read, and all views run as one batch."""
        batch, count, length = views.shape
        patches = patchify(images, self.shape.patch_size)
        visible = jax.vmap(lambda image, indices: image[indices])(patches, views)
        features = self._apply(weights, visible.reshape(batch * count, length, -1), views.reshape(-1, length))
        return features.reshape(batch, count, -1)

    def _apply(
        self,
        weights: Weights,
        patches: Shaped[Array, "batch patches values"],
        places: Int[Array, "#batch patches"],
        pool: str = "cls",
        gates: Gates = None,
    ) -> Float[Array, "batch ... width"]:
        model = nnx.merge(self._graph, jax.tree.unflatten(self._tree, [weights[name] for name in self.weight_shapes]))
        # Accelerators round the inputs of float32 products to fewer bits unless they are told not to.
        exact = jax.default_matmul_precision("highest") if self.dtype == "float32" else contextlib.nullcontext()
        with exact:
            return model(normalise(patches, self.mean, self.std), places, pool, gates)


def _initial(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name == "positions":
        return sincos_positions(math.isqrt(shape[0] - 1), shape[1])
    if name == "cls_token":
        return 0.02 * rng.standard_normal(shape, np.float32)
    if name.endswith(".kernel"):
        xavier_limit = (6 / sum(shape)) ** 0.5
        return (2 * rng.random(shape, np.float32) - 1) * xavier_limit
    return np.full(shape, name.endswith(".scale"), np.float32)
