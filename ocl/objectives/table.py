"""What the training step asks of an objective, and the objectives by name."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ocl.config.settings import Settings
from ocl.model.backbone import Backbone, Images, Weights
from ocl.objectives.ocl import OccludedContrast


class Objective(Protocol):
    def initial_params(self) -> dict[str, dict[str, np.ndarray]]:
        """Weights by part. The part named `encoder` is what the run is for."""

    def forward(self, params: Weights, images: Images, keys: PRNGKeyArray) -> Float[Array, "batch ..."]:
        """The work on each example alone. Every device runs it on its own rows."""

    def loss(self, outputs: Float[Array, "batch ..."], /) -> Float[Array, ""]:
        """The loss, from the outputs for the global batch."""


OBJECTIVES: dict[str, Callable[[Settings, Backbone], Objective]] = {"ocl": OccludedContrast}
