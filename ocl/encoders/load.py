"""An encoder, ready to run on this machine's devices."""

import dataclasses
import functools
import os
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Shaped
from PIL import Image

from ocl.data.decode import from_array, from_pillow
from ocl.data.pixels import PICTURE
from ocl.data.transforms import EvalCrop, Pixels
from ocl.encoders.find import find_model
from ocl.encoders.model import Model
from ocl.errors import DamagedError, InputError
from ocl.model.backbone import Backbone, Images, Weights
from ocl.model.shape import Compute
from ocl.objectives.classify import plain_head
from ocl.train.mesh import Devices
from ocl.train.storage import read_params

POOLS = ("cls", "mean")
_ROWS = {"cpu": 32}  # for each device
_ACCELERATOR_ROWS = 256


def load_model(encoder: str | os.PathLike[str], heads: int | None = None) -> Model:
    return with_weights(find_model(encoder, heads))


def with_weights(model: Model) -> Model:
    if model.run is None or model.weights:
        return model
    params = read_params(model.run.checkpoints.state(model.step or 0))
    return dataclasses.replace(model, weights=params["encoder"], head=plain_head(params) if model.classes else {})


class Encoder:
    """Call it on images to get their features. It masks nothing, and computes in float32 unless told otherwise."""

    def __init__(self, model: Model, dtype: str = "float32", rows: int | None = None) -> None:
        """Each device takes `rows` images at a time."""
        self.model, self.step, self.dtype = model, model.step, dtype
        self.image_size, self.channels, self.width = model.shape.image_size, model.shape.channels, model.shape.width
        self.devices = devices = Devices(jax.local_devices())
        self.batch_size = devices.count * (rows or _ROWS.get(devices.platform, _ACCELERATOR_ROWS))
        self.weights = jax.device_put(model.weights, devices.everywhere)
        self.backbone = Backbone(model.shape, model.pixels.mean, model.pixels.std, Compute(dtype))
        # Not a method, which would tie the encoder into a cycle, and keep its weights until that is collected.
        self.features = functools.partial(
            _features, self.backbone, model.norm_of_mean or model.pool == "mean", model.soap
        )
        self._embed = jax.jit(self.features, static_argnums=2)

    def __call__(
        self,
        images: Sequence[Image.Image | np.ndarray] | Shaped[np.ndarray, "batch height width ..."],
        pool: str = "cls",
    ) -> Float[np.ndarray, "batch width"]:
        """Pillow images get the evaluation crop. So do arrays, unless they have the encoder's size already."""
        has_channels_last = isinstance(images, np.ndarray) and images.shape[2:] in ((3,), (4,), (self.channels,))
        if isinstance(images, Image.Image) or has_channels_last:
            raise InputError("An encoder takes a batch of images. For one image, pass [image].")
        if pool not in POOLS:
            raise InputError(f"pool must be {' or '.join(POOLS)}, but is {pool!r}.")
        features = np.empty((len(images), self.width), np.float32)
        for start in range(0, len(images), self.batch_size):
            rows = slice(start, start + self.batch_size)
            features[rows] = self.run(np.stack([self._prepare(image) for image in images[rows]]), pool)
        return features

    def run(self, pixels: Shaped[np.ndarray, "batch size size channels"], pool: str) -> Float[np.ndarray, "batch ..."]:
        """For images that are already cropped. With the pool `none`, each patch gets its own features."""
        padded = np.pad(pixels, [(0, -len(pixels) % self.devices.count), (0, 0), (0, 0), (0, 0)])
        return np.asarray(self._embed(self.weights, jax.device_put(padded, self.devices.by_row), pool))[: len(pixels)]

    def _prepare(self, image: Image.Image | np.ndarray) -> Pixels:
        format, crop = self.model.pixels, self.model.crop
        if not isinstance(image, Image.Image):
            image = np.asarray(image)
            is_picture = image.dtype == np.uint8 and image.shape[2:] in ((), (1,), (3,), (4,))
            if image.ndim not in (2, 3) or (format.kind == PICTURE and not is_picture):
                kind = "uint8 " * (format.kind == PICTURE)
                raise InputError(
                    f"Each image must be {kind}[height, width, channels], not {image.dtype} {list(image.shape)}."
                )
            crop = EvalCrop(crop.size, 1.0) if image.shape[:2] == (crop.size, crop.size) else crop
            image = Image.fromarray(image) if format.kind == PICTURE and image.shape[2:] == (4,) else image
        try:
            return crop(format.conform(from_pillow(image) if isinstance(image, Image.Image) else from_array(image)))
        except DamagedError as error:
            raise InputError(f"An image cannot be used: {error}.") from None


def _features(
    backbone: Backbone,
    norm_of_mean: bool,
    soap: Float[np.ndarray, "width width"] | None,
    weights: Weights,
    images: Images,
    pool: str,
    views: Int[Array, "batch views patches"] | None = None,
) -> Float[Array, "batch ... width"]:
    """Of whole images, or of their `views`. The mean is taken after the last norm, unless that was trained on it."""
    own = "none" if pool == "mean" and not norm_of_mean else pool
    found = backbone.embed(weights, images, own) if views is None else backbone.embed_views(weights, images, views, own)
    found = found if own == pool else found.mean(axis=-2)
    return found if soap is None else jax.numpy.matmul(found, soap.T, precision="highest")


def load_encoder(encoder: str | os.PathLike[str], *, image_size: int | None = None) -> Encoder:
    """The encoder in a run folder, `DIR@STEP`, an export, a MAE-style file or `hf:OWNER/NAME`."""
    return Encoder(load_model(encoder).at_size(image_size))
