"""A pre-norm Vision Transformer that runs on any subset of an image's patches."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ocl.model.attention import ATTENTION, plain_attention
from ocl.model.patches import sincos_positions
from ocl.model.shape import MLP_RATIO, ViTShape, padded_length

Tokens = Float[Array, "batch tokens width"]


def _norm(shape: ViTShape, dtype: str, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The statistics are float32 either way. The one-pass variance loses digits that only float32 would show.
    fast = dtype != "float32"
    return nnx.LayerNorm(shape.width, epsilon=shape.norm_epsilon, dtype=dtype, use_fast_variance=fast, rngs=rngs)


@jax.checkpoint  # the backward pass recomputes this from its input, and so keeps nothing else
def _gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact GELU, in float32 whatever it is given."""
    wide = x.astype(jnp.float32)
    return (wide * (1 + jax.lax.erf(wide * 0.5**0.5)) / 2).astype(x.dtype)


def _per_token(layer: nnx.Linear, x: Float[Array, "batch tokens inputs"]) -> Float[Array, "batch tokens outputs"]:
    """As one matrix of tokens: XLA's CPU code for the weight gradient is much slower over two batch axes."""
    return layer(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:2], -1)


class Block(nnx.Module):
    def __init__(self, shape: ViTShape, dtype: str, attention: str, rngs: nnx.Rngs) -> None:
        width = shape.width
        self.heads = shape.heads
        self.attention = attention
        self.norm1 = _norm(shape, dtype, rngs)
        self.qkv = nnx.Linear(width, 3 * width, dtype=dtype, rngs=rngs)
        self.proj = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.norm2 = _norm(shape, dtype, rngs)
        self.fc1 = nnx.Linear(width, MLP_RATIO * width, dtype=dtype, rngs=rngs)
        self.fc2 = nnx.Linear(MLP_RATIO * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Tokens, length: int) -> Tokens:
        query, key, value = self._split(_per_token(self.qkv, self.norm1(x)), 3)
        return self._finish(x, ATTENTION[self.attention](query, key, value, length))

    def cls_only(self, x: Tokens, length: int) -> Float[Array, "batch 1 width"]:
        """The block's output for CLS. The other tokens only supply keys and values."""
        assert self.qkv.bias is not None
        width, normed = x.shape[-1], self.norm1(x)
        kernel, bias = self.qkv.kernel[...].astype(x.dtype), self.qkv.bias[...].astype(x.dtype)
        (query,) = self._split(normed[:, :1] @ kernel[:, :width] + bias[:width], 1)
        key, value = self._split(normed @ kernel[:, width:] + bias[width:], 2)
        return self._finish(x[:, :1], plain_attention(query, key, value, length))

    def _split(self, packed: Tokens, parts: int) -> list[Float[Array, "batch tokens heads features"]]:
        return [part.reshape(*part.shape[:2], self.heads, -1) for part in jnp.split(packed, parts, axis=-1)]

    def _finish(self, x: Tokens, attended: Float[Array, "batch tokens heads features"]) -> Tokens:
        x = x + _per_token(self.proj, attended.reshape(x.shape))
        return x + _per_token(self.fc2, _gelu(_per_token(self.fc1, self.norm2(x))))


class ViT(nnx.Module):
    """Weights are float32, and `dtype` is what it computes in."""

    def __init__(self, shape: ViTShape, dtype: str, attention: str, rngs: nnx.Rngs) -> None:
        self.shape = shape
        self.attention = attention
        self.patch_embed = nnx.Linear(shape.patch_values, shape.width, dtype=dtype, rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros(shape.width))
        self.blocks = nnx.List([Block(shape, dtype, attention, rngs) for _ in range(shape.depth)])
        self.norm = _norm(shape, "float32", rngs)

    def __call__(
        self, patches: Float[Array, "batch patches values"], positions: Int[Array, "#batch patches"]
    ) -> Float[Array, "batch width"]:
        """The CLS output for normalised patches, each with its row-major place in the image."""
        x = _per_token(self.patch_embed, patches)
        table = jnp.asarray(sincos_positions(self.shape.grid, self.shape.width))
        x = (x + table[positions]).astype(x.dtype)
        cls = jnp.broadcast_to(self.cls_token[...].astype(x.dtype), (len(x), 1, self.shape.width))
        length = x.shape[1] + 1
        # Padding once, with copies of CLS that no token attends to, saves padding q, k and v in every block.
        padding = [cls] * (padded_length(length, self.attention) - length)
        x = jnp.concatenate([cls, x, *padding], axis=1)
        *trunk, last = self.blocks
        for block in trunk:
            x = block(x, length)
        return self.norm(last.cls_only(x, length)[:, 0].astype(jnp.float32))
