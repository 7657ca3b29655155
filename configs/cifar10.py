"""A 2.7M-parameter ViT on CIFAR-10 for 40 epochs: the size for ablations on one GPU.

The source is TFDS's `cifar10`; `data.source=DIR` takes a folder with `train` and `test` instead.

Expect about 51% kNN accuracy, from 34% untrained. That was measured with a separate prototype of the method, over
three seeds on one H200, and not with ocl; nothing is published at this scale.

Departures from the paper and from the authors' code: a small model on 32 px images, a short run, a peak rate
of 1e-3 with 10% warm-up, and negatives from the whole batch. kappa is the code's 1/64, where the paper
prefers 64.
"""

from ml_collections import ConfigDict

from ocl.config.recipes import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.update(source="tfds:cifar10", image_size=32, eval_crop_fraction=1.0)
    config.model.update(width=192, depth=6, heads=3, patch_size=4)
    config.objective.mask_ratio = 0.3
    config.train.update(batch_size=512, epochs=40, base_learning_rate=5e-4, warmup_fraction=0.1)
    config.monitor.update(bank_size=50_000, query_size=10_000)
    return config
