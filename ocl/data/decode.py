"""From a file's bytes to an upright picture. Its contents say what kind of file it is, and its name does not."""

import contextlib
import io
import threading
import warnings

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from ocl.data import rasters
from ocl.data.pixels import Picture, Raster
from ocl.errors import DamagedError

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LARGE, _LARGE_AT_ONCE = 30_000_000, threading.Semaphore(2)  # or memory would grow with the number of cores

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Photoshop's history alone can pass the usual 1 MB
# Pillow warns from 89 megapixels on, which is below ocl's own limit, and about metadata that ocl does not use.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


def decode(contents: bytes | np.ndarray) -> Picture:
    """An `L` or `RGB` image if the file is an ordinary 8-bit one, and else an array of its own values."""
    try:
        picture = _decode(contents)
    except UnidentifiedImageError:
        raise DamagedError("it is not an image" if len(contents) else "it is empty") from None
    except Image.DecompressionBombError:
        raise DamagedError(f"its pixels are over the limit of {rasters.MAX_PIXELS:,}") from None
    except (DamagedError, MemoryError, ImportError):
        raise
    except Exception as error:  # decoders raise many kinds of error on damaged files
        raise DamagedError(" ".join(str(error).split()).rstrip(".") or type(error).__name__) from error
    return from_array(picture) if isinstance(picture, np.ndarray) else picture


def from_array(array: np.ndarray) -> Picture:
    """For [height, width] or [height, width, bands]."""
    raster = rasters.bands_last(array, band_axis=2)
    if raster.dtype == np.uint8 and raster.shape[2] in (1, 3):
        return Image.fromarray(raster[..., 0] if raster.shape[2] == 1 else raster)
    return raster


def _decode(contents: bytes | np.ndarray) -> Picture:
    if isinstance(contents, np.ndarray):
        return contents
    if contents.startswith(rasters.NPY):
        return rasters.read_npy(contents)
    if contents.startswith(rasters.TIFF) and (found := rasters.read_tiff(contents)):
        return turned(*found)
    image = open_image(contents)
    if rasters.is_deep_png(contents):  # Pillow keeps only the upper byte of its colours
        return turned(rasters.read_png(contents), orientation_of(image))
    with room_for(image.width * image.height):
        image.load()
        return from_pillow(image)


def room_for(pixels: int) -> contextlib.AbstractContextManager[object]:
    """To be held while an image of this size is decoded."""
    return _LARGE_AT_ONCE if pixels > _LARGE else contextlib.nullcontext()


def open_image(contents: bytes) -> Image.Image:
    """Reads the header alone."""
    image = Image.open(io.BytesIO(contents), formats=_FORMATS)
    rasters.check_size(image.width, image.height, 1)
    return image


def from_pillow(image: Image.Image) -> Picture:
    """The image turned as its EXIF says, with any transparency on white."""
    image = upright(image)
    if image.mode == "F":
        return np.asarray(image)[..., None]
    if image.mode.startswith("I"):
        return np.asarray(image).clip(0, 65535).astype(np.uint16)[..., None]
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def upright(image: Image.Image) -> Image.Image:
    turn = _TURNS.get(orientation_of(image))
    return image if turn is None else image.transpose(turn)


def orientation_of(image: Image.Image) -> int:
    """Reads one tag and no other: `ImageOps.exif_transpose` rewrites them all, and fails on any that is malformed."""
    try:
        return int(image.getexif()[ExifTags.Base.Orientation])
    except Exception:  # no orientation, or metadata too broken to hold one
        return 1


def turned(raster: Raster, orientation: int) -> Raster:
    if orientation in (5, 6, 7, 8):
        raster = raster.swapaxes(0, 1)
    return raster[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
