"""The operations of one training step. Only matrix products count, at two for each multiply-add."""

import itertools
from typing import NamedTuple

from ocl.config.settings import FINETUNE, MAE, Settings
from ocl.model.shape import ViTShape, padded_length


class Flops(NamedTuple):
    nominal: int  # as papers count them: every block on every token, 3 times the forward pass
    executed: int  # what the step needs. Work that is repeated to save memory is left out, so it adds no utilisation.


def step_flops(settings: Settings) -> Flops:
    count = _classifier if settings.supervised else _mae if settings.objective.name == MAE else _contrast
    each = count(settings, ViTShape.of(settings), settings.model.attention or "xla")
    return Flops(*(settings.train.batch_size * flops for flops in each))


def _contrast(settings: Settings, shape: ViTShape, attention: str) -> Flops:
    """Two views through the encoder and any head, and a row of the loss."""
    patches, widths = settings.view_patches, settings.head_widths
    head = sum(2 * inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    rest = 3 * (2 * head + 2 * settings.contrast_size * widths[-1])
    executed = shape.executed_flops(patches, padded_length(patches + 1, attention))
    return Flops(2 * shape.nominal_flops(patches) + rest, 2 * executed + rest)


def _mae(settings: Settings, shape: ViTShape, attention: str) -> Flops:
    """The visible patches through the encoder, and every place through the decoder."""
    decoder, patches = ViTShape.of_decoder(settings), settings.view_patches

    def decoding(tokens: int, predicted: int) -> int:
        ends = 2 * decoder.width * ((patches + 1) * shape.width + predicted * shape.patch_values)
        return 3 * (ends + decoder.depth * decoder.block_flops(tokens, tokens))

    tokens, everywhere = padded_length(patches + 1, attention), settings.patches + 1
    return Flops(
        shape.nominal_flops(patches) + decoding(everywhere, everywhere),
        shape.executed_flops(patches, tokens, tokens)
        + decoding(padded_length(everywhere, attention), settings.patches - patches),
    )


def _classifier(settings: Settings, shape: ViTShape, attention: str) -> Flops:
    """Whole images, and only the forward pass of a frozen encoder. The head is too small to count."""
    trained, tokens = settings.objective.name == FINETUNE, padded_length(settings.patches + 1, attention)
    outputs = tokens if trained and settings.finetune.pool == "mean" else 1
    nominal = shape.nominal_flops(settings.patches) // (1 if trained else 3)
    return Flops(nominal, shape.executed_flops(settings.patches, tokens, outputs, trained))
