"""timm's folder: `config.json` and `model.safetensors`."""

import re
from pathlib import Path
from typing import Any

from ocl.config.settings import NORM_EPSILON
from ocl.data.decoding.pixels import PICTURE
from ocl.data.transforms import EvalCrop
from ocl.encoders import names, tensors
from ocl.encoders.layouts.base import CONFIG, Layout, path_text
from ocl.encoders.layouts.metadata import METADATA_KEY, metadata_of, pixel_format, provenance, read_metadata
from ocl.encoders.model import Model
from ocl.encoders.names import UnsupportedError
from ocl.runs.files import read_json, write_json

ARCHITECTURE = "vit_base_patch16_224"  # Any plain ViT would do, because `model_args` gives every size.

_PLAIN = re.compile(r"(?:vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+(?:_miil)?")
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
# These arguments are safe: they show in the tensors, are read below, or matter only in training.
_KNOWN = {
    "img_size", "patch_size", "in_chans", "embed_dim", "depth", "num_heads", "num_classes", "global_pool", "fc_norm",
    "mlp_ratio", "qkv_bias", "no_embed_class", "init_values", "reg_tokens", "class_token", "pre_norm", "qk_norm",
    "dynamic_img_size", "weight_init",
}  # fmt: skip


def model_arguments(model: Model) -> dict[str, Any]:
    """Returns the arguments of timm's `VisionTransformer` for this model."""
    vit = model.shape
    return {
        "img_size": vit.image_size,
        "patch_size": vit.patch_size,
        "in_chans": vit.channels,
        "embed_dim": vit.width,
        "depth": vit.depth,
        "num_heads": vit.heads,
        "global_pool": "avg" if model.pool == "mean" else "token",
        "dynamic_img_size": True,
    }


def epsilon_argument(model: Model) -> str:
    """Returns the argument that sets an unusual LayerNorm epsilon, which timm's config.json cannot hold."""
    argument = f", norm_layer=lambda size, **kw: torch.nn.LayerNorm(size, {model.shape.norm_epsilon}, **kw)"
    return "" if model.shape.norm_epsilon == NORM_EPSILON else argument


def transform_lines(model: Model, arguments: str) -> list[str]:
    """Returns the lines that define `transform` with timm. A model of raw bands has no such lines."""
    lines = [f"prepare = timm.data.create_transform({arguments})", "transform = lambda image: prepare(image)[None]"]
    return lines if model.pixels.kind == PICTURE else []


class Timm(Layout):
    """The folder that `timm.create_model("local-dir:PATH")` loads."""

    needs = "timm"

    def write(self, model: Model, path: Path) -> None:
        vit, crop = model.shape, model.crop
        preprocessing = {
            "input_size": [vit.channels, vit.image_size, vit.image_size],
            "fixed_input_size": False,
            "interpolation": crop.filter,
            "crop_pct": crop.fraction,
            "crop_mode": "squash" if crop.squash else "center",
            "mean": model.pixels.mean,
            "std": model.pixels.std,
            "num_classes": len(model.classes),
            "classifier": "head",
        }
        if vit.channels == 3:  # timm assumes that `first_conv` takes RGB, and may replace the layer if it does not.
            preprocessing["first_conv"] = "patch_embed.proj"
        config = {
            "architecture": ARCHITECTURE,
            "num_classes": len(model.classes),
            "num_features": vit.width,
            **({"label_names": model.classes} if model.classes else {}),
            "model_args": model_arguments(model),
            "pretrained_cfg": preprocessing,
            METADATA_KEY: metadata_of(model),
        }
        write_json(path / CONFIG, config)
        tensors.write_safetensors(names.to_timm(model), path)

    def check(self, config: dict[str, Any]) -> None:
        arguments = config.get("model_args") or {}
        if not _PLAIN.fullmatch(config["architecture"].partition(".")[0]):
            raise UnsupportedError(f"its architecture, {config['architecture']}, is not one of timm's plain ViTs")
        if unknown := [name for name in arguments if name not in _KNOWN and not name.endswith("_rate")]:
            raise UnsupportedError(f"it sets {unknown[0]}={arguments[unknown[0]]!r}")

    def read(self, path: Path, heads: int | None) -> Model:
        config = read_json(path / CONFIG)
        metadata, arguments = read_metadata(config), config.get("model_args") or {}
        count = arguments.get("num_heads", _HEADS[config["architecture"].split("_")[1]])
        vit, pool, weights, head = names.from_timm(tensors.read_folder(path), count, metadata)
        declared = arguments.get("global_pool", config.get("global_pool"))
        if declared not in (None, "", "avg" if pool == "mean" else "token") and (head or pool == "mean"):
            raise UnsupportedError(f"it pools by {declared!r} {'before' if pool == 'mean' else 'after'} its last norm")
        given = config.get("pretrained_cfg", config)
        filter, mode = given.get("interpolation", "bicubic"), given.get("crop_mode", "center")
        if filter not in ("bicubic", "bilinear") or mode not in ("center", "squash") or given.get("crop_pct", 1) > 1:
            raise UnsupportedError(f"its images are resized by {filter} and cropped as {mode}")
        pixels = pixel_format(metadata, given["mean"], given["std"], vit.channels)
        crop = EvalCrop(vit.image_size, given.get("crop_pct", 0.875), filter, mode == "squash")
        classes = names.class_names(head, config.get("label_names"))
        return Model(vit, pixels, crop, pool, classes, weights, head, **provenance(metadata))

    def loading_lines(self, model: Model, path: Path) -> list[str]:
        name = f"local-dir:{path_text(path)}"
        creation = f"model = timm.create_model({name!r}, pretrained=True{epsilon_argument(model)}).eval()"
        return ["import timm", creation, *transform_lines(model, "**timm.data.resolve_model_data_config(model)")]
