"""The bytes that are packed for an image: its own, or a smaller copy."""

import io

import numpy as np
from PIL import Image

from ocl.data import rasters
from ocl.data.decode import open_image
from ocl.data.pixels import Picture, Raster, size_of, with_gaps
from ocl.data.survey import USUAL_MARKERS
from ocl.data.transforms import resize

ARRAY, NPY = "array", "NPY"
_LOSSY = ("JPEG", "WEBP", "AVIF")


def format_of(image: bytes | np.ndarray) -> str:
    """Of a file that decodes."""
    if isinstance(image, np.ndarray):
        return ARRAY
    if image.startswith(rasters.NPY):
        return NPY
    if image.startswith(rasters.TIFF):
        return "TIFF"
    name = str(open_image(image).format)
    return "JPEG" if name == "MPO" else name  # a camera's JPEG with a preview inside


def downsized(picture: Picture, short_side: int, nodata: float | None) -> Picture:
    sides = size_of(picture)
    width, height = (round(side * short_side / min(sides)) for side in sides)
    if isinstance(picture, Image.Image):
        return resize(picture, width, height, "bicubic")
    return _averaged(picture, width, height, nodata)


def encoded(picture: Picture, original_format: str, quality: int) -> bytes:
    """Only what was lossy already is compressed with loss."""
    buffer = io.BytesIO()
    if not isinstance(picture, Image.Image):
        import tifffile

        # Unlike an .npy file, a TIFF says which axis holds the bands.
        values, layout = (picture, "contig") if picture.shape[2] > 1 else (picture[..., 0], None)
        tifffile.imwrite(buffer, values, photometric="minisblack", planarconfig=layout, metadata=None)
    elif original_format in _LOSSY:
        # Restart markers change no pixel, and let training decode only the blocks under its crop.
        picture.save(buffer, "JPEG", quality=quality, restart_marker_blocks=1)
    else:
        picture.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _averaged(raster: Raster, width: int, height: int, nodata: float | None) -> Raster:
    """Each pixel is the mean of the measurements that it covers, or a gap if they cover under half of it."""
    if nodata is None and raster.dtype.kind != "u":
        nodata = next((marker for marker in USUAL_MARKERS if (raster == marker).any()), None)
    values = with_gaps(raster, nodata)
    if (gaps := np.isnan(values)).any():
        values[gaps] = 0
        sums, cover = (np.asarray(resize(part, width, height, "box")) for part in (values, ~gaps))
        marker = nodata if nodata is not None and (raster == nodata).any() else np.nan
        small = np.where(cover >= 0.5, sums / np.maximum(cover, 0.5), np.float32(marker))
    else:
        small = np.asarray(resize(values, width, height, "box"))
    is_short_integer = raster.dtype.kind in "iu" and raster.dtype.itemsize <= 2
    return np.rint(small).astype(raster.dtype) if is_short_integer else small
