"""Converts images to 8-bit RGB for previews and figures."""

import numpy as np
from jaxtyping import Int, Shaped, UInt8

from ocl.data.decoding.pixels import PICTURE, PixelFormat

Pictures = UInt8[np.ndarray, "images size size 3"]

_HIDDEN = (70, 90, 140)  # a blue, so that hidden patches stand out in grey images too


def viewable(images: Shaped[np.ndarray, "images size size channels"], pixels: PixelFormat) -> Pictures:
    """Returns the images as RGB pictures.

    Bands are shown in false colour. The first, middle and last band are each stretched over five standard deviations.
    """
    values = images / 255 if images.dtype == np.uint8 else images
    if pixels.kind != PICTURE:
        values = 0.5 + (values - pixels.mean) / pixels.std / 5
    shown = np.linspace(0, pixels.channels - 1, 3).round().astype(int)
    return np.rint(255 * values[..., shown].clip(0, 1)).astype(np.uint8)


def show_patches(pictures: Pictures, patches: Int[np.ndarray, "images patches"], patch_size: int) -> Pictures:
    """Returns the pictures with every patch painted over, except for the given `patches`."""
    grid = pictures.shape[1] // patch_size
    visible = (patches[..., None] == np.arange(grid * grid)).any(axis=1).reshape(-1, grid, grid, 1)
    return np.where(visible.repeat(patch_size, 1).repeat(patch_size, 2), pictures, np.array(_HIDDEN, np.uint8))
