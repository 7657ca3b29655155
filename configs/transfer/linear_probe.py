"""MAE's linear probe on ImageNet-1k: LARS for 90 epochs at batch 16,384, on a frozen encoder's CLS.

Expect (published, and not reproduced with ocl): 74.2 top-1 from OCL's ViT-B/16, and 67.8 from MAE's.

Departures from MAE's code: the batch norm sees the global batch, and not one GPU's share of it; crops are drawn as
in pretraining, with up to ten tries.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "data": {"crop_min_area": 0.08},
        "finetune": {"pool": "cls"},
        "train": {
            "batch_size": 16_384,
            "shrink_batch": True,
            "epochs": 90,
            "base_learning_rate": 0.1,
            "warmup_fraction": 1 / 9,
            "weight_decay": 0.0,
        },
    }
