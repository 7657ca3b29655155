"""The contrastive loss with the t-distributed spherical (T-SP) similarity."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Kappa = Float[Array, ""] | float


def tsp_loss(
    a: Float[ArrayLike, "batch width"], b: Float[ArrayLike, "batch width"], *, kappa: Kappa, temperature: float
) -> Float[Array, ""]:
    """The symmetric loss for matching row i of `a` with row i of `b`, in float32. It normalises both."""
    a, b = jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32)
    if a.ndim != 2 or a.shape != b.shape:
        raise ValueError(f"a and b must both be [batch, width], but are {a.shape} and {b.shape}.")
    logits = tsp_logits(unit(a), unit(b), kappa, temperature)
    rows, columns = jax.nn.logsumexp(logits, axis=1), jax.nn.logsumexp(logits, axis=0)
    return jnp.mean((rows + columns) / 2 - jnp.diagonal(logits))


def tsp_logits(
    a: Float[Array, "rows width"], b: Float[Array, "columns width"], kappa: Kappa, temperature: float
) -> Float[Array, "rows columns"]:
    """For vectors of length 1."""
    cosine = jnp.matmul(a, b.T, precision="highest")
    return 0.5 * (1 + cosine) / (1 + kappa * (1 - cosine)) / temperature


def unit(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """`x` at length 1. A zero vector stays zero, with a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))
