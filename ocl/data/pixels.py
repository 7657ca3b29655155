"""The two kinds of image that an encoder can take, and bringing a decoded file to one of them."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from ocl.config.settings import DataSettings
from ocl.errors import DamagedError

# Pillow holds what is grey or RGB at 8 bits. Everything else is an array of the file's own values.
Raster = Shaped[np.ndarray, "height width bands"]
Picture = Image.Image | np.ndarray

PICTURE, BANDS = "picture", "bands"
_LARGEST_VALUE = 1e30  # GIS programs mark missing floats with -3.4e38


@dataclass(frozen=True)
class PixelFormat:
    """A `picture` is uint8, and has its statistics on a scale of 0 to 1. `bands` are float32, in the files' units."""

    kind: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    nodata: float | None = None

    @classmethod
    def of(cls, data: DataSettings) -> "PixelFormat":
        assert data.pixels and data.channels and data.mean and data.std, "these are chosen when the source is opened"
        mean, std = (values * (data.channels // len(values)) for values in (data.mean, data.std))
        return cls(data.pixels, mean, std, data.nodata)

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def dtype(self) -> type[np.generic]:
        return np.uint8 if self.kind == PICTURE else np.float32

    def __str__(self) -> str:
        if self.kind == PICTURE:
            return "grey" if self.channels == 1 else "RGB"
        return f"{self.channels} band{'s' * (self.channels > 1)}"

    def conform(self, picture: Picture) -> Picture:
        if self.kind == PICTURE:
            image, mode = as_eight_bits(picture), "L" if self.channels == 1 else "RGB"
            return image if image.mode == mode else image.convert(mode)
        raster = as_raster(picture)
        if raster.shape[2] != self.channels or (raster.dtype == np.uint8 and max(self.mean) > 255):
            deeper = " of more than 8 bits" * (raster.shape[2] == self.channels)
            raise DamagedError(f"it has {describe(picture)}, and the encoder takes {self}{deeper}")
        values = with_gaps(raster, self.nodata)
        return np.where(np.isnan(values), np.array(self.mean, np.float32), values)


def as_raster(picture: Picture) -> Raster:
    array = np.asarray(picture)
    return array.reshape(*array.shape[:2], -1)


def size_of(picture: Picture) -> tuple[int, int]:
    """Width and height."""
    return picture.size if isinstance(picture, Image.Image) else (picture.shape[1], picture.shape[0])


def describe(picture: Picture) -> str:
    if isinstance(picture, Image.Image):
        return f"8-bit {'grey' if picture.mode == 'L' else 'RGB'} pixels"
    return f"{picture.shape[2]} band{'s' * (picture.shape[2] > 1)} of {picture.dtype.name}"


def can_be_picture(picture: Picture) -> bool:
    return isinstance(picture, Image.Image) or (picture.dtype == np.uint16 and picture.shape[2] in (1, 3))


def as_eight_bits(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    if not can_be_picture(picture):
        raise DamagedError(f"it has {describe(picture)}, and the encoder takes grey or RGB pictures")
    upper = (picture >> 8).astype(np.uint8)  # Pillow's own conversion clips 16-bit values to white
    return Image.fromarray(upper[..., 0] if upper.shape[2] == 1 else upper)


def with_gaps(raster: Raster, nodata: float | None) -> Raster:
    """A float32 copy, with NaN wherever there is no measurement."""
    with np.errstate(over="ignore"):
        values = raster.astype(np.float32)
        gaps = np.abs(values) > _LARGEST_VALUE
        values[gaps if nodata is None else gaps | (values == np.float32(nodata))] = np.nan
    return values
