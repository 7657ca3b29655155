"""An estimate of the memory that a training step needs on each device, and settings that would make it fit."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from ocl.config.settings import LINEAR, MAE, Settings
from ocl.data.pixels import PixelFormat
from ocl.model.shape import MLP_RATIO, ViTShape, padded_length

_HEADROOM = 0.85  # the estimate is rough, and a device's free memory comes in pieces
_BATCHES_AHEAD = 4
_LONGEST_FOR_KERNEL = 96
_LEAST_WORTH_IT = 16  # smaller microbatches leave an accelerator idle


class Memory(NamedTuple):
    """In bytes, on one device."""

    state: int  # weights, gradients and the optimiser's moments
    activations: int
    batch: int  # images that wait for their step, embeddings and the loss

    @property
    def total(self) -> int:
        return sum(self)


def parameters(settings: Settings) -> int:
    """The encoder's, and those of any projection head or decoder."""
    encoder, widths = ViTShape.of(settings), settings.head_widths
    extra = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths)) + 2 * sum(widths[1:-1])
    if settings.objective.name == MAE:  # its last layer is as large as a patch projection, and has a bias of its own
        decoder = ViTShape.of_decoder(settings)
        extra = decoder.parameters + encoder.width * decoder.width + decoder.patch_values
    return encoder.parameters + extra


def step_memory(settings: Settings, devices: int) -> Memory:
    shape, rows = ViTShape.of(settings), settings.train.batch_size // devices
    count, size = settings.microbatches(devices)
    item = 2 if settings.model.dtype == "bfloat16" else 4

    # Sharded weights are gathered for the step, and microbatches add their gradients to a running sum.
    weights = 4 * parameters(settings)
    state = 3 * weights // devices + weights if settings.train.shard_weights and devices > 1 else 3 * weights
    state += weights * (1 + (count > 1))

    values = settings.views * _sequence(settings, shape, settings.view_patches)
    if settings.objective.name == MAE:
        values += _sequence(settings, ViTShape.of_decoder(settings), settings.patches)
    pixels = settings.input_size**2 * shape.channels
    floats = pixels * (4 if settings.changes_each_view else 1) + 2 * 4 * sum(settings.head_widths[1:])
    batch = _BATCHES_AHEAD * rows * pixels * np.dtype(PixelFormat.of(settings.data).dtype).itemsize
    if settings.contrastive:
        batch += 4 * settings.train.batch_size * (4 * settings.head_widths[-1] + 8 * min(settings.loss_rows, rows))
    return Memory(state, size * (item * values + 4 * floats), batch)


def _sequence(settings: Settings, shape: ViTShape, patches: int) -> int:
    """Roughly how many values one sequence holds when the backward pass begins."""
    attention = settings.model.attention or "xla"
    tokens = padded_length(patches + 1, attention)
    # A block keeps two inputs and two outputs of norms, qkv, attention's output, and GELU's input and output.
    # XLA keeps about four widths more, and without a fused kernel the attention weights.
    is_fused = attention == "cudnn" or (attention == "pallas" and tokens <= _LONGEST_FOR_KERNEL)
    block = tokens * (shape.width * (12 + 2 * MLP_RATIO) + 2 * shape.heads * tokens * (not is_fused))
    if settings.objective.name == LINEAR:
        return block
    if settings.train.remat:
        return shape.depth * tokens * shape.width + 2 * block
    # Where only CLS is read, the last block keeps only what keys and values need.
    return (shape.depth - 1) * block + (4 * tokens * shape.width if settings.contrastive else block)


def settings_that_fit(settings: Settings, devices: int, limit: int) -> dict[str, Any] | None:
    """The speed-only changes, cheapest first, with which a step should fit in `limit` bytes. None if none would."""
    train, rows = settings.train, settings.microbatches(devices)[1]
    smaller = [size for size in (2**power for power in range(24, -1, -1)) if size < rows]
    sharding = {"shard_weights": True} if devices > 1 and not train.shard_weights else {}
    all_savings = sharding | ({} if train.remat else {"remat": True})
    trials: list[dict[str, Any]] = [{}, sharding]
    for savings, least in (({}, _LEAST_WORTH_IT), (sharding, _LEAST_WORTH_IT), (all_savings, 1)):
        trials += [savings, *(savings | {"microbatch_size": size} for size in smaller if size >= least)]
    for changes in trials:
        changed = dataclasses.replace(settings, train=dataclasses.replace(train, **changes))
        if step_memory(changed, devices).total <= _HEADROOM * limit:
            return {f"train.{key}": value for key, value in changes.items()}
    return None


def as_overrides(changes: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
