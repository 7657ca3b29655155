"""Choosing a run's pixel format, and its statistics, from a sample of its images."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from ocl.config.settings import DataSettings, Settings
from ocl.data.decode import decode
from ocl.data.examples import Examples, spread
from ocl.data.pixels import BANDS, PICTURE, Picture, PixelFormat, as_raster, can_be_picture, describe, with_gaps
from ocl.data.reading import fetch, in_threads
from ocl.data.reduced import FULL, REDUCED
from ocl.errors import DamagedError, InputError
from ocl.runs.console import log

SAMPLE = 256  # examples that stand for the whole set
_STRAYS = 0.1  # the share of a sample that may be of another kind. They count as damaged.
_MOST_PIXELS = 256**2  # of one image, for its statistics
_FIT_SAMPLE = 16
_DIM = 2**14  # 16-bit files that stay below this come from a sensor of fewer bits
_OTHER_UNITS = 20
USUAL_MARKERS = (-9999, -32768)

# ImageNet's statistics, and their averages for grey images.
IMAGENET_MEAN = {3: (0.485, 0.456, 0.406), 1: (0.449,)}
IMAGENET_STD = {3: (0.229, 0.224, 0.225), 1: (0.226,)}


@dataclass
class Moments:
    """Each band's mean and deviation over images that arrive one at a time, without their gaps."""

    count: np.ndarray = field(default_factory=lambda: np.zeros(()))
    mean: np.ndarray = field(default_factory=lambda: np.zeros(()))
    squares: np.ndarray = field(default_factory=lambda: np.zeros(()))  # of the distances from the mean
    low: np.ndarray = field(default_factory=lambda: np.array(np.inf))
    high: np.ndarray = field(default_factory=lambda: np.array(-np.inf))

    @classmethod
    def of(cls, picture: Picture, nodata: float | None) -> "Moments":
        raster = as_raster(picture)
        stride = max(int((raster.shape[0] * raster.shape[1] / _MOST_PIXELS) ** 0.5), 1)
        bands = with_gaps(raster[::stride, ::stride], nodata).reshape(-1, raster.shape[2]).T.astype(float, order="C")
        count = np.sum(~np.isnan(bands), axis=1)
        mean = np.nansum(bands, axis=1) / np.maximum(count, 1)
        squares = np.nansum((bands - mean[:, None]) ** 2, axis=1)
        return cls(count, mean, squares, np.fmin.reduce(bands, axis=1), np.fmax.reduce(bands, axis=1))

    def __add__(self, other: "Moments") -> "Moments":
        count, shift = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + shift**2 * self.count * share
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return Moments(count, self.mean + shift * share, squares, low, high)

    @property
    def std(self) -> Float[np.ndarray, " bands"]:
        return np.sqrt(self.squares / np.maximum(self.count, 1))


class _Look(NamedTuple):
    name: str
    words: str
    bands: int
    ordinary: bool  # grey or RGB at 8 bits
    can_be_picture: bool
    moments: Moments | None


def with_pixel_format(settings: Settings, examples: Examples) -> Settings:
    """The settings with `data.pixels`, `channels`, `mean`, `std` and `decode` chosen, if the images fit them."""
    data, sample = settings.data, spread(examples, SAMPLE)
    found = list(in_threads(lambda position: _look(sample, position, data), range(len(sample))))
    looks = [look for look in found if isinstance(look, _Look)]
    if not looks:
        raise InputError(f"No image of {data.source} can be read. For one, {found[0]}.")
    are_pictures = data.white_level or sum(look.ordinary for look in looks) > _STRAYS * len(looks)
    kind = data.pixels or (PICTURE if are_pictures else BANDS)
    if kind == PICTURE:
        fitting = [look for look in looks if look.can_be_picture]
        channels = data.channels or max((look.bands for look in fitting), default=3)
    else:
        channels = data.channels or collections.Counter(look.bands for look in looks).most_common(1)[0][0]
        fitting = [look for look in looks if look.bands == channels]
    if len(fitting) < (1 - _STRAYS) * len(looks):
        raise InputError(_misfit(data, looks, "grey or RGB pictures" if kind == PICTURE else f"{channels} bands"))
    decoding = data.decode or (REDUCED if kind == PICTURE else FULL)
    settings = settings.replace({"data.pixels": kind, "data.decode": decoding})
    if kind == PICTURE:
        return with_statistics(settings, channels)
    return with_statistics(settings, channels, sum((look.moments for look in fitting if look.moments), Moments()))


def with_statistics(settings: Settings, channels: int, measured: Moments | None = None) -> Settings:
    """The settings for this many channels. Pictures take ImageNet's statistics, and bands the `measured` ones."""
    data, kind = settings.data, settings.data.pixels or PICTURE
    if kind == PICTURE and channels not in IMAGENET_MEAN:
        raise InputError(f"data.channels is {channels}, but {data.source} has pictures, which take 1 or 3.")
    mean, std = (IMAGENET_MEAN[channels], IMAGENET_STD[channels]) if measured is None else _statistics(measured, data)
    for key, given in (("data.mean", data.mean), ("data.std", data.std)):
        if given and len(given) not in (1, channels):
            raise InputError(f"{key} has {len(given)} values, but data.channels is {channels}.")
        if given and kind == PICTURE and not all(0 <= value <= 1 for value in given):
            raise InputError(f"{key} must be from 0 to 1 for each channel of a picture, but is {given}.")
    return settings.replace(
        {"data.pixels": kind, "data.channels": channels, "data.mean": data.mean or mean, "data.std": data.std or std}
    )


def check_fit(pixels: PixelFormat, examples: Examples) -> None:
    """Refuses, before any work is spent on them, images that are plainly not of an encoder's kind."""
    sample = spread(examples, _FIT_SAMPLE)

    def look(position: int) -> Moments | str | None:
        """The values of an image that is not an ordinary one, or why it cannot be used."""
        try:
            pixels.conform(picture := decode(fetch(sample, position).image))
        except DamagedError as error:
            return f"{sample.name(position)}: {error}"
        is_ordinary = isinstance(picture, Image.Image) and pixels.kind == PICTURE
        return None if is_ordinary else Moments.of(picture, pixels.nodata)

    found = list(in_threads(look, range(len(sample))))
    if all(isinstance(each, str) for each in found):
        raise InputError(f"The images cannot be used. For one, {found[0]}.")
    deep = {sample.name(at): each for at, each in enumerate(found) if isinstance(each, Moments)}
    if deep and pixels.kind == BANDS:
        ratio = np.median(sum(deep.values(), Moments()).std / pixels.std)
        if ratio and not 1 / _OTHER_UNITS < ratio < _OTHER_UNITS:
            message = (
                "The values of images such as %s spread %.2g times as far as the encoder's. Are the units the same?"
            )
            log.warning(message, next(iter(deep)), ratio)
    elif deep and not pixels.white:
        top = max(float(each.high.max()) for each in deep.values())
        if top < _DIM and 2 * len(deep) > len(found):
            raise InputError(
                f"The encoder takes 8-bit pictures, and images such as {next(iter(deep))} reach only {top:,.0f} of "
                f"65,535, which would leave {int(top) // 256 + 1} grey levels. Say which value is white: "
                "--white-level N for embed and eval, or data.white_level=N for a run."
            )
        log.warning(
            "The encoder takes 8-bit pictures, so 16-bit ones such as %s keep their upper byte.", next(iter(deep))
        )


def _look(sample: Examples, position: int, data: DataSettings) -> _Look | str:
    try:
        picture = decode(fetch(sample, position, data.retry_seconds).image)
    except DamagedError as error:
        return f"{sample.name(position)}: {error}"
    ordinary = isinstance(picture, Image.Image)
    bands = len(picture.getbands()) if isinstance(picture, Image.Image) else picture.shape[2]
    moments = None if ordinary and data.pixels != BANDS else Moments.of(picture, data.nodata)
    return _Look(
        sample.name(position), describe(picture), bands, ordinary, can_be_picture(picture, data.white_level), moments
    )


def _statistics(measured: Moments, data: DataSettings) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if not measured.count.any():
        raise InputError(f"The images of {data.source} hold no measurements: every value is NaN or no-data.")
    if markers := [marker for marker in USUAL_MARKERS if marker in measured.low]:
        log.warning("The images have values of %d. If that means no data, set data.nodata=%d.", *markers[:1] * 2)
    std = np.where(measured.std > 0, measured.std, 1.0)  # a band may be constant, as Sentinel-2's cirrus band can be
    return _rounded(measured.mean), _rounded(std)


def _rounded(values: Float[np.ndarray, " bands"]) -> tuple[float, ...]:
    return tuple(float(f"{value:.7g}") for value in values)


def _misfit(data: DataSettings, looks: list[_Look], wanted: str) -> str:
    counts = collections.Counter(look.words for look in looks).most_common(4)
    examples = {look.words: look.name for look in reversed(looks)}
    kinds = "; ".join(f"{count} with {words}, such as {examples[words]}" for words, count in counts)
    return f"The run takes {wanted}, but a sample of {len(looks)} images of {data.source} has {kinds}."
