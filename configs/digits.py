"""A tiny ViT on scikit-learn's handwritten digits: under a minute on two CPU cores, with no download.

Expect (measured, with the method in docs/results.md): kNN accuracy on the 497 held-out digits rises from
about 50% to about 85%.

Departures from the paper and from the authors' code: a far smaller model, batch and run, a higher rate, and
a mask ratio of 0.25. There is no crop or flip, as in the paper but unlike the code: both spoil an 8 x 8 digit.
kappa is the code's 1/64, where the paper prefers 64.
"""

from ml_collections import ConfigDict

from ocl.config.recipes import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.data.update(source="digits", image_size=16, crop=False, flip=False, eval_crop_fraction=1.0)
    config.model.update(width=64, depth=2, heads=4, patch_size=4)
    config.objective.mask_ratio = 0.25
    config.train.update(batch_size=128, epochs=100, base_learning_rate=4e-3, warmup_fraction=0.1)
    return config
