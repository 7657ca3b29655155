"""The pairs of views that test OCL's premise, drawn by the code that draws them in training."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from ocl.config.settings import DataSettings
from ocl.config.values import specs_for
from ocl.data.decoding.pixels import PixelFormat
from ocl.data.transforms import DRAWS
from ocl.errors import InputError
from ocl.model.backbone import Images
from ocl.model.config import ViTConfig
from ocl.model.patches import normalise, patchify, unit_scale
from ocl.objectives.colour import recolour
from ocl.objectives.crops import random_box, resized_crop
from ocl.objectives.masks import VIEW_STREAM
from ocl.objectives.views import split_views

CHANGES = ("none", "recoloured", "cropped")  # of the picture that view B is taken from
_LEVELS, _REACH = 16, 2.5  # of a colour histogram, and the deviations that it spans on either side

Views = Int[Array, "batch 2 length"]


@dataclass(frozen=True)
class Masking:
    """How an image's patches are masked, and split into two views.

    Attributes:
        ratio: The share of the patches that neither view holds.
        kind: The kind of mask, as in `objective.mask`.
    """

    ratio: float
    kind: str = "independent"

    def length(self, shape: ViTConfig) -> int:
        """Returns the number of patches in one view. Raises `InputError` if a view would be empty."""
        patches = shape.grid**2
        if not (length := int(patches * (1 - self.ratio)) // 2):
            raise InputError(f"--mask-ratio {self.ratio:g} leaves a view empty, as an image has {patches} patches.")
        return length

    def views(self, keys: PRNGKeyArray, shape: ViTConfig) -> Views:
        """Returns the patches of each image's two views. There is a key for each image."""
        return split_views(keys, shape.grid**2, self.length(shape), self.kind)

    def of_two_objects(self, keys: PRNGKeyArray, shape: ViTConfig) -> Int[Array, "batch 4 length"]:
        """Returns two random views, and then a view of each half of the image. No view is longer than a half."""
        grid, length = shape.grid, min(self.length(shape), shape.grid * (shape.grid // 2))
        places = np.arange(grid**2).reshape(grid, grid)
        halves = [
            jax.vmap(lambda key, half=half: jax.random.permutation(jax.random.fold_in(key, VIEW_STREAM), half))(keys)
            for half in (places[:, : grid // 2].ravel(), places[:, grid // 2 :].ravel())
        ]
        apart = jnp.stack([half[:, :length] for half in halves], axis=1)
        return jnp.concatenate([self.views(keys, shape)[:, :, :length], apart], axis=1)


def changed(images: Images, keys: PRNGKeyArray, pixels: PixelFormat) -> Float[Array, "batch 3 size size channels"]:
    """Each image as it is, with `ocl_plus`'s random colours (always jittered), and as a random resized crop."""
    specs, size = specs_for("ocl_plus"), images.shape[1]
    jitter, greyscale = (specs[f"objective.{name}"].default for name in ("colour_jitter", "greyscale"))

    def three(image: Shaped[Array, "size size channels"], key: PRNGKeyArray) -> Array:
        colours, box = jax.random.split(jax.random.fold_in(key, VIEW_STREAM))
        draws = jax.random.uniform(box, (DRAWS - 1,))
        corner, sides = random_box(jnp.float32([size, size]), DataSettings.crop_min_area, draws)
        cropped = resized_crop(image, corner, sides, size, False) / (255 if image.dtype == jnp.uint8 else 1)
        plain = unit_scale(image)
        return jnp.stack([plain, recolour(plain, colours, jitter, greyscale, pixels, 1.0), cropped])

    return jax.vmap(three)(images, keys)


def colour_statistics(
    images: Images, view: Int[Array, "batch length"], patch_size: int, pixels: PixelFormat
) -> Float[Array, "batch bins"]:
    """The square roots of a view's histograms, so that the cosine of two is Bhattacharyya's coefficient."""
    patches = jnp.take_along_axis(patchify(images, patch_size), view[..., None], axis=1)
    values = normalise(patches, pixels.mean, pixels.std).reshape(len(images), -1, pixels.channels)
    levels = ((values / _REACH + 1) * _LEVELS / 2).clip(0, _LEVELS - 1).astype(jnp.int32)
    return jnp.sqrt((levels[..., None] == np.arange(_LEVELS)).mean(axis=1)).reshape(len(images), -1)


def side_by_side(
    images: Shaped[np.ndarray, "images size size channels"], kinds: Int[np.ndarray, " images"], shape: ViTConfig
) -> tuple[Shaped[np.ndarray, "pairs size size channels"], Int[np.ndarray, "pairs 2"]]:
    """Returns pictures that each join the middles of two images, and the rows of those two images.

    Each image is joined to the earliest unpaired image of another kind.
    """
    waiting: list[int] = []
    pairs = []
    for row, kind in enumerate(kinds):
        if waiting and kinds[waiting[0]] != kind:
            pairs.append((waiting.pop(0), row))
        else:
            waiting.append(row)
    rows, size, left = np.array(pairs, int).reshape(-1, 2), shape.image_size, shape.grid // 2 * shape.patch_size
    widths = left, size - left
    strips = [images[each, :, (size - width) // 2 :][:, :, :width] for each, width in zip(rows.T, widths, strict=True)]
    return np.concatenate(strips, axis=2), rows
