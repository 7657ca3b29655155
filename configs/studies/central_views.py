"""Random views against views that both hold the central patches, in OCL on CIFAR-10, for one GPU.

It is the control for whether the random, disjoint split matters. Every view has the same number of patches.

Expect: not run. docs/results.md has one of its contrasts, on a smaller model.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("cifar10")


def get_study() -> dict[str, Any]:
    factors = {"objective.shared_centre": [0, 0.25, 0.5]}
    return {"factors": factors, "seeds": 3, "hold": "flops"}
