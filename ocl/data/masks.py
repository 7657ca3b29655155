"""Segmentation masks: for each file in a folder named `images`, one of the same name in `masks` beside it."""

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import Int
from PIL import Image

from ocl.data.decode import decode, open_image, upright
from ocl.data.pixels import size_of
from ocl.data.transforms import EvalCrop
from ocl.data.walk import IMAGES, MASKS
from ocl.errors import DamagedError, InputError

_SUFFIXES = (".png", ".PNG", ".tif", ".tiff", ".bmp", ".gif")


def images_folder(root: Path) -> Path:
    """ADE20K and others put the splits inside `images`."""
    return root / IMAGES if (root / IMAGES).is_dir() else root


def find_mask(image: Path) -> Path:
    folder = next((parent for parent in image.parents if parent.name.lower() == IMAGES), None)
    if folder is None:
        raise InputError(f"Segmentation needs folders named images and masks side by side, but {image} is in neither.")
    within = image.relative_to(folder)
    names = [spelling for name in MASKS for spelling in (name, name.title())]
    candidates = (folder.with_name(name) / within.with_suffix(suffix) for name in names for suffix in _SUFFIXES)
    if mask := next(filter(Path.is_file, candidates), None):
        return mask
    raise InputError(f"{image} has no mask: it should be {folder.with_name(MASKS[0]) / within.with_suffix('.png')}.")


def read_mask(image: Path, crop: EvalCrop) -> Int[np.ndarray, "size size"]:
    """The class of each pixel that the evaluation crop shows. A palette's indices are classes, and not its colours."""
    path = find_mask(image)
    try:
        mask = upright(open_image(path.read_bytes()))
        values = np.asarray(mask)
    except Exception as error:  # decoders raise many kinds of error on damaged files
        raise DamagedError(f"its mask, {path.name}, cannot be read") from error
    if values.ndim == 3 and (values[..., :3] != values[..., :1]).any() and mask.mode != "LA":
        raise InputError(f"{path} has colours. A mask holds a class number for each pixel: grey, or with a palette.")
    width, height = size_of(decode(image.read_bytes()))
    if abs(mask.width * height - mask.height * width) > max(width, height):
        raise InputError(f"{path} is {mask.width} x {mask.height}, but its image is {width} x {height}.")
    classes = Image.fromarray(np.atleast_3d(values)[..., 0].astype(np.int32))
    fitted = classes.resize((width, height), Image.Resampling.NEAREST)
    return dataclasses.replace(crop, filter="nearest")(fitted)[..., 0]
