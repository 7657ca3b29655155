"""The features of every image of a split, once each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from ocl.data.examples import Examples
from ocl.data.passes import LEFT_OUT, whole_images
from ocl.data.reading import Damage, Reader
from ocl.data.survey import check_fit
from ocl.encoders.load import Encoder
from ocl.errors import OclError
from ocl.runs.console import with_progress


@dataclass(frozen=True)
class Features:
    values: Float[np.ndarray, "images ... width"]
    labels: Int[np.ndarray, " images"]
    positions: Int[np.ndarray, " images"]  # in the split
    skipped: list[Damage]

    def labelled(self) -> "Features":
        kept = self.labels >= 0
        return (
            self if kept.all() else Features(self.values[kept], self.labels[kept], self.positions[kept], self.skipped)
        )


def in_batches(encoder: Encoder, examples: Examples, pool: str, doing: str) -> Iterator[Features]:
    model, size = encoder.model, encoder.batch_size
    check_fit(model.pixels, examples)
    batches = whole_images(examples, Reader(model.pixels), model.crop, size)
    for number, batch in enumerate(with_progress(batches, len(examples), doing, lambda batch: size)):
        kept = np.flatnonzero(batch.labels != LEFT_OUT)
        values = encoder.run(batch.images, pool)[kept]
        if not np.isfinite(values).all():
            raise OclError(f"The features of {model.name} are not finite.")
        yield Features(values, batch.labels[kept], number * size + kept, batch.damaged)


def extract(encoder: Encoder, examples: Examples, pool: str, doing: str, out: np.ndarray | None = None) -> Features:
    """The values fill the first rows of `out`, so that ImageNet's are never held twice."""
    values = np.empty((len(examples), encoder.width), np.float32) if out is None else out
    labels, positions, skipped, count = [], [], [], 0
    for batch in in_batches(encoder, examples, pool, doing):
        values[count : count + len(batch.values)] = batch.values
        count += len(batch.values)
        labels.append(batch.labels)
        positions.append(batch.positions)
        skipped += batch.skipped
    return Features(values[:count], np.concatenate(labels), np.concatenate(positions), skipped)
