"""T-SP's kappa x the temperature on CIFAR-10: 4 x 3 x 3 seeds of the cifar10 recipe, for one GPU.

The paper prefers a kappa of 64, and its authors' code has 1/64. Both settings sharpen the loss, so the best of one
may depend on the other.

Expect: not run.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("cifar10")


def get_study() -> dict[str, Any]:
    factors = {"objective.kappa": [1 / 64, 1, 8, 64], "objective.temperature": [0.07, 0.035, 0.2]}
    return {"factors": factors, "seeds": 3, "hold": "epochs", "rate_rule": "linear"}
