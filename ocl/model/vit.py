"""A pre-norm Vision Transformer that runs on any subset of an image's patches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ocl.model.attention import ATTENTION, Heads, attention_weights, plain_attention
from ocl.model.kernels.attention import packed_attention
from ocl.model.kernels.gelu import bias_gelu
from ocl.model.kernels.norm import add_norm
from ocl.model.positions import sincos_positions
from ocl.model.shape import MLP_RATIO, Compute, ViTShape, padded_length

Tokens = Float[Array, "batch tokens width"]
Gates = Float[Array, "batch ... 2"] | None  # for drop path: a factor for attention, and one for the MLP

# The values of `Compute.attention` and `Compute.fusions` that use kernels. No setting gives the second, which
# emulates them on any device, for tests.
PALLAS, INTERPRET = "pallas", "interpret"


class Layer(NamedTuple):
    """What one block did, in float32. The first token is CLS."""

    attention: Float[Array, "batch heads tokens tokens"]
    heads: Heads  # their outputs, before they are mixed
    tokens: Tokens  # the block's output
    normed: Tokens  # the same after the encoder's last norm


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


def _without_bias(layer: nnx.Linear, x: Float[Array, "*rows inputs"]) -> tuple[Float[Array, "rows outputs"], Array]:
    """The layer's product, as one matrix of tokens, and the bias that a kernel has still to add."""
    assert layer.bias is not None
    return x.reshape(-1, x.shape[-1]).astype(layer.dtype) @ layer.kernel[...].astype(layer.dtype), layer.bias[...]


def _gated(branch: Tokens, gates: Gates, number: int) -> Tokens:
    return branch if gates is None else branch * gates[:, number, None, None].astype(branch.dtype)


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

    def __call__(
        self, x: Tokens, length: int, gates: Gates = None, cls_only: bool = False, normed: Tokens | None = None
    ) -> Tokens:
        """Only the first `length` tokens are attended to: the rest are padding. `normed` is `norm1(x)`, if known."""

        def run(x: Tokens, gates: Gates, normed: Tokens | None) -> Tokens:
            x, hidden = self._up_to_fc2(x, normed, length, gates, cls_only)
            return x + _gated(per_token(self.fc2, hidden), gates, 1)

        return (jax.checkpoint(run) if self.compute.remat else run)(x, gates, normed)

    def into(
        self, following: "Block", x: Tokens, length: int, gates: Gates, normed: Tokens | None
    ) -> tuple[Tokens, Tokens | None]:
        """The block's output, and the following block's `normed` where one kernel can give both."""
        # With remat, that norm would be a second array to keep for each block.
        if self.compute.fusions not in (PALLAS, INTERPRET) or self.compute.remat:
            return self(x, length, gates, normed=normed), None
        x, hidden = self._up_to_fc2(x, normed, length, gates, cls_only=False)
        return self._add_norm(x, self.fc2, hidden, following.norm1, gates, 1)

    def look(self, x: Tokens) -> tuple[Float[Array, "batch heads tokens tokens"], Heads]:
        """The attention and the heads' outputs. Beside a call of the block, XLA computes them once for both."""
        query, key, value = self._split(per_token(self.qkv, self.norm1(x)), 3)
        return attention_weights(query, key), plain_attention(query, key, value, x.shape[1]).astype(jnp.float32)

    def _up_to_fc2(
        self, x: Tokens, normed: Tokens | None, length: int, gates: Gates, cls_only: bool
    ) -> tuple[Tokens, Float[Array, "batch tokens hidden"]]:
        """The stream after attention, and GELU's output."""
        normed = self.norm1(x) if normed is None else normed
        attended = self._attend_from_cls(normed, length) if cls_only else self._attend(normed, length)
        x = x[:, :1] if cls_only else x
        if self.compute.fusions not in (PALLAS, INTERPRET):
            x = x + _gated(per_token(self.proj, attended), gates, 0)
            return x, gelu(per_token(self.fc1, self.norm2(x)))
        x, normed = self._add_norm(x, self.proj, attended, self.norm2, gates, 0)
        hidden = bias_gelu(*_without_bias(self.fc1, normed), interpret=self.compute.fusions == INTERPRET)
        return x, hidden.reshape(*x.shape[:2], -1)

    def _attend(self, normed: Tokens, length: int) -> Tokens:
        method = self.compute.attention
        if method in (PALLAS, INTERPRET):
            qkv, bias = _without_bias(self.qkv, normed)
            qkv = qkv.reshape(*normed.shape[:2], -1)
            return packed_attention(qkv, bias, heads=self.heads, length=length, interpret=method == INTERPRET)
        query, key, value = self._split(per_token(self.qkv, normed), 3)
        return ATTENTION[method](query, key, value, length).reshape(normed.shape)

    def _attend_from_cls(self, normed: Tokens, length: int) -> Float[Array, "batch 1 width"]:
        """The other tokens only supply keys and values."""
        assert self.qkv.bias is not None
        width = normed.shape[-1]
        kernel, bias = self.qkv.kernel[...].astype(normed.dtype), self.qkv.bias[...].astype(normed.dtype)
        (query,) = self._split(normed[:, :1] @ kernel[:, :width] + bias[:width], 1)
        key, value = self._split(normed @ kernel[:, width:] + bias[width:], 2)
        return plain_attention(query, key, value, length).reshape(-1, 1, width)

    def _split(self, packed: Tokens, parts: int) -> list[Float[Array, "batch tokens heads features"]]:
        return [part.reshape(*part.shape[:2], self.heads, -1) for part in jnp.split(packed, parts, axis=-1)]

    def _add_norm(
        self, x: Tokens, layer: nnx.Linear, inputs: Tokens, norm: nnx.LayerNorm, gates: Gates, number: int
    ) -> tuple[Tokens, Tokens]:
        """The stream with the gated `layer(inputs)` added, and its norm."""
        assert norm.scale is not None and norm.bias is not None
        branch, bias = _without_bias(layer, inputs)
        gate = None if gates is None else jnp.repeat(gates[:, number].astype(jnp.float32), x.shape[1])[:, None]
        arrays = x.reshape(branch.shape), branch, bias, norm.scale[...], norm.bias[...], gate
        stream, normed = add_norm(*arrays, epsilon=norm.epsilon, interpret=self.compute.fusions == INTERPRET)
        return stream.reshape(x.shape), normed.reshape(x.shape)


def run_blocks(blocks: Sequence[Block], x: Tokens, length: int, gates: Gates = None, cls_only: bool = False) -> Tokens:
    """The blocks in turn, so that fusions can span two of them. `cls_only` applies to the last."""
    normed = None
    for number, (block, following) in enumerate(itertools.pairwise(blocks)):
        x, normed = block.into(following, x, length, None if gates is None else gates[:, number], normed)
    return blocks[-1](x, length, None if gates is None else gates[:, len(blocks) - 1], cls_only, normed)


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
        x = run_blocks(self.blocks, x, length, gates, cls_only=pool == "cls").astype(jnp.float32)
        kept = x[:, 0] if pool == "cls" else x[:, :length] if pool == "all" else x[:, 1:length]
        return self.norm(kept.mean(axis=1) if pool == "mean" else kept)

    def trace(self, patches: Float[Array, "batch patches values"]) -> list[Layer]:
        """Every block's work on whole images. It is for a ViT with plain attention, which pads nothing."""
        x, layers = self._tokens(patches, jnp.arange(patches.shape[1])[None]), []
        for block in self.blocks:
            looked, x = block.look(x), block(x, x.shape[1])
            layers.append(Layer(*looked, x.astype(jnp.float32), self.norm(x.astype(jnp.float32))))
        return layers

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
