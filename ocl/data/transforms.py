"""The crops for training and for evaluation."""

import math

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from ocl.config.settings import DataSettings

Pixels = UInt8[np.ndarray, "size size channels"]
Box = tuple[int, int, int, int]

_TRIES = 10
_MAX_ASPECT = 4 / 3
_MAX_ELONGATION = 32
DRAWS = 3 + 2 * _TRIES  # the flip, the corner, and an area and an aspect for each try


def training_crop(image: Image.Image, draws: Float[np.ndarray, " draws"], data: DataSettings) -> Pixels:
    """A random resized crop and a flip. Without `data.crop`, the largest central square."""
    size = data.image_size
    if data.crop:
        box = random_box(image.width, image.height, data.crop_min_area, draws[1:])
        pixels = _pixels(image.crop(box).resize((size, size), Image.Resampling.BICUBIC))
    else:
        pixels = centre_crop(image, size, 1.0)
    return pixels[:, ::-1] if data.flip and draws[0] < 0.5 else pixels


def random_box(width: int, height: int, min_area: float, draws: Float[np.ndarray, " draws"]) -> Box:
    """The first box of random area and aspect that fits, or else the largest central one of allowed aspect."""
    x, y, *tries = draws.tolist()
    for area_draw, aspect_draw in zip(tries[::2], tries[1::2], strict=True):
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = _MAX_ASPECT ** (2 * aspect_draw - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(x * (width - across + 1)), int(y * (height - down + 1))
            break
    else:
        across, down = min(width, round(height * _MAX_ASPECT)), min(height, round(width * _MAX_ASPECT))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def centre_crop(image: Image.Image, size: int, fraction: float) -> Pixels:
    """Resizes the short side to `size / fraction`, and takes the central square of `size`."""
    longest = _MAX_ELONGATION * min(image.size)
    if max(image.size) > longest:  # a sliver of 1 x 100,000 pixels would otherwise be enlarged whole
        image = _centre(image, min(image.width, longest), min(image.height, longest))
    width, height = (int(size / fraction) * side // min(image.size) for side in image.size)
    return _pixels(_centre(image.resize((width, height), Image.Resampling.BICUBIC), size, size))


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)
