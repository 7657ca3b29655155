"""Fine-tuning on a small set: 50 epochs at batch 64, and at least 500 steps. The default below width 768.

Expect (measured, with the method in docs/results.md): with few labels of Fashion-MNIST, a tiny OCL encoder ends
about 2 points above the same ViT trained from scratch.

Departures from MAE's recipe: milder crops and layer decay, and no RandAugment, mixup, CutMix or erasing, which
pay only over long runs.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "data": {"crop_min_area": 0.7},
        "finetune": {"layer_decay": 0.75, "rand_augment": 0, "mixup": 0, "cutmix": 0, "erase": 0},
        "train": {
            "batch_size": 64,
            "shrink_batch": True,
            "epochs": 50,
            "min_steps": 500,
            "base_learning_rate": 8e-3,
            "warmup_fraction": 0.1,
        },
    }
