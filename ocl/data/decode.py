"""From a file's bytes to an upright 8-bit picture."""

import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ocl.data.examples import Example, Examples
from ocl.errors import InputError

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(examples: Examples, position: int, channels: int | None) -> tuple[Image.Image, int]:
    """An example's picture and label. With no `channels`, the picture is grey only if its file is."""
    example = examples[position]
    try:
        image = decode(example)
    except UnidentifiedImageError:
        raise InputError(f"Cannot decode {examples.name(position)}: it is not an image.") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files
        raise InputError(f"Cannot decode {examples.name(position)}: {error}.") from error
    return with_channels(image, channels) if channels else image, example.label


def decode(example: Example) -> Image.Image:
    if isinstance(example.image, np.ndarray):
        return Image.fromarray(example.image)
    image = Image.open(io.BytesIO(example.image), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"its {image.width} x {image.height} pixels are over the limit of {MAX_PIXELS:,}")
    image.load()
    return to_eight_bits(image)


def to_eight_bits(image: Image.Image) -> Image.Image:
    """An `L` or `RGB` picture, turned as its EXIF says, with any transparency on white."""
    image = _upright(image)
    if image.mode == "F":
        raise ValueError("it has floating-point pixels, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values to white
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return with_channels(image, 1 if grey else 3)


def _upright(image: Image.Image) -> Image.Image:
    """Reads one tag and no other: `ImageOps.exif_transpose` rewrites them all, and fails on any that is malformed."""
    try:
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # no orientation, or metadata too broken to hold one
        return image
    return image.transpose(turn)


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)
