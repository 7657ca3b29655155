"""The base of the objectives that hide part of each image."""

from typing import ClassVar

import jax
from jaxtyping import Array, Int, PRNGKeyArray

from ocl.errors import InputError
from ocl.model.flops import Pass
from ocl.model.patches import unit_scale
from ocl.objectives.base import Batch, Objective, Panel, Params
from ocl.objectives.masks import shuffled_patches
from ocl.objectives.setting import setting


class Masked(Objective):
    """An objective that hides some patches, and shares the visible patches out among `num_views` views."""

    num_views: ClassVar[int] = 1

    mask_ratio: float = setting(0.3, "The share of patches that the encoder never sees.", at_least=0, below=1)
    mask: str = setting("independent", "Whether single patches or blocks are hidden.", choices=("independent", "block"))

    @property
    def view_patches(self) -> int:
        """The number of patches in each view, rounded as OCL's authors round it."""
        return int(self.settings.patches * (1 - self.mask_ratio)) // self.num_views

    def patch_order(self, keys: PRNGKeyArray) -> Int[Array, "batch patches"]:
        """Each image's visible patches in random order, followed by its hidden patches."""
        visible = self.num_views * self.view_patches
        return jax.vmap(lambda key: shuffled_patches(key, self.settings.patches, visible, self.mask))(keys)

    def check(self) -> None:
        if self.view_patches < 1:
            settings = self.settings
            raise InputError(
                f"objective.mask_ratio={self.mask_ratio} leaves a view empty: at least {self.num_views} of the patches "
                f"must stay visible, and data.image_size={settings.data.image_size} with "
                f"model.patch_size={settings.model.patch_size} gives {settings.patches} in all."
            )

    def passes(self) -> list[Pass]:
        return [Pass(self.num_views, self.view_patches)]

    def preview(self, params: Params, batch: Batch, keys: PRNGKeyArray) -> dict[str, Panel]:
        visible = self.num_views * self.view_patches
        panel = Panel(unit_scale(batch.images), self.patch_order(keys)[:, :visible])
        return {f"visible: {visible} of {self.settings.patches} patches": panel}
