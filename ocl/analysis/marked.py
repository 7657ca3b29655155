"""The audit's images: a Gaussian texture, with one bit of label copied into some neighbouring patches."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

SPLITS = {"train": 2000, "test": 1000}
CLASSES = ("minus", "plus")
MEAN, STD = 0.5, 0.125  # The statistics of a pixel, on a scale from 0 to 1.


@dataclass(frozen=True)
class MarkedImages:
    """A synthetic data set of two classes.

    Attributes:
        correlation: The correlation of the same pixel in any two patches of the texture.
        copies: The number of patches that show the label.
        grid: The number of patches along each side.
        patch_size: The side of a patch in pixels.
    """

    correlation: float
    copies: int
    grid: int
    patch_size: int

    @property
    def name(self) -> str:
        """The name of the data set's folder."""
        return f"texture-{self.correlation:.12g}_copies-{self.copies}_grid-{self.grid}x{self.patch_size}"

    @property
    def mark(self) -> Float[np.ndarray, "size size"]:
        """The patch that shows the label: a chequerboard with the texture's variance, whose sign is the label."""
        return (-1.0) ** np.add.outer(*[np.arange(self.patch_size)] * 2)

    def placements(self) -> Bool[np.ndarray, "placements patches"]:
        """Returns every position of the copies in the image. They fill the smallest possible square, row by row."""
        rows, columns = np.divmod(np.arange(self.copies), math.ceil(math.sqrt(self.copies)))
        corners = np.arange(self.grid**2).reshape(self.grid, -1)[: -rows.max() or None, : -columns.max() or None].flat
        return np.array([np.isin(np.arange(self.grid**2), corner + rows * self.grid + columns) for corner in corners])

    def draw(self, count: int, stream: int) -> tuple[Float[np.ndarray, "images side side"], Int[np.ndarray, " images"]]:
        """Returns images, in standard deviations, and their labels.

        One `stream` gives the same noise and labels at any correlation and any number of copies.
        """
        rng, size, grid = np.random.default_rng(stream), self.patch_size, self.grid
        shared, own = (rng.standard_normal((count, patches, size, size), np.float32) for patches in (1, grid**2))
        texture = self.correlation**0.5 * shared + (1 - self.correlation) ** 0.5 * own
        labels, placements = np.arange(count) % 2, self.placements()
        marked = placements[(rng.random(count) * len(placements)).astype(int)]
        patches = np.where(marked[..., None, None], (2 * labels - 1)[:, None, None, None] * self.mark, texture)
        return patches.reshape(count, grid, grid, size, size).swapaxes(2, 3).reshape(count, grid * size, -1), labels

    def write(self, parent: Path) -> Path:
        """Writes the images as an image folder in `parent`, unless it exists. The folder appears atomically."""
        if not (folder := parent / self.name).is_dir():
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=parent) as scratch:
                for stream, (split, count) in enumerate(SPLITS.items()):
                    for number, (image, label) in enumerate(zip(*self.draw(count, stream), strict=True)):
                        path = Path(scratch, self.name, split, CLASSES[label], f"{number:04}.png")
                        path.parent.mkdir(parents=True, exist_ok=True)
                        Image.fromarray(np.rint(255 * (MEAN + STD * image)).clip(0, 255).astype(np.uint8)).save(path)
                Path(scratch, self.name).rename(folder)
        return folder
