"""Occluded contrastive learning (Yang, Xu, Li and Zhang; arXiv 2411.09858)."""

from functools import partial

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from ocl.model.backbone import Images, Weights
from ocl.objectives.base import Context, Objective, Parts
from ocl.objectives.tsp import tsp_loss
from ocl.objectives.views import split_views


class OccludedContrast(Objective):
    """One encoder: there is no projection head and no momentum copy."""

    def forward(self, params: Weights, images: Images, keys: PRNGKeyArray) -> Float[Array, "batch 2 width"]:
        """Hides part of each image, splits what is visible into two disjoint views, and encodes both."""
        views = split_views(keys, self.settings.patches, self.settings.view_patches)
        return self.backbone.embed_views(params["encoder"], images, views)

    def loss(
        self, params: Weights, cls: Float[Array, "batch 2 width"], context: Context
    ) -> tuple[Float[Array, ""], Parts]:
        """Each view must pick out its own image's other view among `contrast_size` consecutive images."""
        objective = self.settings.objective
        groups = cls.reshape(-1, self.settings.contrast_size, *cls.shape[1:])
        group_loss = partial(tsp_loss, kappa=objective.kappa, temperature=objective.temperature)
        return jax.vmap(group_loss)(groups[:, :, 0], groups[:, :, 1]).mean(), {}
