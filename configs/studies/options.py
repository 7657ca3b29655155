"""Each option on OCL by itself, beside the paper's recipe and ocl_plus, at equal FLOPs on CIFAR-10, for one GPU.

It changes one thing at a time, so its report gives cell means and no effects.

Expect: not run at this size. docs/results.md has it on a smaller model.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe

_CROPS, _COLOUR, _HEAD = {"separate_crops": True}, {"colour_jitter": 0.4, "greyscale": 0.2}, {"head_depth": 3}
_CHANGES: list[dict[str, Any]] = [
    {},
    _CROPS,
    _COLOUR,
    _HEAD,
    _CROPS | _COLOUR,
    _CROPS | _COLOUR | _HEAD,
    {"mask_ratio": 0.6},
    {"mask": "block"},
    {"shared_centre": 0.25},
    {"final_kappa": 64},
]


def get_config() -> ConfigDict:
    return load_recipe("cifar10")


def get_study() -> dict[str, Any]:
    paper, keys = get_config().objective, dict.fromkeys(key for change in _CHANGES for key in change)
    cells = [{f"objective.{key}": change.get(key, paper[key]) for key in keys} for change in _CHANGES]
    return {"cells": cells, "seeds": 3, "hold": "flops"}
