"""Occluded contrastive learning (Yang, Xu, Li and Zhang; arXiv 2411.09858), and the options that `ocl_plus` sets."""

from functools import cached_property, partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ocl.model.backbone import Images, Weights
from ocl.model.projection import Projection
from ocl.model.pure import PureModule
from ocl.objectives.augment import view_images
from ocl.objectives.base import Context, Objective, Parts
from ocl.objectives.blocked import blocked_tsp_loss
from ocl.objectives.tsp import Kappa, tsp_loss
from ocl.objectives.views import split_views

Pairs = Float[Array, "batch 2 width"]


class OccludedContrast(Objective):
    """One encoder, with no momentum copy. In the paper both views come from one picture, and there is no head."""

    def forward(self, params: Weights, images: Images, keys: PRNGKeyArray) -> Pairs:
        """Hides part of each image, splits what is visible into two disjoint views, and encodes both."""
        views = self.views(keys)
        if self.settings.changes_each_view:
            images, views = jax.lax.collapse(view_images(images, keys, self.settings), 0, 2), _as_rows(views)
        cls = self.backbone.embed_views(params["encoder"], images, views).reshape(len(keys), 2, -1)
        return self._projection(params["projection"], cls) if self.settings.objective.head_depth else cls

    def views(self, keys: PRNGKeyArray) -> Int[Array, "batch 2 view_patches"]:
        settings, objective = self.settings, self.settings.objective
        return split_views(keys, settings.patches, settings.view_patches, objective.mask, objective.shared_centre)

    def loss(self, params: Weights, cls: Pairs, context: Context) -> tuple[Float[Array, ""], Parts]:
        """Each view must pick out its own image's other view among `contrast_size` consecutive images."""
        kappa, temperature = self.kappa(context.progress), self.settings.objective.temperature
        group, block, mesh = self.settings.contrast_size, self.settings.loss_rows, context.mesh
        if mesh and group > block:
            return blocked_tsp_loss(cls, kappa, temperature, group, block, mesh), {}
        groups = cls.reshape(-1, group, *cls.shape[1:])
        group_loss = partial(tsp_loss, kappa=kappa, temperature=temperature)
        return jax.vmap(group_loss)(groups[:, :, 0], groups[:, :, 1]).mean(), {}

    def kappa(self, progress: Float[Array, ""] | float) -> Kappa:
        first, last = self.settings.objective.kappa, self.settings.objective.final_kappa
        return first * (last / first) ** progress if last else first

    def initial_params(self, encoder: dict[str, np.ndarray] | None = None) -> Parts:
        parts = super().initial_params(encoder)
        if self.settings.objective.head_depth:
            parts["projection"] = self._projection.initial_weights(self.settings.seed, "projection")
        return parts

    @cached_property
    def _projection(self) -> PureModule:
        dtype = self.backbone.compute.dtype
        return PureModule(partial(Projection, self.settings.head_widths, dtype), dtype)


def _as_rows(views: Int[Array, "batch 2 patches"]) -> Int[Array, "2*batch 1 patches"]:
    return views.reshape(-1, 1, views.shape[2])
