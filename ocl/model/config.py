"""The sizes of a ViT, and the parameters and operations that follow from them."""

from dataclasses import dataclass

from ocl.config.settings import NORM_EPSILON, Settings

MLP_RATIO = 4


@dataclass(frozen=True)
class ViTConfig:
    """The sizes of a ViT."""

    image_size: int
    patch_size: int
    channels: int
    width: int
    depth: int
    heads: int
    norm_epsilon: float = NORM_EPSILON
    positions: str = "sincos"  # or `learned`, which makes the table a weight

    @classmethod
    def of(cls, settings: Settings) -> "ViTConfig":
        """The encoder of a run."""
        data, model = settings.data, settings.model
        assert data.channels is not None, "the channels are chosen when the source is opened"
        sizes = data.image_size, model.patch_size, data.channels, model.width, model.depth, model.heads
        return cls(*sizes, model.norm_epsilon or NORM_EPSILON, model.positions or "sincos")

    @property
    def grid(self) -> int:
        """The number of patches along a side of the image."""
        return self.image_size // self.patch_size

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.width // self.heads

    @property
    def patch_values(self) -> int:
        """The number of values in one patch."""
        return self.patch_size**2 * self.channels

    @property
    def parameters(self) -> int:
        """The number of values in all the weights."""
        width = self.width
        block = (4 + 2 * MLP_RATIO) * width**2 + (9 + MLP_RATIO) * width
        table = (self.grid**2 + 1) * width if self.positions == "learned" else 0
        return self.patch_values * width + self.depth * block + 4 * width + table

    def block_flops(self, queries: int, keys: int) -> int:
        """The forward operations of one block that computes `queries` of its `keys` tokens."""
        projections = (2 * keys + (2 + 2 * MLP_RATIO) * queries) * self.width**2
        return 2 * (projections + 2 * queries * keys * self.width)
