"""Batches that the devices cut from their own copy of the data."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from ocl.config.settings import Settings
from ocl.data.resident import Decoded, RowSelection
from ocl.distributed.mesh import BATCH, REPLICATED, Devices
from ocl.objectives.base import Batch
from ocl.objectives.crops import corner_at, random_box, resized_crop

_VALUES_AT_ONCE = 2**26  # each becomes a float32 while it is resized


def batch_cutter(settings: Settings, devices: Devices) -> Callable[[Decoded, RowSelection], Batch]:
    """A jitted function of the whole set and of sharded picks. Nothing passes between devices."""

    def on_device(decoded: Decoded, picks: RowSelection) -> Batch:
        at_once = min(max(_VALUES_AT_ONCE // decoded.images[0].size, 1), len(picks.positions))
        images = jax.lax.map(partial(_crop, decoded, settings), picks, batch_size=at_once)
        return Batch(images, jnp.asarray(decoded.labels[picks.positions]), jnp.int32(picks.positions))

    return jax.jit(jax.shard_map(on_device, mesh=devices.mesh, in_specs=(REPLICATED, BATCH), out_specs=BATCH))


def _crop(decoded: Decoded, settings: Settings, pick: RowSelection) -> jax.Array:
    """One row, as `ocl.data.transforms.training_crop` makes it."""
    data, draws = settings.data, jnp.asarray(pick.draws)
    image, whole = (jnp.asarray(array[pick.positions]) for array in (decoded.images, decoded.sides))
    if data.crop and not settings.traits.crops_in_step:
        corner, sides = random_box(whole, data.crop_min_area, draws[1:])
    else:
        sides = jnp.full(2, whole.min())
        corner = corner_at(draws[1:3] if data.crop else jnp.full(2, 0.5), whole - sides)
    flip = (data.flip and not settings.traits.crops_in_step) & (draws[0] < 0.5)
    pixels = resized_crop(image, corner, sides, settings.input_size, flip)
    return jnp.round(pixels).astype(jnp.uint8) if image.dtype == jnp.uint8 else pixels
