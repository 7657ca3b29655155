"""An encoder from a run's checkpoint."""

import os
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from ocl.config.settings import Settings
from ocl.data.decode import to_eight_bits, with_channels
from ocl.data.transforms import Pixels, centre_crop
from ocl.errors import InputError
from ocl.model.backbone import Backbone, Weights
from ocl.runs.folder import find_checkpoint
from ocl.train.storage import read_encoder

_BATCH = 256


class Encoder:
    """Call it on images to get their CLS features. It computes in float32, and masks nothing."""

    def __init__(self, settings: Settings, backbone: Backbone, weights: Weights, step: int) -> None:
        self.image_size, self.channels = backbone.shape.image_size, backbone.shape.channels
        self.width = backbone.shape.width
        self.weights = jax.device_put(weights)
        self.step = step
        self._crop_fraction = settings.data.eval_crop_fraction
        self._embed = jax.jit(backbone.embed)

    def __call__(
        self, images: Sequence[Image.Image] | UInt8[np.ndarray, "batch height width ..."]
    ) -> Float[np.ndarray, "batch width"]:
        """Pillow images get the evaluation crop. So do uint8 arrays, unless they have the encoder's size already."""
        if isinstance(images, Image.Image):
            raise InputError("An encoder takes a batch of images. For one image, pass [image].")
        features = np.empty((len(images), self.width), np.float32)
        for start in range(0, len(images), _BATCH):
            pixels = np.stack([self._prepare(image) for image in images[start : start + _BATCH]])
            features[start : start + _BATCH] = self._embed(self.weights, pixels)
        return features

    def _prepare(self, image: Image.Image | np.ndarray) -> Pixels:
        fraction = self._crop_fraction
        if not isinstance(image, Image.Image):
            pixels = np.asarray(image)
            if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
                raise InputError(
                    f"Each image must be uint8 [height, width, channels], not {pixels.dtype} {list(pixels.shape)}."
                )
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
            fraction = 1.0 if image.size == (self.image_size, self.image_size) else fraction
        return centre_crop(with_channels(to_eight_bits(image), self.channels), self.image_size, fraction)


def load_encoder(encoder: str | os.PathLike[str]) -> Encoder:
    """The encoder in a run folder's newest checkpoint, or in the one that `DIR@STEP` names."""
    run, record, step = find_checkpoint(encoder)
    backbone = Backbone.of(record.settings, "float32", "xla")
    return Encoder(record.settings, backbone, read_encoder(run.checkpoints.state(step), backbone.weight_shapes), step)
