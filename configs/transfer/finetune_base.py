"""MAE's fine-tuning of ViT-B on ImageNet-1k: 100 epochs at batch 1,024. The default from width 768 on.

Expect (published, and not reproduced with ocl): 83.4 top-1 from OCL's ViT-B/16, and 83.6 from MAE's.

Departures from MAE's code: bf16 replaces fp16, and an image is mixed with one from the global batch, not from its own
GPU's share.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "data": {"crop_min_area": 0.08},
        "finetune": {"layer_decay": 0.65, "drop_path": 0.1},
        "train": {"batch_size": 1024, "shrink_batch": True, "epochs": 100, "base_learning_rate": 5e-4},
    }
