"""MAE's fine-tuning of ViT-L on ImageNet-1k: 50 epochs at batch 1,024. The default from width 1,024 on.

Expect (published, and not reproduced with ocl): 85.8 top-1 from OCL's ViT-L/16, and 85.9 from MAE's.

Departures from MAE's code: those of finetune_base.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "data": {"crop_min_area": 0.08},
        "finetune": {"layer_decay": 0.75, "drop_path": 0.2},
        "train": {
            "batch_size": 1024,
            "shrink_batch": True,
            "epochs": 50,
            "base_learning_rate": 1e-3,
            "warmup_fraction": 0.1,
        },
    }
