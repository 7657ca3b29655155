"""Batch size x mask ratio for ViT-L/16 on ImageNet-1k: 3 x 3 x 3 seeds, 100 epochs each.

The paper's ablation ran mask 0.2, 0.4 and 0.8 with batch 1,024, 2,048 and 7,200: only the diagonal of this design,
on which the two cannot be told apart.

Expect: not run. By the paper's 533 A100-hours for 800 epochs, a run at mask 0.4 costs about 67.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    return load_recipe("vit_l16", {"train.epochs": 100})


def get_study() -> dict[str, Any]:
    factors = {"train.batch_size": [1024, 2048, 7200], "objective.mask_ratio": [0.2, 0.4, 0.8]}
    return {"factors": factors, "seeds": 3, "hold": "epochs", "rate_rule": "linear"}
