"""The sizes of a ViT, and the parameters and operations that follow from them."""

from dataclasses import dataclass
from typing import NamedTuple

from ocl.config.settings import NORM_EPSILON, Settings

MLP_RATIO = 4


class Compute(NamedTuple):
    """How a ViT is computed. Only `dtype` changes more than the rounding."""

    dtype: str = "float32"
    attention: str = "xla"
    fusions: str = "xla"
    remat: bool = False  # the backward pass computes each block again from its input

    @classmethod
    def of(cls, settings: Settings) -> "Compute":
        model = settings.model
        return cls(model.dtype or "float32", model.attention or "xla", model.fusions, settings.train.remat)


@dataclass(frozen=True)
class ViTShape:
    image_size: int
    patch_size: int
    channels: int
    width: int
    depth: int
    heads: int
    norm_epsilon: float = NORM_EPSILON
    positions: str = "sincos"  # or `learned`, which makes the table a weight

    @classmethod
    def of(cls, settings: Settings) -> "ViTShape":
        data, model = settings.data, settings.model
        assert data.channels is not None, "the channels are chosen when the source is opened"
        sizes = data.image_size, model.patch_size, data.channels, model.width, model.depth, model.heads
        return cls(*sizes, model.norm_epsilon or NORM_EPSILON, model.positions or "sincos")

    @classmethod
    def of_decoder(cls, settings: Settings) -> "ViTShape":
        """MAE's, which has the encoder's patches and a fixed table of its own."""
        encoder = cls.of(settings)
        return cls(encoder.image_size, encoder.patch_size, encoder.channels, *settings.decoder, encoder.norm_epsilon)

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def patch_values(self) -> int:
        return self.patch_size**2 * self.channels

    @property
    def parameters(self) -> int:
        width = self.width
        block = (4 + 2 * MLP_RATIO) * width**2 + (9 + MLP_RATIO) * width
        table = (self.grid**2 + 1) * width if self.positions == "learned" else 0
        return self.patch_values * width + self.depth * block + 4 * width + table

    def nominal_flops(self, patches: int) -> int:
        """Training on one sequence as papers count it: every block on every token, 3 times the forward pass.

        Only matrix products count, at two operations for each multiply-add.
        """
        tokens = patches + 1
        return 3 * (self._embed_flops(patches) + self.depth * self.block_flops(tokens, tokens))

    def executed_flops(self, patches: int, tokens: int, outputs: int = 1, trained: bool = True) -> int:
        """The same for what runs: `tokens` includes padding, the last block finishes only `outputs` of them, and
        the pixels get no gradient.
        """
        blocks = (self.depth - 1) * self.block_flops(tokens, tokens) + self.block_flops(outputs, tokens)
        return 2 * self._embed_flops(patches) + 3 * blocks if trained else self._embed_flops(patches) + blocks

    def _embed_flops(self, patches: int) -> int:
        return 2 * patches * self.patch_values * self.width

    def block_flops(self, queries: int, keys: int) -> int:
        projections = (2 * keys + (2 + 2 * MLP_RATIO) * queries) * self.width**2
        return 2 * (projections + 2 * queries * keys * self.width)


def padded_length(tokens: int, attention: str) -> int:
    """cuDNN's fused attention trains only on an even number of tokens."""
    return tokens + tokens % 2 if attention == "cudnn" else tokens
