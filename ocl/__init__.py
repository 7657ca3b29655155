"""Occluded contrastive learning for Vision Transformers, on distributed JAX."""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["load_encoder", "load_recipe", "pretrain", "tsp_loss"]

# Exported on first use, so that `import ocl` does not import JAX.
_HOMES = {
    "load_encoder": "ocl.encoders.load",
    "load_recipe": "ocl.config.recipes",
    "pretrain": "ocl.api",
    "tsp_loss": "ocl.objectives.tsp",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ocl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
