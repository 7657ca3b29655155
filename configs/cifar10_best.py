"""ocl_plus on CIFAR-10 for 500 epochs: the best encoder that about five minutes of one GPU should buy.

Expect: this recipe has not been run. Its length is an estimate from a separate prototype, which trained 40 epochs of
`cifar10` in 15 s on one H200 and reached 68% with a linear probe and these options. `ocl bench cifar10_best` gives
the time on your GPU. The run scores its last step, and has no monitor on the way.

Departures from the paper: those of `cifar10`, and all of ocl_plus's options.
"""

from ml_collections import ConfigDict

from ocl.config.recipes import load_recipe


def get_config() -> ConfigDict:
    config = load_recipe("cifar10", {"objective.name": "ocl_plus"})
    config.train.update(epochs=500, warmup_fraction=0.05)
    config.monitor.every_steps = 0
    config.eval.at_end = True
    return config
