"""Occluded contrastive learning (Yang, Xu, Li and Zhang; arXiv 2411.09858)."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ocl.config.settings import Settings
from ocl.model.backbone import Backbone, Images, Weights
from ocl.objectives.tsp import tsp_loss
from ocl.objectives.views import split_views


@dataclass(frozen=True)
class OccludedContrast:
    settings: Settings
    backbone: Backbone

    def initial_params(self) -> dict[str, dict[str, np.ndarray]]:
        """One encoder: there is no projection head and no momentum copy."""
        return {"encoder": self.backbone.initial_weights(self.settings.seed)}

    def forward(self, params: Weights, images: Images, keys: PRNGKeyArray) -> Float[Array, "batch 2 width"]:
        """Hides part of each image, splits what is visible into two disjoint views, and encodes both."""
        views = split_views(keys, self.settings.patches, self.settings.view_patches)
        return self.backbone.embed_views(params["encoder"], images, views)

    def loss(self, cls: Float[Array, "batch 2 width"]) -> Float[Array, ""]:
        """Each view must pick out its own image's other view among `contrast_size` consecutive images."""
        objective = self.settings.objective
        groups = cls.reshape(-1, self.settings.contrast_size, *cls.shape[1:])
        group_loss = partial(tsp_loss, kappa=objective.kappa, temperature=objective.temperature)
        return jax.vmap(group_loss)(groups[:, :, 0], groups[:, :, 1]).mean()
