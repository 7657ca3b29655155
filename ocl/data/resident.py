"""A set that is small enough to be decoded once and kept on the devices, and each step's rows of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from ocl.config.settings import FINETUNE, Settings
from ocl.data.examples import Examples, spread
from ocl.data.order import batch_positions, candidates, uniforms
from ocl.data.pixels import as_raster, size_of
from ocl.data.reading import Damage, Reader, first_usable, in_threads
from ocl.data.survey import SAMPLE
from ocl.data.transforms import DRAWS, resize
from ocl.errors import InputError

_CHOSEN_GIB, _LIMIT_GIB = 2, 32


class Decoded(NamedTuple):
    images: Shaped[np.ndarray, "examples height width channels"]  # each in the top left corner of its canvas
    sides: Float[np.ndarray, "examples 2"]  # its own width and height
    labels: Int[np.ndarray, " examples"]


class Picks(NamedTuple):
    positions: Int[np.ndarray, " rows"]
    draws: Float[np.ndarray, "rows draws"]  # those that the host's crops would use


@dataclass(frozen=True)
class ResidentSet:
    settings: Settings
    decoded: Decoded
    damaged: dict[int, Damage]

    @classmethod
    def load(cls, examples: Examples, settings: Settings, tick: Callable[[], None]) -> "ResidentSet":
        """An image that is larger than any in the sample is shrunk to fit, so that it cannot enlarge all the rest."""
        reader, count, (width, height) = Reader.of(settings.data), len(examples), _required_canvas(examples, settings)
        images = np.zeros((count, height, width, reader.pixels.channels), reader.pixels.dtype)
        decoded, damaged = Decoded(images, np.ones((count, 2), np.float32), np.zeros(count, np.int32)), {}

        def read(position: int) -> None:
            found = reader.read(examples, position)
            if isinstance(found, Damage):
                damaged[position] = found
                return
            picture, decoded.labels[position] = found
            across, down = size_of(picture)
            if (scale := min(width / across, height / down)) < 1:
                across, down = (max(round(side * scale), 1) for side in (across, down))
                picture = resize(picture, across, down, "bicubic")
            images[position, :down, :across], decoded.sides[position] = as_raster(picture), (across, down)

        for _ in in_threads(read, range(count)):
            tick()
        return cls(settings, decoded, damaged)

    def picks(self, step: int, rows: range) -> tuple[Picks, list[Damage]]:
        """The examples and crops that the loader gives these rows, with the same stand-ins for damaged files."""
        seed, count = self.settings.seed, len(self.decoded.labels)
        batch = batch_positions(seed, step, self.settings.train.batch_size, count)
        positions = batch[rows.start : rows.stop].astype(np.int32)
        met: list[Damage] = []
        for index in np.flatnonzero(np.isin(positions, list(self.damaged))):
            tried = candidates(seed, step, rows[index], batch, count)
            positions[index] = first_usable(lambda at: self.damaged.get(at, at), tried, met, self.settings.data)
        return Picks(positions, uniforms(seed, step, rows, DRAWS).astype(np.float32)), met


def choose_on_device(examples: Examples, settings: Settings, accelerated: bool) -> bool:
    """`data.on_device`, checked or chosen. On a CPU it would save nothing."""
    needs_host = settings.objective.name == FINETUNE and settings.finetune.rand_augment > 0
    if settings.data.on_device is None:
        return accelerated and not needs_host and _canvas(examples, settings, _CHOSEN_GIB) is not None
    if settings.data.on_device:
        if needs_host:
            raise InputError("RandAugment runs on the host, so data.on_device needs finetune.rand_augment=0.")
        _required_canvas(examples, settings)
    return settings.data.on_device


def resident_bytes(examples: Examples, settings: Settings) -> int:
    width, height = _required_canvas(examples, settings)
    return width * height * _bytes_a_place(examples, settings)


def _required_canvas(examples: Examples, settings: Settings) -> tuple[int, int]:
    if canvas := _canvas(examples, settings, _LIMIT_GIB):
        return canvas
    raise InputError(
        f"Decoded, {settings.data.source} takes more than the {_LIMIT_GIB} GiB that data.on_device allows. Leave that "
        "unset, or make the images smaller with `ocl data pack`."
    )


def _canvas(examples: Examples, settings: Settings, most_gib: int) -> tuple[int, int] | None:
    """The largest width and height in a sample, unless the set would take too much memory at that size."""
    reader, sample, width, height = Reader.of(settings.data), spread(examples, SAMPLE), 1, 1
    for found in in_threads(lambda position: reader.read(sample, position), range(len(sample)), ahead=8):
        if not isinstance(found, Damage):
            width, height = map(max, (width, height), size_of(found[0]))
        if width * height * _bytes_a_place(examples, settings) > most_gib * 2**30:
            return None
    return width, height


def _bytes_a_place(examples: Examples, settings: Settings) -> int:
    pixels = Reader.of(settings.data).pixels
    return len(examples) * pixels.channels * np.dtype(pixels.dtype).itemsize
