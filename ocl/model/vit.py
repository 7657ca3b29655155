"""A pre-norm Vision Transformer that runs on any subset of an image's patches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ocl.model.attention import ATTENTION, plain_attention
from ocl.model.positions import sincos_positions
from ocl.model.shape import MLP_RATIO, Compute, ViTShape, padded_length

Tokens = Float[Array, "batch tokens width"]
Gates = Float[Array, "batch ... 2"] | None  # for drop path: a factor for attention, and one for the MLP


def layer_norm(shape: ViTShape, dtype: str, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The statistics are float32 either way. The one-pass variance loses digits that only float32 would show.
    fast = dtype != "float32"
    return nnx.LayerNorm(shape.width, epsilon=shape.norm_epsilon, dtype=dtype, use_fast_variance=fast, rngs=rngs)


@jax.checkpoint  # the backward pass recomputes this from its input, and so keeps nothing else
def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact GELU, in float32 whatever it is given."""
    wide = x.astype(jnp.float32)
    return (wide * (1 + jax.lax.erf(wide * 0.5**0.5)) / 2).astype(x.dtype)


def per_token(layer: nnx.Linear, x: Float[Array, "batch tokens inputs"]) -> Float[Array, "batch tokens outputs"]:
    """As one matrix of tokens: XLA's CPU code for the weight gradient is much slower over two batch axes."""
    return layer(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:2], -1)


class Block(nnx.Module):
    def __init__(self, shape: ViTShape, compute: Compute, rngs: nnx.Rngs) -> None:
        width, dtype = shape.width, compute.dtype
        self.heads = shape.heads
        self.compute = compute
        self.norm1 = layer_norm(shape, dtype, rngs)
        self.qkv = nnx.Linear(width, 3 * width, dtype=dtype, rngs=rngs)
        self.proj = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.norm2 = layer_norm(shape, dtype, rngs)
        self.fc1 = nnx.Linear(width, MLP_RATIO * width, dtype=dtype, rngs=rngs)
        self.fc2 = nnx.Linear(MLP_RATIO * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Tokens, length: int, gates: Gates = None, cls_only: bool = False) -> Tokens:
        """Only the first `length` tokens are attended to: the rest are padding."""
        method = self._cls_only if cls_only else self._all_tokens
        run: Callable[[Tokens, Gates], Tokens] = lambda x, gates: method(x, length, gates)  # noqa: E731
        return (jax.checkpoint(run) if self.compute.remat else run)(x, gates)

    def _all_tokens(self, x: Tokens, length: int, gates: Gates) -> Tokens:
        query, key, value = self._split(per_token(self.qkv, self.norm1(x)), 3)
        return self._finish(x, ATTENTION[self.compute.attention](query, key, value, length), gates)

    def _cls_only(self, x: Tokens, length: int, gates: Gates) -> Float[Array, "batch 1 width"]:
        """The block's output for CLS. The other tokens only supply keys and values."""
        assert self.qkv.bias is not None
        width, normed = x.shape[-1], self.norm1(x)
        kernel, bias = self.qkv.kernel[...].astype(x.dtype), self.qkv.bias[...].astype(x.dtype)
        (query,) = self._split(normed[:, :1] @ kernel[:, :width] + bias[:width], 1)
        key, value = self._split(normed @ kernel[:, width:] + bias[width:], 2)
        return self._finish(x[:, :1], plain_attention(query, key, value, length), gates)

    def _split(self, packed: Tokens, parts: int) -> list[Float[Array, "batch tokens heads features"]]:
        return [part.reshape(*part.shape[:2], self.heads, -1) for part in jnp.split(packed, parts, axis=-1)]

    def _finish(self, x: Tokens, attended: Float[Array, "batch tokens heads features"], gates: Gates) -> Tokens:
        def gated(branch: Tokens, number: int) -> Tokens:
            return branch if gates is None else branch * gates[:, number, None, None].astype(branch.dtype)

        x = x + gated(per_token(self.proj, attended.reshape(x.shape)), 0)
        return x + gated(per_token(self.fc2, gelu(per_token(self.fc1, self.norm2(x)))), 1)


class ViT(nnx.Module):
    """Weights are float32, whatever it computes in."""

    def __init__(self, shape: ViTShape, compute: Compute, rngs: nnx.Rngs) -> None:
        self.shape = shape
        self.attention = compute.attention
        self.patch_embed = nnx.Linear(shape.patch_values, shape.width, dtype=compute.dtype, rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros(shape.width))
        if shape.positions == "learned":
            self.positions = nnx.Param(jnp.zeros((shape.grid**2 + 1, shape.width)))
        self.blocks = nnx.List([Block(shape, compute, rngs) for _ in range(shape.depth)])
        self.norm = layer_norm(shape, "float32", rngs)

    def __call__(
        self,
        patches: Float[Array, "batch patches values"],
        places: Int[Array, "#batch patches"],
        pool: str = "cls",
        gates: Gates = None,
    ) -> Float[Array, "batch ... width"]:
        """The output for normalised patches, each with its row-major place in the image.

        `pool` is `cls`; `mean`, for the last norm of the patches' mean; `none`, for each patch after that norm; or
        `all`, for CLS and then each patch.
        """
        x, length = self._tokens(patches, places), patches.shape[1] + 1
        for number, block in enumerate(self.blocks):
            cls_only = pool == "cls" and number == self.shape.depth - 1
            x = block(x, length, None if gates is None else gates[:, number], cls_only)
        x = x.astype(jnp.float32)
        kept = x[:, 0] if pool == "cls" else x[:, :length] if pool == "all" else x[:, 1:length]
        return self.norm(kept.mean(axis=1) if pool == "mean" else kept)

    def _tokens(self, patches: Float[Array, "batch patches values"], places: Int[Array, "#batch patches"]) -> Tokens:
        shape, x = self.shape, per_token(self.patch_embed, patches)
        learned = shape.positions == "learned"
        table = self.positions[...] if learned else jnp.asarray(sincos_positions(shape.grid, shape.width))
        x = (x + table[1:][places]).astype(x.dtype)
        cls = jnp.broadcast_to((self.cls_token[...] + table[0]).astype(x.dtype), (len(x), 1, shape.width))
        length = x.shape[1] + 1
        # Padding once, with copies of CLS that no token attends to, saves padding q, k and v in every block.
        padding = [cls] * (padded_length(length, self.attention) - length)
        return jnp.concatenate([cls, x, *padding], axis=1)
