"""What a run would do and cost, without training."""

import dataclasses
from typing import Any

from ocl.config.schedule import Schedule
from ocl.config.settings import DataSettings, Settings
from ocl.config.validate import check_devices
from ocl.data.sources import locate
from ocl.data.survey import with_statistics
from ocl.errors import InputError
from ocl.model.flops import step_flops
from ocl.model.shape import ViTShape, padded_length
from ocl.preflight import Inputs
from ocl.runs.console import log

# The training splits of the shipped recipes' sources, so that they can be planned before the data is there.
_PUBLISHED_SIZES = {"tfds:imagenet2012": 1_281_167, "tfds:cifar10": 50_000}


def plan(settings: Settings, gpus: int | None) -> dict[str, Any]:
    """The plan for this machine's devices, or for a number of recent GPUs."""
    settings, schedule = _with_data(settings)
    if gpus:
        dtype = settings.model.dtype or "bfloat16"
        attention = settings.model.attention or ("cudnn" if dtype == "bfloat16" else "xla")
        count, kind = gpus, "GPU"
    else:
        from ocl.train.mesh import Devices

        devices = Devices()
        dtype = devices.choose_dtype(settings)
        attention = devices.choose_attention(settings.replace({"model.dtype": dtype}))
        count, kind = devices.count, devices.kind
    check_devices(settings, count)
    intervals = {
        "monitor.every_steps": schedule.monitor_every,
        "checkpoint.milestone_every_steps": schedule.milestone_every,
    }
    settings = settings.replace({"model.dtype": dtype, "model.attention": attention} | intervals)
    shape, batch = ViTShape.of(settings), settings.train.batch_size
    settings = settings.replace({"model.norm_epsilon": shape.norm_epsilon, "model.positions": shape.positions})
    nominal, executed = step_flops(settings)
    values = 2 * batch // count * shape.saved_activations(padded_length(settings.view_patches + 1, attention))
    return {
        "settings": dataclasses.asdict(settings),
        **dataclasses.asdict(schedule),
        "epochs": schedule.steps / schedule.steps_per_epoch,
        "images_seen": schedule.steps * batch,
        "parameters": shape.parameters,
        "patches": settings.patches,
        "patches_per_view": settings.view_patches,
        "tokens_per_view": settings.view_patches + 1,
        "contrast_size": settings.contrast_size,
        "nominal_flops_per_step": nominal,
        "executed_flops_per_step": executed,
        "nominal_flops": nominal * schedule.steps,
        "executed_flops": executed * schedule.steps,
        "devices": count,
        "device_kind": kind,
        "state_bytes": 4 * 4 * shape.parameters,  # float32 weights, gradients and two moments
        "activation_bytes": values * (2 if dtype == "bfloat16" else 4),
    }


def published_size(data: DataSettings) -> int | None:
    """The number of training images of a shipped recipe's source, if that is not prepared here."""
    try:
        locate(data.source)
    except InputError:
        if data.source not in _PUBLISHED_SIZES or data.split not in (None, "train") or data.holdout:
            raise
        examples = _PUBLISHED_SIZES[data.source]
        log.warning("%s is not prepared here, so this plan takes its published size: %d images.", data.source, examples)
        return examples
    return None


def _with_data(settings: Settings) -> tuple[Settings, Schedule]:
    if examples := published_size(settings.data):
        return with_statistics(settings, settings.data.channels or 3), Schedule.of(settings, examples)
    inputs = Inputs.start(settings)
    return inputs.dataset.settings, inputs.schedule
