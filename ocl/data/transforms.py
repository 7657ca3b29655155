"""The crops for training and for evaluation."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Shaped
from PIL import Image

from ocl.config.settings import DataSettings, Settings
from ocl.data.decoding.pixels import Picture, as_raster, size_of

Pixels = Shaped[np.ndarray, "size size channels"]
Box = tuple[int, int, int, int]  # left, top, right and bottom

_TRIES = 10
MAX_ASPECT = 4 / 3
_MAX_ELONGATION = 32
DRAWS = 3 + 2 * _TRIES  # the flip, the corner, and an area and an aspect for each try


@dataclass(frozen=True)
class EvalCrop:
    """The evaluation crop: resizes the short side to `size / fraction`, and takes the central square of `size`."""

    size: int
    fraction: float
    # Imported models may declare other values for the fields below.
    filter: str = "bicubic"
    squash: bool = False  # resize both sides to that length, ignoring the aspect ratio
    round_down: bool = False  # halve an odd margin as transformers does, instead of as torchvision does

    @classmethod
    def of(cls, data: DataSettings) -> "EvalCrop":
        """Returns the evaluation crop of a run."""
        return cls(data.image_size, data.eval_crop_fraction)

    @property
    def resized(self) -> int:
        """The length of the short side before the crop."""
        return math.floor(self.size / self.fraction)

    def __call__(self, picture: Picture) -> Pixels:
        sides = size_of(picture)
        longest = _MAX_ELONGATION * min(sides)
        if max(sides) > longest and not self.squash:  # a sliver of 1 x 100,000 pixels would be enlarged whole
            sides = min(sides[0], longest), min(sides[1], longest)
            picture = self._centre(picture, *sides)
        width, height = (self.resized if self.squash else self.resized * side // min(sides) for side in sides)
        return as_raster(self._centre(resize(picture, width, height, self.filter), self.size, self.size))

    def _centre(self, picture: Picture, width: int, height: int) -> Picture:
        margins = (whole - part for whole, part in zip(size_of(picture), (width, height), strict=True))
        left, top = (margin // 2 if self.round_down else round(margin / 2) for margin in margins)
        return _crop(picture, (left, top, left + width, top + height))


def training_crop(picture: Picture, draws: Float[np.ndarray, " draws"], settings: Settings) -> Pixels:
    """Applies a random resized crop and a flip. Without `data.crop`, it takes the largest central square."""
    size = settings.input_size
    if settings.data.crop:
        box = training_box(*size_of(picture), draws, settings)
        pixels = as_raster(resize(_crop(picture, box), size, size, "bicubic"))
    else:
        pixels = EvalCrop(size, 1.0)(picture)
    return pixels[:, ::-1] if is_flipped(draws, settings) else pixels


def training_box(width: int, height: int, draws: Float[np.ndarray, " draws"], settings: Settings) -> Box:
    """Returns the part of an image that the training step receives.

    If the objective crops each view itself, this is the largest square that fits.
    """
    if settings.data.crop and not settings.traits.crops_in_step:
        return random_box(width, height, settings.data.crop_min_area, draws[1:])
    side, (x, y) = min(width, height), draws[1:3].tolist() if settings.data.crop else (0.5, 0.5)
    left, top = int(x * (width - side + 1)), int(y * (height - side + 1))
    return left, top, left + side, top + side


def is_flipped(draws: Float[np.ndarray, " draws"], settings: Settings) -> bool:
    """Returns whether the loader mirrors the image that has these random draws."""
    return settings.data.flip and not settings.traits.crops_in_step and bool(draws[0] < 0.5)


def random_box(width: int, height: int, min_area: float, draws: Float[np.ndarray, " draws"]) -> Box:
    """Samples a box as torchvision's RandomResizedCrop does.

    It returns the first box of random area and aspect ratio that fits. If none fits, it returns the largest central box
    with an allowed aspect ratio.
    """
    x, y, *tries = draws.tolist()
    for area_draw, aspect_draw in zip(tries[::2], tries[1::2], strict=True):
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = MAX_ASPECT ** (2 * aspect_draw - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(x * (width - across + 1)), int(y * (height - down + 1))
            break
    else:
        across, down = min(width, round(height * MAX_ASPECT)), min(height, round(width * MAX_ASPECT))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def resize(picture: Picture, width: int, height: int, filter: str) -> Picture:
    """Resizes with one of Pillow's antialiased filters. An array is resized one band at a time, in float32."""
    size, resample = (width, height), Image.Resampling[filter.upper()]
    if isinstance(picture, Image.Image):
        return picture.resize(size, resample)
    bands = np.moveaxis(picture, 2, 0).astype(np.float32, order="C")
    return np.stack([np.asarray(Image.fromarray(band).resize(size, resample)) for band in bands], axis=2)


def _crop(picture: Picture, box: Box) -> Picture:
    left, top, right, bottom = box
    return picture.crop(box) if isinstance(picture, Image.Image) else picture[top:bottom, left:right]
