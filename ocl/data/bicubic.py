"""Pillow's antialiased bicubic resize, to within rounding, in SIMD. Its integer sums are the same on any x86 CPU."""

import functools
import threading

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from ocl.data.pixels import as_raster

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Linux on ARM
    simd = None

# Grey, or RGB with a byte to spare: a pixel is then one word, to the resizer and to NumPy.
Words = UInt8[np.ndarray, "height width 1_or_4"]
Window = tuple[float, float, float, float]


def to_square(part: Words, window: Window, size: int) -> Words:
    """The window's edges may be fractional."""
    height, width, depth = part.shape
    contents = part.reshape(height, -1).data.tobytes()  # a row at a time, which not every NumPy's `tobytes` does
    if simd is None:
        image = Image.frombytes("L" if depth == 1 else "RGBX", (width, height), contents)
        return as_raster(image.resize((size, size), Image.Resampling.BICUBIC, window))
    return np.frombuffer(_resizer(size, depth)(contents, width, height, window), np.uint8).reshape(size, size, depth)


class _Resizer(threading.local):
    """Each thread keeps its buffers, since new ones cost half as much again as the sums."""

    def __init__(self, size: int, depth: int) -> None:
        self._kind = simd.PixelType.U8 if depth == 1 else simd.PixelType.U8x4
        self._resizer, self._square = simd.Resizer(), simd.ImageData(size, size, self._kind)
        self._options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom), use_alpha=False)

    def __call__(self, contents: bytes, width: int, height: int, window: Window) -> bytes:
        left, top, right, bottom = window
        self._options.crop_box = simd.CropBox(left, top, right - left, bottom - top)
        self._resizer.resize(simd.ImageData(width, height, self._kind, contents), self._square, self._options)
        return self._square.get_buffer()


_resizer = functools.cache(_Resizer)
