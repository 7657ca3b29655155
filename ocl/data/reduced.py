"""`data.decode=reduced`: a JPEG's training crop, from no more of the file than it needs."""

import math

import numpy as np
from jaxtyping import Float
from PIL import Image

from ocl.config.settings import Settings
from ocl.data import jpeg
from ocl.data.bicubic import Words, to_square
from ocl.data.decode import decode, turned
from ocl.data.pixels import PICTURE, PixelFormat
from ocl.data.transforms import Box, Pixels, is_flipped, training_box, training_crop

FULL, REDUCED = "full", "reduced"
_TINY = 64  # sets of images up to this side gain little, and keep the bits of `full`
# Shrinking in the DCT averages blocks, which aliases. The bicubic filter is left at least this factor to remove that.
_LEFT_TO_FILTER = 2
_LEAST_SHRUNK = 16  # in fewer pixels, rounding up would let libjpeg pick a scale such as 3/8


def is_reduced(settings: Settings) -> bool:
    data = settings.data
    return data.decode == REDUCED and data.pixels == PICTURE and data.crop


def reduced_crop(
    contents: bytes | np.ndarray, draws: Float[np.ndarray, " draws"], settings: Settings, format: PixelFormat
) -> Pixels:
    """Nearly `training_crop` of the decoded file, and exactly that unless the file is a JPEG."""
    if not (isinstance(contents, bytes) and contents.startswith(jpeg.START)):
        return training_crop(format.conform(decode(contents)), draws, settings)
    plain = jpeg.as_plain(contents)
    square = _from_part(plain, draws, settings, format) if plain and max(plain.width, plain.height) > _TINY else None
    if square is None:
        picture = format.conform(decode(contents))
        if not isinstance(picture, Image.Image) or max(picture.size) <= _TINY:
            return training_crop(picture, draws, settings)
        part = picture.crop(training_box(*picture.size, draws, settings))
        words = np.frombuffer(part.tobytes("raw", "L" if part.mode == "L" else "RGBX"), np.uint8)
        square = to_square(words.reshape(part.height, part.width, -1), (0, 0, *part.size), settings.input_size)
    return _as_pixels(square[:, ::-1] if is_flipped(draws, settings) else square, format.channels)


def _from_part(
    file: jpeg.PlainJpeg, draws: Float[np.ndarray, " draws"], settings: Settings, format: PixelFormat
) -> Words | None:
    """Crops and resizes the image as it is stored, and then turns the small square."""
    size, box = settings.input_size, _stored_box(file, draws, settings)
    room = min(box[2] - box[0], box[3] - box[1]) / max(_LEFT_TO_FILTER * size, _LEAST_SHRUNK)
    shrink = next((factor for factor in (8, 4, 2) if factor <= room), 1)
    part = file.part(box, shrink, grey=file.is_grey or format.channels == 1)
    if part is None:
        return None
    # In shrunk pixels the box has fractional edges. Rounding them would shift the picture.
    left, right = (box[0] - part.left) / shrink, (box[2] - part.left) / shrink
    top, bottom = (box[1] - part.top) / shrink, (box[3] - part.top) / shrink
    x, y = int(left), int(top)
    covering = part.pixels[y : math.ceil(bottom), x : math.ceil(right)]
    return turned(to_square(covering, (left - x, top - y, right - x, bottom - y), size), file.orientation)


def _stored_box(file: jpeg.PlainJpeg, draws: Float[np.ndarray, " draws"], settings: Settings) -> Box:
    """Where the upright image's box lies in the file's own rows and columns."""
    is_sideways = file.orientation in (5, 6, 7, 8)
    width, height = (file.height, file.width) if is_sideways else (file.width, file.height)
    left, top, right, bottom = training_box(width, height, draws, settings)
    if file.orientation in (2, 3, 6, 7):
        left, right = width - right, width - left
    if file.orientation in (3, 4, 7, 8):
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if is_sideways else (left, top, right, bottom)


def _as_pixels(square: Words, channels: int) -> Pixels:
    """NumPy is slow to move three-byte pixels, so it turns and flips whole words, and Pillow drops the spare byte."""
    size, _, depth = square.shape
    if depth == 1:
        return square if channels == 1 else np.concatenate([square] * channels, axis=2)
    image = Image.frombuffer("RGBX", (size, size), np.ascontiguousarray(square.view(np.uint32)), "raw", "RGBX", 0, 1)
    return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(size, size, 3)
