"""Segmentation masks: for each file in a folder named `images`, one of the same name in `masks` beside it."""

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, Shaped
from PIL import Image

from ocl.data.decode import decode, open_image, upright
from ocl.data.pixels import size_of
from ocl.data.transforms import EvalCrop
from ocl.data.walk import IMAGES, MASKS
from ocl.errors import DamagedError, InputError

SUFFIXES = (".png", ".PNG", ".tif", ".tiff", ".bmp", ".gif")


def images_folder(root: Path) -> Path:
    """ADE20K and others put the splits inside `images`."""
    return root / IMAGES if (root / IMAGES).is_dir() else root


def find_mask(image: Path) -> Path:
    folder = next((parent for parent in image.parents if parent.name.lower() == IMAGES), None)
    if folder is None:
        raise InputError(f"Segmentation needs folders named images and masks side by side, but {image} is in neither.")
    within = image.relative_to(folder)
    names = [spelling for name in MASKS for spelling in (name, name.title())]
    candidates = (folder.with_name(name) / within.with_suffix(suffix) for name in names for suffix in SUFFIXES)
    if mask := next(filter(Path.is_file, candidates), None):
        return mask
    raise InputError(f"{image} has no mask: it should be {folder.with_name(MASKS[0]) / within.with_suffix('.png')}.")


def has_mask(image: Path) -> bool:
    try:
        return bool(find_mask(image))
    except InputError:
        return False


def read_mask(image: Path, crop: EvalCrop) -> Int[np.ndarray, "size size"]:
    """The class of each pixel that the evaluation crop shows."""
    path = find_mask(image)
    return cropped(classes_in(open_mask(path)[0], path), size_of(decode(image.read_bytes())), crop, path)


def open_mask(path: Path) -> tuple[Shaped[np.ndarray, "height width channels"], Bool[np.ndarray, "height width"]]:
    """Its values, and where any alpha is not zero. A palette's indices are the values, and not its colours."""
    try:
        mask = upright(open_image(path.read_bytes()))
        values, colours = np.atleast_3d(np.asarray(mask)), 1 if mask.mode == "LA" else 3
        return values[..., :colours], np.asarray(values[..., colours:].all(axis=2))
    except Exception as error:  # decoders raise many kinds of error on damaged files
        raise DamagedError(f"its mask, {path.name}, cannot be read") from error


def classes_in(values: Shaped[np.ndarray, "height width channels"], path: Path) -> Shaped[np.ndarray, "height width"]:
    if (values != values[..., :1]).any():
        raise InputError(f"{path} has colours. A mask holds a class number for each pixel: grey, or with a palette.")
    return values[..., 0]


def cropped(
    mask: Shaped[np.ndarray, "height width"], sides: tuple[int, int], crop: EvalCrop, path: Path
) -> Int[np.ndarray, "size size"]:
    """The mask of an image with those `sides`, at any scale, as the evaluation crop shows it."""
    (down, across), (width, height) = mask.shape, sides
    if abs(across * height - down * width) > max(width, height):
        raise InputError(f"{path} is {across} x {down}, but its image is {width} x {height}.")
    fitted = Image.fromarray(mask.astype(np.int32)).resize(sides, Image.Resampling.NEAREST)
    return dataclasses.replace(crop, filter="nearest")(fitted)[..., 0]
