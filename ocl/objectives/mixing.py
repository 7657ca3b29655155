"""Random erasing, mixup and CutMix, with the distributions that timm gives them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

Image = Float[Array, "size size channels"]
_TRIES = 10
_ERASED_AREA = (0.02, 1 / 3)
_ERASED_ASPECT = 0.3


def _box(size: int, start: Int[Array, " 2"], end: Int[Array, " 2"]) -> Bool[Array, "size size 1"]:
    rows, columns = (start[:, None] <= jnp.arange(size)) & (jnp.arange(size) < end[:, None])
    return (rows[:, None] & columns)[..., None]


def erase(image: Image, key: PRNGKeyArray, chance: float, mean: Array, std: Array) -> Image:
    """Fills the first of some random boxes that fits with noise of the data's mean and deviation."""
    size, (draw_key, noise_key) = len(image), jax.random.split(key)
    draws = jax.random.uniform(draw_key, (5, _TRIES))
    area = size**2 * (_ERASED_AREA[0] + draws[0] * (_ERASED_AREA[1] - _ERASED_AREA[0]))
    aspect = jnp.exp(math.log(_ERASED_ASPECT) * (1 - 2 * draws[1]))
    sides = jnp.round(jnp.sqrt(jnp.stack([area * aspect, area / aspect], axis=1))).astype(jnp.int32)
    fits = (sides < size).all(axis=1)
    chosen = sides[fits.argmax()]
    start = (draws[2:4, 0] * (size - chosen + 1)).astype(jnp.int32)
    erased = _box(size, start, start + chosen) & fits.any() & (draws[4, 0] < chance)
    return jnp.where(erased, mean + std * jax.random.normal(noise_key, image.shape), image)


class Mix(NamedTuple):
    """How one step's batch is mixed."""

    cuts: Bool[Array, ""] | bool  # CutMix, or else mixup
    share: Float[Array, ""] | float  # of an image that stays its own, before a box is clipped
    centre: Int[Array, " 2"]  # of the box

    @classmethod
    def draw(cls, key: PRNGKeyArray, size: int, mixup: float, cutmix: float) -> "Mix":
        """Chooses between mixup and CutMix, whose alphas are given, and draws the mix."""
        switch, share, centre = jax.random.split(key, 3)
        cuts = jax.random.bernoulli(switch, 0.5 if mixup and cutmix else float(cutmix > 0))
        alpha = jnp.where(cuts, cutmix, mixup)
        return cls(cuts, jax.random.beta(share, alpha, alpha), jax.random.randint(centre, (2,), 0, size))

    def apply(
        self, images: Float[Array, "batch size size channels"], targets: Float[Array, "batch classes"]
    ) -> tuple[Float[Array, "batch size size channels"], Float[Array, "batch classes"]]:
        """Each example's partner is the one as far from the other end of the global batch."""
        size = images.shape[1]
        half = (size * jnp.sqrt(1 - self.share)).astype(jnp.int32) // 2
        own = jnp.where(self.cuts, ~_box(size, self.centre - half, self.centre + half), self.share)
        return own * images + (1 - own) * images[::-1], own.mean() * targets + (1 - own.mean()) * targets[::-1]


def smooth_targets(labels: Int[Array, " batch"], classes: int, smoothing: float) -> Float[Array, "batch classes"]:
    """An example with no label has no target, and so adds no loss."""
    return ((1 - smoothing) * jax.nn.one_hot(labels, classes) + smoothing / classes) * (labels >= 0)[:, None]
