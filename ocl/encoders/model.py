"""A trained ViT with all that is needed to use it, wherever it came from."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ocl.config.settings import FINETUNE
from ocl.data.pixels import PICTURE, PixelFormat
from ocl.data.transforms import EvalCrop
from ocl.errors import InputError
from ocl.model.positions import Table, resampled, sincos_positions
from ocl.model.shape import ViTShape
from ocl.runs.folder import Record, RunFolder

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    shape: ViTShape
    pixels: PixelFormat
    crop: EvalCrop
    # With `mean`, the last norm was trained on the mean of the patches, and any head reads that.
    pool: str = "cls"
    classes: tuple[str, ...] = ()  # of the head, if there is one
    weights: Arrays = field(default_factory=dict)  # a run's are read only when they are needed, as that takes JAX
    head: Arrays = field(default_factory=dict)
    name: str = ""
    step: int | None = None
    cost: dict[str, float] | None = None  # of training it, if ocl did
    run: RunFolder | None = None
    trained_on: str = ""  # digests of a sample of a classifier's training images
    norm_of_mean: bool = False  # `pool` was `mean` until the head was taken off
    soap: np.ndarray | None = None  # a [width, width] matrix that the features are multiplied by

    @classmethod
    def of_run(cls, run: RunFolder, record: Record, step: int) -> "Model":
        settings = record.settings
        return cls(
            ViTShape.of(settings),
            PixelFormat.of(settings.data),
            EvalCrop.of(settings.data),
            settings.finetune.pool if settings.objective.name == FINETUNE else "cls",
            tuple(record.data.get("classes", ())),
            name=str(run),
            step=step,
            cost=run.checkpoints.manifest(step)["cost"],
            run=run,
            trained_on=record.data["sample"] if settings.supervised else "",
        )

    def settings(self) -> dict[str, Any]:
        """The values that a run must have, to start from these weights as they are."""
        shape, pixels = self.shape, self.pixels
        sizes = ("width", "depth", "heads", "patch_size", "norm_epsilon", "positions")
        return {f"model.{name}": getattr(shape, name) for name in sizes} | {
            "data.image_size": shape.image_size,
            "data.eval_crop_fraction": self.crop.fraction,
            "data.pixels": pixels.kind,
            "data.channels": pixels.channels,
            "data.mean": pixels.mean,
            "data.std": pixels.std,
            "data.nodata": pixels.nodata,
            "data.white_level": pixels.white,
        }

    @property
    def table(self) -> Table:
        learned = self.shape.positions == "learned"
        return self.weights["positions"] if learned else sincos_positions(self.shape.grid, self.shape.width)

    def weights_for(self, shape: ViTShape) -> Arrays:
        """For the same ViT at any image size. A `learned` table is this one stretched; `sincos` is computed anew."""
        table = {"positions": resampled(self.table, shape.grid)} if shape.positions == "learned" else {}
        return self.weights | table

    def at_size(self, size: int | None) -> "Model":
        if size is None or size == self.shape.image_size:
            return self
        if size < 1 or size % self.shape.patch_size:
            raise InputError(f"The image size ({size}) must be a multiple of the patch size ({self.shape.patch_size}).")
        shape = dataclasses.replace(self.shape, image_size=size, positions="learned")
        crop = dataclasses.replace(self.crop, size=size)
        return dataclasses.replace(self, shape=shape, crop=crop, weights=self.weights_for(shape))

    def without_head(self) -> "Model":
        """The last norm then applies to every token, as each layout's plain encoder has it."""
        of_mean = self.norm_of_mean or self.pool == "mean"
        return dataclasses.replace(self, pool="cls", classes=(), head={}, trained_on="", norm_of_mean=of_mean)

    def with_white(self, level: float | None) -> "Model":
        if level and self.pixels.kind != PICTURE:
            raise InputError(f"--white-level is for encoders of pictures, and {self.name} takes {self.pixels}.")
        return dataclasses.replace(self, pixels=dataclasses.replace(self.pixels, white=level)) if level else self
