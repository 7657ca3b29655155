"""A SIMD resize that matches Pillow's antialiased bicubic filter to within rounding.

It uses integer arithmetic, so its result is the same on every x86 CPU.
"""

import functools
import threading

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from ocl.data.decoding.pixels import as_raster

try:
    import cykooz_resizer as simd
except ImportError:  # cykooz_resizer has no wheel for Linux on ARM
    simd = None

Bytes = UInt8[np.ndarray, "height width 1_or_3"]  # grey, or three colours in any order
Window = tuple[float, float, float, float]  # left, top, right and bottom


def to_square(part: Bytes, window: Window, size: int) -> Bytes:
    """Resizes a window of `part` to a square of `size`. The window's edges may be fractional."""
    height, width, depth = part.shape
    contents = part.reshape(height, -1).data.tobytes()  # copies whole rows, which some NumPy versions do not
    if simd is None:
        image = Image.frombytes("L" if depth == 1 else "RGB", (width, height), contents)
        return as_raster(image.resize((size, size), Image.Resampling.BICUBIC, window))
    return np.frombuffer(_resizer(size, depth)(contents, width, height, window), np.uint8).reshape(size, size, depth)


class _Resizer(threading.local):
    """A resizer that keeps its buffers in each thread. Allocating new buffers would add half to the time."""

    def __init__(self, size: int, depth: int) -> None:
        self._kind = simd.PixelType.U8 if depth == 1 else simd.PixelType.U8x3
        self._resizer, self._square = simd.Resizer(), simd.ImageData(size, size, self._kind)
        self._options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom), use_alpha=False)

    def __call__(self, contents: bytes, width: int, height: int, window: Window) -> bytes:
        left, top, right, bottom = window
        self._options.crop_box = simd.CropBox(left, top, right - left, bottom - top)
        self._resizer.resize(simd.ImageData(width, height, self._kind, contents), self._square, self._options)
        return self._square.get_buffer()


_resizer = functools.cache(_Resizer)
