"""Checks that involve more than one setting."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from ocl.config.settings import LINEAR, MAE, OCL, SPECS, ObjectiveSettings, Settings, flatten
from ocl.config.values import checked
from ocl.errors import InputError


def resolve(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """Frozen settings from a recipe, if every value is valid and they fit together."""
    given = flatten(config.to_dict() if isinstance(config, ConfigDict) else config)
    objective = ObjectiveSettings.defaults(checked("objective.name", given.get("objective.name", OCL)))
    values = {key: checked(key, value) for key, value in (Settings(objective=objective).flat() | given).items()}
    if values["train.steps"] is not None:
        values["train.epochs"] = None
    elif values["train.epochs"] is None:
        raise InputError("The run has no length: set train.epochs or train.steps.")
    settings = Settings().replace(values)
    _check_fit(settings)
    return settings


def _check_fit(settings: Settings) -> None:
    model, size = settings.model, settings.data.image_size
    if model.width % model.heads:
        raise InputError(f"model.heads ({model.heads}) must divide model.width ({model.width}).")
    if model.width % 4:
        raise InputError(f"model.width ({model.width}) must be a multiple of 4, for the sin-cos positions.")
    if size % model.patch_size:
        raise InputError(f"model.patch_size ({model.patch_size}) must divide data.image_size ({size}).")
    if settings.objective.name == LINEAR and settings.finetune.pool != "cls":
        raise InputError("The full linear protocol reads CLS, so finetune.pool must be cls.")
    if settings.supervised:
        return
    if settings.view_patches < 1:
        raise InputError(
            f"objective.mask_ratio={settings.objective.mask_ratio} leaves a view empty: at least {settings.views} of "
            f"the patches must stay visible, and data.image_size={size} with model.patch_size={model.patch_size} "
            f"gives {settings.patches} in all."
        )
    if settings.train.shrink_batch:
        raise InputError("train.shrink_batch is for fine-tuning and probes. In pretraining it would drop negatives.")
    (_check_mae if settings.objective.name == MAE else _check_contrast)(settings)


def _check_contrast(settings: Settings) -> None:
    objective, batch = settings.objective, settings.train.batch_size
    if batch % settings.contrast_size:
        raise InputError(f"objective.contrast_size ({settings.contrast_size}) must divide train.batch_size ({batch}).")
    if objective.final_kappa and not objective.kappa:
        raise InputError("objective.final_kappa is reached by equal ratios, so objective.kappa must be above 0.")


def _check_mae(settings: Settings) -> None:
    width, _, heads = settings.decoder
    if settings.view_patches == settings.patches:
        raise InputError(f"objective.mask_ratio={settings.objective.mask_ratio} hides no patch for MAE to predict.")
    if settings.model.patch_size == 1:
        raise InputError("MAE normalises each patch's pixels, so model.patch_size must be at least 2.")
    if width % heads:
        raise InputError(f"objective.decoder_heads ({heads}) must divide objective.decoder_width ({width}).")
    if width % 4:
        raise InputError(f"objective.decoder_width ({width}) must be a multiple of 4, for the sin-cos positions.")


def check_devices(settings: Settings, devices: int) -> None:
    batch = settings.train.batch_size
    if batch % devices:
        raise InputError(
            f"train.batch_size ({batch}) must be a multiple of the number of devices ({devices}). "
            f"The next one is {batch + -batch % devices}."
        )


def with_fitting_batch(settings: Settings, examples: int) -> Settings:
    """With `train.shrink_batch`, a batch that is larger than the data becomes the largest power of two that fits."""
    if not settings.train.shrink_batch or settings.train.batch_size <= examples or examples < 2:
        return settings
    return settings.replace({"train.batch_size": 1 << examples.bit_length() - 1})


def continue_from(saved: Settings, wanted: Settings) -> Settings:
    """The settings of a resume: `wanted`, with the run's automatic choices kept."""
    before, now = saved.flat(), wanted.flat()
    kept = {key: before[key] for key, spec in SPECS.items() if spec.kind == "automatic" and now[key] is None}
    changes = differences(saved, wanted.replace(kept))
    if changes:
        raise InputError(
            f"This run started with other settings: {'; '.join(changes)}. They affect the result, so restore "
            "them, or use a new --workdir (with --fork, to carry on from a checkpoint)."
        )
    return wanted.replace(kept)


def differences(before: Settings, after: Settings) -> list[str]:
    """The result-affecting settings that differ, in words."""
    old, new = before.flat(), after.flat()
    return [
        f"{key} was {old[key]} and is now {new[key]}"
        for key, spec in SPECS.items()
        if spec.kind != "free" and old[key] != new[key]
    ]
