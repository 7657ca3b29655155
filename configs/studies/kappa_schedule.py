"""Where kappa starts x where it ends, in OCL on CIFAR-10, for one GPU.

The cells where the two are equal hold it constant: at 1/64 as the authors' code does, or at the paper's 64.

Expect: not run. docs/results.md has one of its contrasts, on a smaller model.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("cifar10")


def get_study() -> dict[str, Any]:
    factors = {"objective.kappa": [1 / 64, 64], "objective.final_kappa": [1 / 64, 64]}
    return {"factors": factors, "seeds": 3, "hold": "flops"}
