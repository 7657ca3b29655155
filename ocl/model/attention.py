"""Multi-head attention: fused on GPUs, plain elsewhere."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Heads = Float[Array, "batch tokens heads features"]


def attention_weights(query: Heads, key: Heads) -> Float[Array, "batch heads queries keys"]:
    scores = jnp.einsum("bqhf,bkhf->bhqk", query, key, preferred_element_type=jnp.float32)
    return jax.nn.softmax(scores * query.shape[-1] ** -0.5)


def plain_attention(query: Heads, key: Heads, value: Heads, length: int) -> Heads:
    """Attention to the first `length` keys; the rest are padding."""
    key, value = key[:, :length], value[:, :length]
    return jnp.einsum("bhqk,bkhf->bqhf", attention_weights(query, key).astype(value.dtype), value)


def fused_attention(query: Heads, key: Heads, value: Heads, length: int) -> Heads:
    """The same, in one cuDNN kernel."""
    # The lengths are given even when nothing is padded: without a padding mask, cuDNN's backward pass can
    # return NaN for sequences that do not fill its tiles.
    lengths = jnp.full(len(key), length, jnp.int32)
    return jax.nn.dot_product_attention(query, key, value, key_value_seq_lengths=lengths, implementation="cudnn")


ATTENTION = {"xla": plain_attention, "cudnn": fused_attention}
