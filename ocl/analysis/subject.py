"""An encoder under analysis: its images in batches, and functions of its weights run over them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, Shaped

from ocl.data.display import Pictures, viewable
from ocl.data.examples import Examples
from ocl.data.passes import LEFT_OUT, whole_images
from ocl.data.reading import Damage, Reader
from ocl.encoders.load import Encoder
from ocl.encoders.model import Model
from ocl.errors import InputError, OclError
from ocl.model.backbone import Backbone
from ocl.report.measures import Result
from ocl.runs.console import with_progress

SHOWN = 6  # example images on a page
_BYTES = {"cpu": 2**28}  # of tokens and attention in all the layers of one device's batch
_ACCELERATOR_BYTES = 2**32
_MOST_ROWS = 128


class Batch(NamedTuple):
    images: Shaped[np.ndarray, "batch size size channels"]
    labels: Int[np.ndarray, " batch"]
    positions: Int[np.ndarray, " batch"]


def untrained(model: Model, seed: int) -> Model:
    """The same ViT and preprocessing, with the weights that pretraining with that seed starts from."""
    shape = dataclasses.replace(model.shape, positions="sincos")
    weights = Backbone(shape, model.pixels.mean, model.pixels.std).initial_weights(seed)
    return Model(shape, model.pixels, model.crop, weights=weights, name="untrained")


class Subject:
    def __init__(self, model: Model, label: str, most: int, dtype: str = "float32", is_control: bool = False) -> None:
        """No batch need hold more than the `most` images that there are."""
        shape, tokens = model.shape, model.shape.grid**2 + 1
        each = 4 * shape.depth * tokens * (shape.width + shape.heads * tokens)
        fitting = _BYTES.get(jax.default_backend(), _ACCELERATOR_BYTES) // each
        self.encoder = Encoder(model, dtype, max(min(fitting, _MOST_ROWS, -(-most // jax.local_device_count())), 1))
        self.model, self.shape, self.backbone = model, shape, self.encoder.backbone
        self.label, self.is_control = label, is_control
        self.skipped: dict[str, Damage] = {}

    def result(self, **setting: Any) -> Result:
        model = self.model
        about = {"encoder": model.name, "label": self.label, "untrained": self.is_control, "step": model.step}
        return Result(self.label, about | {"image_size": model.shape.image_size, "encoder_cost": model.cost}, setting)

    def batches(self, examples: Examples, doing: str, size: int | None = None) -> Iterator[Batch]:
        """Damaged files are left out, and noted in `skipped`."""
        size, read = size or self.encoder.batch_size, 0
        batches = whole_images(examples, Reader(self.model.pixels), self.model.crop, size)
        for number, batch in enumerate(with_progress(batches, len(examples), f"{self.label}: {doing}", lambda _: size)):
            self.note(batch.damaged)
            if len(kept := np.flatnonzero(batch.labels != LEFT_OUT)):
                read += len(kept)
                yield Batch(batch.images[kept], batch.labels[kept], number * size + kept)
        if read < 2:
            why = "".join(f" For one, {': '.join(damage)}." for damage in [*self.skipped.values()][-1:])
            raise InputError(f"An analysis needs two images, and {read} of the {len(examples)} can be used.{why}")

    def note(self, damaged: list[Damage]) -> None:
        self.skipped |= {damage.path: damage for damage in damaged}

    def shown(self, examples: Examples, count: int = SHOWN) -> Batch:
        """The first few that can be read."""
        return Batch(*(part[:count] for part in next(self.batches(examples, "examples", 2 * count))))

    def viewable(self, images: Shaped[np.ndarray, "images size size channels"]) -> Pictures:
        return viewable(images, self.model.pixels)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(weights, *arrays, **shared)`, for any number of rows of the arrays, with NumPy's arrays back.

        The rows go in batches of one size, so it compiles once.
        """
        jitted, encoder = jax.jit(function), self.encoder

        def on_batch(arrays: list[np.ndarray], shared: dict[str, Any]) -> Any:
            rows = len(arrays[0])
            filled = [array[np.arange(encoder.batch_size) % rows] for array in arrays]
            found = jitted(encoder.weights, *jax.device_put(filled, encoder.devices.by_row), **shared)
            return jax.tree.map(lambda part: np.asarray(part)[:rows], found)

        def run(*arrays: np.ndarray, **shared: Any) -> Any:
            size = encoder.batch_size
            parts = [
                on_batch([each[at : at + size] for each in arrays], shared) for at in range(0, len(arrays[0]), size)
            ]
            found = parts[0] if len(parts) == 1 else joined(parts)
            if not all(np.isfinite(part).all() for part in jax.tree.leaves(found)):
                raise OclError(f"The features of {encoder.model.name} are not finite.")
            return found

        return run


def joined(parts: list[Any]) -> Any:
    """The batches' arrays end to end, in the tuple or dict that each batch has them in."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
