"""Random resized crops on the device, with the boxes and the filter of those that the host takes."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from ocl.data.transforms import MAX_ASPECT

Pair = Float[Array, " 2"]  # across, then down, in whole pixels


def random_box(sides: Pair, min_area: float, draws: Float[Array, " draws"]) -> tuple[Pair, Pair]:
    """The corner and the sides of the box that `ocl.data.transforms.random_box` makes of the same draws."""
    area = sides.prod() * (min_area + (1 - min_area) * draws[2::2])
    aspect = MAX_ASPECT ** (2 * draws[3::2] - 1)
    tries = jnp.round(jnp.sqrt(jnp.stack([area * aspect, area / aspect], axis=1)))
    fits = ((tries > 0) & (tries <= sides)).all(axis=1)
    chosen = jnp.where(fits.any(), tries[fits.argmax()], jnp.minimum(sides, jnp.round(sides[::-1] * MAX_ASPECT)))
    return jnp.where(fits.any(), corner_at(draws[:2], sides - chosen), (sides - chosen) // 2), chosen


def corner_at(draws: Pair, margins: Pair) -> Pair:
    """The corner of a box that has these margins to move in, from two uniform draws."""
    return jnp.minimum(jnp.floor(draws * (margins + 1)), margins)


def resized_crop(
    image: Shaped[Array, "height width channels"], corner: Pair, sides: Pair, size: int, flip: Bool[Array, ""] | bool
) -> Float[Array, "size size channels"]:
    """In the image's own units. As in Pillow, a picture is kept from 0 to 255 after each of the two passes."""
    across, down = (_filter(image.shape[1 - axis], corner[axis], sides[axis], size) for axis in (0, 1))
    pixels = image.astype(jnp.float32)
    for axes, weights in (("ow,hwc->hoc", jnp.where(flip, across[::-1], across)), ("oh,hwc->owc", down)):
        pixels = jnp.einsum(axes, weights, pixels, precision="highest")
        pixels = pixels.clip(0, 255) if image.dtype == jnp.uint8 else pixels
    return pixels


def _filter(length: int, start: Array, span: Array, size: int) -> Float[Array, "size length"]:
    """Keys's cubic, widened to antialias where it shrinks. Nothing outside the box counts."""
    scale, inputs = span / size, jnp.arange(length) + 0.5 - start
    x = jnp.abs(inputs - (jnp.arange(size)[:, None] + 0.5) * scale) / jnp.maximum(scale, 1)
    cubic = jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (x - 1) * (x - 2) ** 2 / -2)
    weights = jnp.where((x < 2) & (inputs > 0) & (inputs < span), cubic, 0)
    return weights / weights.sum(axis=1, keepdims=True)
