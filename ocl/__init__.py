"""Occluded contrastive learning for Vision Transformers, on distributed JAX."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Each name is imported on first use, so that `import ocl` does not import JAX.
_HOMES = dict.fromkeys(("embed", "evaluate", "export", "finetune", "pretrain", "sweep"), "ocl.api") | {
    "Callback": "ocl.train.callbacks",
    "Objective": "ocl.objectives.base",
    "load_encoder": "ocl.encoders.load",
    "load_recipe": "ocl.config.recipes",
    "setting": "ocl.objectives.setting",
    "tsp_loss": "ocl.objectives.tsp",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("errors", "objectives"):
        return importlib.import_module(f"ocl.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ocl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
