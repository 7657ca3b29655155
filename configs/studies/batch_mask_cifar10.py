"""Batch size x mask ratio on CIFAR-10: 3 x 3 x 3 seeds of the cifar10 recipe, for one GPU.

Expect: not run. docs/results.md has such a study on Fashion-MNIST.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("cifar10")


def get_study() -> dict[str, Any]:
    factors = {"train.batch_size": [256, 1024, 4096], "objective.mask_ratio": [0.2, 0.4, 0.8]}
    return {"factors": factors, "seeds": 3, "hold": "epochs", "rate_rule": "linear"}
