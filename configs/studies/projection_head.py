"""The depth of the projection head in ocl_plus on CIFAR-10, from none, at equal FLOPs, for one GPU.

Expect: not run. docs/results.md has one of its contrasts, on a smaller model.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("cifar10", {"objective.name": "ocl_plus"})


def get_study() -> dict[str, Any]:
    factors = {"objective.head_depth": [0, 1, 3]}
    return {"factors": factors, "seeds": 3, "hold": "flops"}
