"""Small models for comparing numbers."""

import numpy as np

from ocl.config.recipes import load_settings
from ocl.model.backbone import Backbone
from tests.support.images import tile
from tests.support.numpy_ocl import MEAN, STD


def small_settings(*overrides):
    statistics = [f"data.{name}={','.join(map(str, values))}" for name, values in (("mean", MEAN), ("std", STD))]
    sizes = ["model.width=24", "model.heads=3", "model.depth=2", "data.image_size=16", "data.channels=3"]
    statistics.append("data.pixels=picture")
    return load_settings("digits", [*sizes, *statistics, "train.batch_size=8", *overrides])


def small_backbone(settings, dtype="float32", attention="xla"):
    return Backbone.of(
        settings.replace({"model.dtype": dtype, "model.attention": attention, "model.long_attention": attention})
    )


def disturbed_weights(backbone):
    return disturbed(backbone.initial_weights(0))


def disturbed(weights):
    """No bias is zero and no scale is one, so that none of them can be misplaced unnoticed."""
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(np.asarray(value) + 0.1 * rng.standard_normal(value.shape), np.float32)
        for name, value in weights.items()
    }


def pictures(count, size=16):
    return np.stack(
        [np.asarray(tile(("china", "flower")[number % 2], number, (size, size))) for number in range(count)]
    )


def relative_error(actual, expected):
    return float(np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max())


def timm_name(name):
    for ours, theirs in {".qkv": ".attn.qkv", ".proj": ".attn.proj", ".fc": ".mlp.fc", "_embed": "_embed.proj"}.items():
        name = name.replace(ours, theirs)
    return name.replace(".kernel", ".weight").replace(".scale", ".weight")


def from_timm(tensors, backbone):
    def convert(name, shape):
        tensor = np.asarray(tensors[timm_name(name)])
        if name == "patch_embed.kernel":
            return tensor.transpose(2, 3, 1, 0).reshape(shape)
        return tensor.T if name.endswith("kernel") else tensor.reshape(shape)

    return {name: convert(name, shape) for name, shape in backbone.weight_shapes.items()}
