"""OCL with SigLIP's sigmoid loss (Zhai et al. 2023) in place of the softmax.

    ocl pretrain digits objective.name=examples/custom_objective.py:SigmoidOCL --workdir runs/sigmoid

docs/custom-objectives.md explains each part.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

import ocl
from ocl.objectives import OCL, Context, Loss, Params, State, l2_normalize, tsp_similarity


class Offset(nnx.Module):
    """A learned bias. It starts low, because most pairs in a batch do not match."""

    def __init__(self, start: float) -> None:
        self.bias = nnx.Param(jnp.float32(start))


class SigmoidOCL(OCL):
    """Classifies each pair of views as matching or not. It keeps OCL's views, encoder and settings."""

    initial_bias: float = ocl.setting(-14.0, "The first value of the bias on every logit.", at_most=0)

    def modules(self, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        return super().modules(rngs) | {"offset": Offset(self.initial_bias)}

    def loss(self, params: Params, state: State, cls: Float[Array, "batch 2 width"], context: Context) -> Loss:
        a, b = l2_normalize(cls[:, 0]), l2_normalize(cls[:, 1])
        bias, kappa = self.module("offset", params).bias[...], self.kappa_at(context.progress)
        groups = jnp.arange(len(cls)) // (self.contrast_size or len(cls))

        def image_loss(image: Int[Array, ""], a: Array, b: Array) -> Float[Array, ""]:
            logits = tsp_similarity(b @ a[image], kappa) / self.temperature + bias
            losses = optax.sigmoid_binary_cross_entropy(logits, jax.nn.one_hot(image, len(b)))
            return losses.sum(where=groups == groups[image])

        return context.mean_over_rows(image_loss, a, b), {"bias": bias, "positive_cosine": (a * b).sum(axis=1)}
