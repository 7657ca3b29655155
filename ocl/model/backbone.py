"""The ViT as a pure function from named weights and raw pixels to features."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from ocl.config.settings import Settings
from ocl.model.patches import normalise, patchify
from ocl.model.pure import PureModule, Weights
from ocl.model.shape import Compute, ViTShape
from ocl.model.vit import Gates, Layer, ViT

Images = Shaped[Array, "batch size size channels"]  # uint8, or float32 in the units of the mean


class Backbone:
    def __init__(
        self,
        shape: ViTShape,
        mean: Sequence[float],
        std: Sequence[float],
        compute: Compute = Compute(),  # noqa: B008  (it is immutable)
    ) -> None:
        self.shape, self.mean, self.std, self.compute = shape, mean, std, compute
        self._vit = PureModule(lambda rngs: ViT(shape, compute, rngs), compute.dtype)
        self.weight_shapes = self._vit.weight_shapes

    @classmethod
    def of(cls, settings: Settings) -> "Backbone":
        assert settings.data.mean is not None and settings.data.std is not None
        return cls(ViTShape.of(settings), settings.data.mean, settings.data.std, Compute.of(settings))

    def initial_weights(self, seed: int) -> dict[str, np.ndarray]:
        return self._vit.initial_weights(seed)

    def embed(
        self, weights: Weights, images: Images, pool: str = "cls", gates: Gates = None
    ) -> Float[Array, "batch ... width"]:
        """The output for whole images, pooled as `ViT` describes."""
        patches = patchify(images, self.shape.patch_size)
        return self._apply(weights, patches, jnp.arange(patches.shape[1])[None], pool, gates)

    def embed_views(
        self, weights: Weights, images: Images, views: Int[Array, "batch views patches"], pool: str = "cls"
    ) -> Float[Array, "batch views ... width"]:
        """The output for each view. Only the views' patches are read, and all views run as one batch."""
        batch, count, length = views.shape
        patches = patchify(images, self.shape.patch_size)
        visible = jax.vmap(lambda image, indices: image[indices])(patches, views)
        features = self._apply(weights, visible.reshape(batch * count, length, -1), views.reshape(-1, length), pool)
        return features.reshape(batch, count, *features.shape[1:])

    def trace(self, weights: Weights, images: Images) -> list[Layer]:
        """The inside of each block, for whole images with their patches in order."""
        patches = normalise(patchify(images, self.shape.patch_size), self.mean, self.std)
        return self._vit(weights, patches, method="trace")

    def _apply(
        self,
        weights: Weights,
        patches: Shaped[Array, "batch patches values"],
        places: Int[Array, "#batch patches"],
        pool: str = "cls",
        gates: Gates = None,
    ) -> Float[Array, "batch ... width"]:
        return self._vit(weights, normalise(patches, self.mean, self.std), places, pool, gates)
