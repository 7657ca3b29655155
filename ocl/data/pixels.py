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
    white: float | None = None  # the value that is white in a picture of more than 8 bits, if it is not 65,535

    @classmethod
    def of(cls, data: DataSettings) -> "PixelFormat":
        assert data.pixels and data.channels and data.mean and data.std, "these are chosen when the source is opened"
        mean, std = (values * (data.channels // len(values)) for values in (data.mean, data.std))
        return cls(data.pixels, mean, std, data.nodata, data.white_level)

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
            image, mode = self._eight_bits(picture), "L" if self.channels == 1 else "RGB"
            return image if image.mode == mode else image.convert(mode)
        raster = as_raster(picture)
        if raster.shape[2] != self.channels or (raster.dtype == np.uint8 and max(self.mean) > 255):
            deeper = " of more than 8 bits" * (raster.shape[2] == self.channels)
            raise DamagedError(f"it has {describe(picture)}, and the encoder takes {self}{deeper}")
        values = with_gaps(raster, self.nodata)
        return np.where(np.isnan(values), np.array(self.mean, np.float32), values)

    def _eight_bits(self, picture: Picture) -> Image.Image:
        if isinstance(picture, Image.Image):
            return picture
        if not can_be_picture(picture, self.white):
            remedy = " (a white level would make it one)" * (picture.shape[2] in (1, 3))
            raise DamagedError(f"it has {describe(picture)}, and the encoder takes grey or RGB pictures{remedy}")
        # Pillow's own conversion clips 16-bit values to white.
        levels = (
            np.rint(np.nan_to_num(with_gaps(picture, self.nodata)) * (255 / self.white)) if self.white else picture >> 8
        )
        levels = levels.clip(0, 255).astype(np.uint8)
        return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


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


def can_be_picture(picture: Picture, white: float | None) -> bool:
    if isinstance(picture, Image.Image):
        return True
    return picture.shape[2] in (1, 3) and (picture.dtype == np.uint16 or white is not None)


def with_gaps(raster: Raster, nodata: float | None) -> Raster:
    """A float32 copy, with NaN wherever there is no measurement."""
    with np.errstate(over="ignore"):
        values = raster.astype(np.float32)
        gaps = np.abs(values) > _LARGEST_VALUE
        values[gaps if nodata is None else gaps | (values == np.float32(nodata))] = np.nan
    return values
