"""A picture of its own for each view, which takes away two shortcuts: shared framing and shared colour."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from ocl.config.settings import Settings
from ocl.data.pixels import PixelFormat
from ocl.data.transforms import DRAWS
from ocl.model.backbone import Images
from ocl.model.patches import unit_scale
from ocl.objectives.colour import recolour
from ocl.objectives.crops import random_box, resized_crop
from ocl.objectives.masks import VIEW_STREAM


def view_images(images: Images, keys: PRNGKeyArray, settings: Settings) -> Float[Array, "batch 2 size size channels"]:
    """In the units of the mean and deviation."""

    def both(image: Shaped[Array, "side side channels"], key: PRNGKeyArray) -> Float[Array, "2 size size channels"]:
        return jax.vmap(lambda key: _view(image, key, settings))(jax.random.split(jax.random.fold_in(key, VIEW_STREAM)))

    return jax.vmap(both)(images, keys)


def _view(
    image: Shaped[Array, "side side channels"], key: PRNGKeyArray, settings: Settings
) -> Float[Array, "size size channels"]:
    data, objective, (crop_key, colour_key) = settings.data, settings.objective, jax.random.split(key)
    view = unit_scale(image)
    if objective.separate_crops:
        draws = jax.random.uniform(crop_key, (DRAWS,))
        flip = data.flip & (draws[0] < 0.5)
        if data.crop:
            box = random_box(jnp.float32(image.shape[:2]), data.crop_min_area, draws[1:])
            view = resized_crop(image, *box, data.image_size, flip) / (255 if image.dtype == jnp.uint8 else 1)
        else:
            view = jnp.where(flip, view[:, ::-1], view)
    if objective.colour_jitter or objective.greyscale:
        view = recolour(view, colour_key, objective.colour_jitter, objective.greyscale, PixelFormat.of(data))
    return view
