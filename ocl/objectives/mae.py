"""The masked autoencoder (He et al. 2022), as a baseline on the same encoder."""

from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ocl.model.backbone import Images, Weights
from ocl.model.decoder import Decoder
from ocl.model.patches import normalise, patchify
from ocl.model.pure import PureModule
from ocl.model.shape import ViTShape
from ocl.objectives.base import Objective, Parts
from ocl.objectives.masks import shuffled_patches

Order = Int[Array, "batch patches"]  # the visible patches, then the hidden ones
Hidden = Float[Array, "batch hidden values"]

_TARGET_EPSILON = 1e-6


class MaskedAutoencoder(Objective):
    separable = True

    def forward(self, params: Weights, images: Images, keys: PRNGKeyArray) -> Float[Array, " batch"]:
        return self.errors(params, images, self.order(keys))

    def order(self, keys: PRNGKeyArray) -> Order:
        patches, visible, kind = self.settings.patches, self.settings.view_patches, self.settings.objective.mask
        return jax.vmap(lambda key: shuffled_patches(key, patches, visible, kind))(keys)

    def errors(self, params: Weights, images: Images, order: Order) -> Float[Array, " batch"]:
        """The squared error on the hidden patches, against pixels that are normalised within each patch."""
        pixels, mean, deviation = self._hidden(images, order)
        return jnp.mean((self._predict(params, images, order) - (pixels - mean) / deviation) ** 2, axis=(1, 2))

    def reconstruct(self, params: Weights, images: Images, order: Order) -> Hidden:
        """In the units of the data's mean. Each patch is given its true mean and deviation, which are not predicted."""
        _, mean, deviation = self._hidden(images, order)
        normalised = self._predict(params, images, order) * deviation + mean
        offset, scale = (np.resize(values, normalised.shape[2]) for values in (self.backbone.mean, self.backbone.std))
        return normalised * scale + offset

    def initial_params(self, encoder: dict[str, np.ndarray] | None = None) -> Parts:
        return super().initial_params(encoder) | {
            "decoder": self._decoder.initial_weights(self.settings.seed, "decoder")
        }

    def _predict(self, params: Weights, images: Images, order: Order) -> Hidden:
        visible = order[:, None, : self.settings.view_patches]
        encoded = self.backbone.embed_views(params["encoder"], images, visible, "all")[:, 0]
        return self._decoder(params["decoder"], encoded, order)

    def _hidden(self, images: Images, order: Order) -> tuple[Hidden, Array, Array]:
        backbone, hidden = self.backbone, order[:, self.settings.view_patches :]
        patches = jax.vmap(lambda image, indices: image[indices])(patchify(images, backbone.shape.patch_size), hidden)
        pixels = normalise(patches, backbone.mean, backbone.std)
        variance = pixels.var(axis=2, ddof=1, keepdims=True)
        return pixels, pixels.mean(axis=2, keepdims=True), jnp.sqrt(variance + _TARGET_EPSILON)

    @cached_property
    def _decoder(self) -> PureModule:
        compute, shape = self.backbone.compute, ViTShape.of_decoder(self.settings)
        return PureModule(partial(Decoder, self.backbone.shape.width, shape, compute), compute.dtype)
