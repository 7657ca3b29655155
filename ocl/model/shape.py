"""The sizes of a ViT, and the parameters, operations and memory that follow from them."""

from dataclasses import dataclass

from ocl.config.settings import FINETUNE, NORM_EPSILON, Settings

MLP_RATIO = 4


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
        return 3 * (self._embed_flops(patches) + self.depth * self._block_flops(tokens, tokens))

    def executed_flops(self, patches: int, tokens: int, outputs: int = 1, trained: bool = True) -> int:
        """The same for what runs: `tokens` includes padding, the last block finishes only `outputs` of them, and
        the pixels get no gradient.
        """
        blocks = (self.depth - 1) * self._block_flops(tokens, tokens) + self._block_flops(outputs, tokens)
        return 2 * self._embed_flops(patches) + 3 * blocks if trained else self._embed_flops(patches) + blocks

    def saved_activations(self, tokens: int) -> int:
        """Roughly how many values of one sequence the backward pass needs."""
        # A block keeps two inputs and two outputs of norms, qkv, attention's output, and GELU's input and
        # output. XLA keeps about four widths more. The last block keeps only what keys and values need.
        return tokens * self.width * ((self.depth - 1) * (12 + 2 * MLP_RATIO) + 4)

    def _embed_flops(self, patches: int) -> int:
        return 2 * patches * self.patch_values * self.width

    def _block_flops(self, queries: int, keys: int) -> int:
        projections = (2 * keys + (2 + 2 * MLP_RATIO) * queries) * self.width**2
        return 2 * (projections + 2 * queries * keys * self.width)


def padded_length(tokens: int, attention: str) -> int:
    """cuDNN's fused attention trains only on an even number of tokens."""
    return tokens + tokens % 2 if attention == "cudnn" else tokens


def step_flops(settings: Settings, attention: str) -> tuple[int, int]:
    """Nominal and executed operations of one training step: two views of each image, and the loss."""
    shape, patches, batch = ViTShape.of(settings), settings.view_patches, settings.train.batch_size
    if settings.supervised:
        return _classifier_flops(settings, shape, attention)
    loss = 3 * 2 * batch * settings.contrast_size * shape.width
    executed = shape.executed_flops(patches, padded_length(patches + 1, attention))
    return 2 * batch * shape.nominal_flops(patches) + loss, 2 * batch * executed + loss


def _classifier_flops(settings: Settings, shape: ViTShape, attention: str) -> tuple[int, int]:
    """Whole images, and only the forward pass of a frozen encoder. The head is too small to count."""
    trained, tokens = settings.objective.name == FINETUNE, padded_length(settings.patches + 1, attention)
    outputs = tokens if trained and settings.finetune.pool == "mean" else 1
    nominal = shape.nominal_flops(settings.patches) // (1 if trained else 3)
    executed = shape.executed_flops(settings.patches, tokens, outputs, trained)
    return settings.train.batch_size * nominal, settings.train.batch_size * executed
