"""ocl, ocl_plus and mae at equal FLOPs on CIFAR-10, at two budgets, for one GPU.

A budget is what that many epochs of the cifar10 recipe cost. Add --finetune to compare by fine-tuning too.

Expect: not run at this size. docs/results.md has it on a smaller model, and on Fashion-MNIST.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("cifar10")


def get_study() -> dict[str, Any]:
    factors = {"objective.name": ["ocl", "ocl_plus", "mae"], "train.epochs": [10, 40]}
    return {"factors": factors, "seeds": 3, "hold": "flops"}
