"""MAE's decoder, which predicts hidden patches from the encoder's tokens."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ocl.model.positions import sincos_positions
from ocl.model.shape import Compute, ViTShape, padded_length
from ocl.model.vit import Block, layer_norm, per_token, run_blocks


class Decoder(nnx.Module):
    def __init__(self, encoder_width: int, shape: ViTShape, compute: Compute, rngs: nnx.Rngs) -> None:
        self.shape, self.attention = shape, compute.attention
        self.embed = nnx.Linear(encoder_width, shape.width, dtype=compute.dtype, rngs=rngs)
        self.mask_token = nnx.Param(jnp.zeros(shape.width))
        self.blocks = nnx.List([Block(shape, compute, rngs) for _ in range(shape.depth)])
        self.norm = layer_norm(shape, compute.dtype, rngs)
        self.predict = nnx.Linear(shape.width, shape.patch_values, dtype=compute.dtype, rngs=rngs)

    def __call__(
        self, encoded: Float[Array, "batch seen width"], order: Int[Array, "batch patches"]
    ) -> Float[Array, "batch hidden values"]:
        """`encoded` is CLS and then the first patches of `order`. The rest of those are predicted, in that order.

        Attention knows a token's place only from its position, so the tokens are never put back in rows.
        """
        (batch, seen, _), length = encoded.shape, order.shape[1] + 1
        known, padded = per_token(self.embed, encoded), padded_length(length, self.attention)
        x = jnp.concatenate([known, jnp.broadcast_to(self.mask_token[...], (batch, padded - seen, known.shape[2]))], 1)
        places = jnp.pad(order + 1, ((0, 0), (1, padded - length)))
        x = (x + jnp.asarray(sincos_positions(self.shape.grid, self.shape.width))[places]).astype(known.dtype)
        x = run_blocks(self.blocks, x, length)
        return per_token(self.predict, self.norm(x[:, seen:length])).astype(jnp.float32)
