"""The contrastive loss with the t-distributed spherical (T-SP) similarity. Every OCL recipe runs this code."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from ocl.objectives.rows import MeanOverRows, mean_over_rows

Kappa = Float[Array, ""] | float
Views = Float[Array, "batch width"]  # one view of each image


def tsp_loss(
    a: Float[ArrayLike, "batch width"],
    b: Float[ArrayLike, "batch width"],
    *,
    kappa: Kappa,
    temperature: float,
    group_size: int | None = None,
    mean_over_rows: MeanOverRows = mean_over_rows,
) -> Float[Array, ""]:
    """The symmetric loss for matching row i of `a` with row i of `b`, in float32. It normalises both.

    With a `group_size`, each row is compared only within its group of consecutive rows.
    """
    a, b = jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32)
    if a.ndim != 2 or a.shape != b.shape:
        raise ValueError(f"a and b must both be [batch, width], but are {a.shape} and {b.shape}.")
    groups = jnp.arange(len(a)) // (group_size or len(a))

    def view_loss(image: Int[Array, ""], views: Views, others: Views) -> Float[Array, ""]:
        """One view of the image must pick out the image's other view."""
        logits = tsp_similarity(jnp.dot(others, views[image], precision="highest"), kappa) / temperature
        return cross_entropy(jnp.where(groups == groups[image], logits, -jnp.inf), image)

    def image_loss(image: Int[Array, ""], a: Views, b: Views) -> Float[Array, ""]:
        return (view_loss(image, a, b) + view_loss(image, b, a)) / 2

    return mean_over_rows(image_loss, l2_normalize(a), l2_normalize(b))


def tsp_similarity(cosine: Float[Array, "*shape"], kappa: Kappa) -> Float[Array, "*shape"]:
    """The paper's similarity, which goes from 0 for opposite vectors to 1 for equal ones."""
    return 0.5 * (1 + cosine) / (1 + kappa * (1 - cosine))


def cross_entropy(logits: Float[Array, " batch"], target: Int[Array, ""]) -> Float[Array, ""]:
    """The softmax cross-entropy. Images outside the target's group have a logit of minus infinity."""
    return jax.nn.logsumexp(logits) - logits.sum(where=jnp.arange(len(logits)) == target)


def l2_normalize(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """Scales each vector to length 1. A zero vector stays zero, and has a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))
