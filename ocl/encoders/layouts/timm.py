"""timm's folder: `config.json` and `model.safetensors`."""

import re
from pathlib import Path
from typing import Any

from ocl.config.settings import NORM_EPSILON
from ocl.data.pixels import PICTURE
from ocl.data.transforms import EvalCrop
from ocl.encoders import names, tensors
from ocl.encoders.layouts.base import CONFIG, NOTE, Layout, history, note_on, pixel_format, read_note
from ocl.encoders.model import Model
from ocl.encoders.names import UnsupportedError
from ocl.runs.files import read_json, write_json

ARCHITECTURE = "vit_base_patch16_224"  # any plain ViT would do: the arguments give every size

_PLAIN = re.compile(r"(?:vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+(?:_miil)?")
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
# The arguments that show in the tensors, that are read below, or that matter only in training.
_KNOWN = {
    "img_size", "patch_size", "in_chans", "embed_dim", "depth", "num_heads", "num_classes", "global_pool", "fc_norm",
    "mlp_ratio", "qkv_bias", "no_embed_class", "init_values", "reg_tokens", "class_token", "pre_norm", "qk_norm",
    "dynamic_img_size", "weight_init",
}  # fmt: skip


def model_arguments(model: Model) -> dict[str, Any]:
    shape = model.shape
    return {
        "img_size": shape.image_size,
        "patch_size": shape.patch_size,
        "in_chans": shape.channels,
        "embed_dim": shape.width,
        "depth": shape.depth,
        "num_heads": shape.heads,
        "global_pool": "avg" if model.pool == "mean" else "token",
        "dynamic_img_size": True,
    }


def epsilon_argument(model: Model) -> str:
    """A config.json cannot hold a norm's epsilon, so an unusual one goes into the line that loads the model."""
    epsilon = model.shape.norm_epsilon
    return (
        "" if epsilon == NORM_EPSILON else f", norm_layer=lambda size, **kw: torch.nn.LayerNorm(size, {epsilon}, **kw)"
    )


class Timm(Layout):
    needs = "timm"

    def write(self, model: Model, path: Path) -> None:
        shape, crop = model.shape, model.crop
        preprocessing = {
            "input_size": [shape.channels, shape.image_size, shape.image_size],
            "fixed_input_size": False,
            "interpolation": crop.filter,
            "crop_pct": crop.fraction,
            "crop_mode": "squash" if crop.squash else "center",
            "mean": model.pixels.mean,
            "std": model.pixels.std,
            "num_classes": len(model.classes),
            "classifier": "head",
        }
        if shape.channels == 3:  # timm takes a named first layer for an RGB one, and may replace any other
            preprocessing["first_conv"] = "patch_embed.proj"
        config = {
            "architecture": ARCHITECTURE,
            "num_classes": len(model.classes),
            "num_features": shape.width,
            **({"label_names": model.classes} if model.classes else {}),
            "model_args": model_arguments(model),
            "pretrained_cfg": preprocessing,
            NOTE: note_on(model),
        }
        write_json(path / CONFIG, config)
        tensors.write_safetensors(names.to_timm(model), path)

    def check(self, config: dict[str, Any]) -> None:
        arguments = config.get("model_args") or {}
        if not _PLAIN.fullmatch(config["architecture"].partition(".")[0]):
            raise UnsupportedError(f"its architecture, {config['architecture']}, is not one of timm's plain ViTs")
        if odd := [name for name in arguments if name not in _KNOWN and not name.endswith("_rate")]:
            raise UnsupportedError(f"it sets {odd[0]}={arguments[odd[0]]!r}")

    def read(self, path: Path, heads: int | None) -> Model:
        config = read_json(path / CONFIG)
        self.check(config)
        note, arguments = read_note(config), config.get("model_args") or {}
        usual_heads = _HEADS[config["architecture"].split("_")[1]]
        shape, pool, weights, head = names.from_timm(
            tensors.read_folder(path),
            arguments.get("num_heads", usual_heads),
            note.get("norm_epsilon", NORM_EPSILON),
            note.get("positions") == "learned",
        )
        declared = arguments.get("global_pool", config.get("global_pool"))
        if declared not in (None, "", "avg" if pool == "mean" else "token") and (head or pool == "mean"):
            raise UnsupportedError(f"it pools by {declared!r} {'before' if pool == 'mean' else 'after'} its last norm")
        given = config.get("pretrained_cfg", config)
        filter, mode = given.get("interpolation", "bicubic"), given.get("crop_mode", "center")
        if filter not in ("bicubic", "bilinear") or mode not in ("center", "squash") or given.get("crop_pct", 1) > 1:
            raise UnsupportedError(f"its images are resized by {filter} and cropped as {mode}")
        return Model(
            shape,
            pixel_format(note, given["mean"], given["std"], shape.channels),
            EvalCrop(shape.image_size, given.get("crop_pct", 0.875), filter, mode == "squash"),
            pool,
            names.class_names(head, config.get("label_names")),
            weights,
            head,
            **history(note),
        )

    def loading_lines(self, model: Model, path: Path) -> list[str]:
        lines = [
            "import timm",
            f"model = timm.create_model({f'local-dir:{path}'!r}, pretrained=True{epsilon_argument(model)}).eval()",
        ]
        if model.pixels.kind == PICTURE:
            lines += [
                "prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
                "transform = lambda image: prepare(image)[None]",
            ]
        return lines

    def output(self, model: Model) -> str:
        return "model(pixels)"
