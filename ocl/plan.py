"""What a run would do and cost, without training."""

import dataclasses
import os
from typing import Any

from ocl.config.schedule import Schedule
from ocl.config.settings import MAE, DataSettings, Settings
from ocl.config.validate import check_devices
from ocl.data.examples import Examples
from ocl.data.resident import choose_on_device, resident_bytes
from ocl.data.sources import locate
from ocl.data.survey import with_statistics
from ocl.errors import InputError
from ocl.model.flops import step_flops
from ocl.model.memory import parameters, settings_that_fit, step_memory
from ocl.model.shape import ViTShape
from ocl.preflight import Inputs, idle_options
from ocl.runs.console import log

# The training splits of the shipped recipes' sources, so that they can be planned before the data is there.
_PUBLISHED_SIZES = {"tfds:imagenet2012": 1_281_167, "tfds:cifar10": 50_000}
_USUAL_GPU_GIB = 80
_SIZES = ("width", "depth", "heads")


def plan(settings: Settings, gpus: int | None, gpu_gib: float | None = None) -> dict[str, Any]:
    """The plan for this machine's devices, or for a number of recent GPUs. `gpu_gib` is the memory of each."""
    settings, schedule, examples = with_data(settings)
    if gpus:
        settings = settings.replace({"model.dtype": settings.model.dtype or "bfloat16"})
        attention = settings.model.attention or ("cudnn" if settings.suits_cudnn else "xla")
        settings = settings.replace({"model.attention": attention})
        count, kind, accelerated, limit = gpus, "GPU", True, _usable(_USUAL_GPU_GIB)
    else:
        from ocl.train.mesh import Devices

        devices = Devices()
        settings = devices.with_choices(settings)
        count, kind, accelerated, limit = devices.count, devices.kind, devices.platform != "cpu", devices.memory()
    check_devices(settings, count)
    shape, (nominal, executed) = ViTShape.of(settings), step_flops(settings)
    chosen = {
        "monitor.every_steps": schedule.monitor_every,
        "checkpoint.milestone_every_steps": schedule.milestone_every,
        "model.norm_epsilon": shape.norm_epsilon,
        "model.positions": shape.positions,
        "data.on_device": choose_on_device(examples, settings, accelerated) if examples else settings.data.on_device,
    }
    if settings.objective.name == MAE:
        chosen |= {f"objective.decoder_{name}": size for name, size in zip(_SIZES, settings.decoder, strict=True)}
    settings = settings.replace(chosen)
    return {
        "settings": dataclasses.asdict(settings),
        **dataclasses.asdict(schedule),
        "epochs": schedule.steps / schedule.steps_per_epoch,
        "images_seen": schedule.steps * settings.train.batch_size,
        "parameters": shape.parameters,
        "trained_parameters": parameters(settings),
        "patches": settings.patches,
        "views": settings.views,
        "patches_per_view": settings.view_patches,
        "tokens_per_view": settings.view_patches + 1,
        "contrast_size": settings.contrast_size if settings.contrastive else None,
        "nominal_flops_per_step": nominal,
        "executed_flops_per_step": executed,
        "nominal_flops": nominal * schedule.steps,
        "executed_flops": executed * schedule.steps,
        "devices": count,
        "device_kind": kind,
        **_memory(settings, count, _usable(gpu_gib) if gpu_gib else limit, examples),
    }


def _usable(gpu_gib: float) -> int:
    """JAX takes three quarters of a GPU, unless it is told otherwise."""
    return int(gpu_gib * 2**30 * float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") or 0.75))


def _memory(settings: Settings, devices: int, limit: int, examples: Examples | None) -> dict[str, Any]:
    memory = step_memory(settings, devices)
    resident = resident_bytes(examples, settings) if examples and settings.data.on_device else 0
    changes = settings_that_fit(settings, devices, limit - resident)
    return {
        "state_bytes": memory.state,
        "activation_bytes": memory.activations,
        "data_bytes": memory.batch + resident,
        "memory_bytes": memory.total + resident,
        "usable_bytes": limit,
        "fits": changes == {},
        "suggested_settings": changes,  # None if nothing would do
        "suggested_microbatch_size": (changes or {}).get("train.microbatch_size"),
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


def with_data(settings: Settings) -> tuple[Settings, Schedule, Examples | None]:
    """The settings as the data completes them, and the training examples if they are here."""
    for warning in idle_options(settings):
        log.warning("%s", warning)
    if examples := published_size(settings.data):
        return with_statistics(settings, settings.data.channels or 3), Schedule.of(settings, examples), None
    inputs = Inputs.start(settings)
    return inputs.dataset.settings, inputs.schedule, inputs.dataset.train
