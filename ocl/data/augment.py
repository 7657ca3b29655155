"""RandAugment (Cubuk et al. 2020), with the operations and strengths of timm's `rand-m9-mstd0.5-inc1`."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageEnhance, ImageOps

from ocl.data.decoding.pixels import PICTURE, PixelFormat, as_image, as_raster
from ocl.data.transforms import Pixels

_LAYERS = 2
_PROBABILITY = 0.5
_MAGNITUDE_STD = 0.5  # the magnitude has a scale of 0 to 10
DRAWS = 5 * _LAYERS  # for each layer: the operation, whether it applies, its strength, its sign and its seed

Affine = tuple[float, float, float, float, float, float]


def _rotation(strength: float, size: int) -> Affine:
    cos, sin, centre = math.cos(strength * math.pi / 6), math.sin(strength * math.pi / 6), size / 2
    return cos, -sin, centre * (1 - cos + sin), sin, cos, centre * (1 - cos - sin)


def _enhancer(kind: Callable[[Image.Image], ImageEnhance._Enhance]) -> Callable[[Image.Image, float], Image.Image]:
    return lambda image, strength: kind(image).enhance(1 + 0.9 * strength)


# A strength runs from -1 to 1.
GEOMETRY: dict[str, Callable[[float, int], Affine]] = {
    "rotate": _rotation,
    "shear_x": lambda strength, size: (1, 0.3 * strength, 0, 0, 1, 0),
    "shear_y": lambda strength, size: (1, 0, 0, 0.3 * strength, 1, 0),
    "shift_x": lambda strength, size: (1, 0, 0.45 * strength * size, 0, 1, 0),
    "shift_y": lambda strength, size: (1, 0, 0, 0, 1, 0.45 * strength * size),
}
COLOUR: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "auto_contrast": lambda image, strength: ImageOps.autocontrast(image),
    "equalise": lambda image, strength: ImageOps.equalize(image),
    "invert": lambda image, strength: ImageOps.invert(image),
    "posterise": lambda image, strength: ImageOps.posterize(image, max(4 - int(4 * abs(strength)), 1)),
    "solarise": lambda image, strength: ImageOps.solarize(image, 256 - int(256 * abs(strength))),
    "lift": lambda image, strength: image.point(lambda level: level + int(110 * abs(strength)) * (level < 128)),
    "saturation": _enhancer(ImageEnhance.Color),
    "contrast": _enhancer(ImageEnhance.Contrast),
    "brightness": _enhancer(ImageEnhance.Brightness),
    "sharpness": _enhancer(ImageEnhance.Sharpness),
}
# The ratios between bands carry information, so bands get only mild changes of gain and contrast.
RADIOMETRY: dict[str, Callable[[Pixels, float, int], Pixels]] = {
    "gain": lambda bands, strength, seed: bands * (1 + 0.2 * strength),
    "band_gains": lambda bands, strength, seed: bands * (1 + 0.05 * strength * _signed_draws(seed, bands.shape[2])),
    "band_contrast": lambda bands, strength, seed: bands + 0.3 * strength * (bands - bands.mean(axis=(0, 1))),
}


def rand_augment(pixels: Pixels, draws: Float[np.ndarray, " draws"], magnitude: float, format: PixelFormat) -> Pixels:
    """Applies up to two random operations to an image. `draws` holds `DRAWS` uniform numbers in [0, 1)."""
    names = [*GEOMETRY, *(COLOUR if format.kind == PICTURE else RADIOMETRY)]
    for which, chance, level, sign, seed in draws.reshape(_LAYERS, -1).tolist():
        if chance < _PROBABILITY:
            strength = min(max(NormalDist(magnitude, _MAGNITUDE_STD).inv_cdf(level or 0.5), 0), 10) / 10
            name = names[int(which * len(names))]
            pixels = apply(name, pixels, math.copysign(strength, sign - 0.5), format, int(seed * 2**53))
    return pixels


def apply(name: str, pixels: Pixels, strength: float, format: PixelFormat, seed: int = 0) -> Pixels:
    """Applies the named operation. Pixels that move into view get the mean, which the encoder sees as zero."""
    if name in RADIOMETRY:
        return RADIOMETRY[name](pixels, strength, seed).astype(np.float32)
    if name in COLOUR:
        return as_raster(COLOUR[name](as_image(pixels), strength))
    affine, size = GEOMETRY[name](strength, len(pixels)), pixels.shape[:2]
    fills = [round(255 * mean) for mean in format.mean] if format.kind == PICTURE else format.mean
    moved = [
        Image.fromarray(band).transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BICUBIC, fillcolor=fill)
        for band, fill in zip(np.moveaxis(pixels, 2, 0), fills, strict=True)
    ]
    return np.stack([np.asarray(band) for band in moved], axis=2)


def _signed_draws(seed: int, count: int) -> Float[np.ndarray, " count"]:
    return np.random.PCG64(seed).random_raw(count) / 2**63 - 1
