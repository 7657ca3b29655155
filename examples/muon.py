"""A recipe that trains the digits model with Muon (Jordan et al. 2024) in place of AdamW.

ocl pretrain examples/muon.py --workdir runs/muon
"""

from typing import Any

import optax
from ml_collections import ConfigDict

import ocl


def muon(learning_rate: optax.Schedule, weight_decay: float, mask: Any) -> optax.GradientTransformation:
    """Muon updates the matrices, and Adam the other weights. `consistent_rms` lets both use AdamW's learning rate."""
    return optax.contrib.muon(learning_rate, weight_decay=weight_decay, weight_decay_mask=mask, consistent_rms=0.2)


def get_config() -> ConfigDict:
    """The digits recipe with another optimiser."""
    config = ocl.load_recipe("digits")
    config.train.optimizer = muon
    return config
