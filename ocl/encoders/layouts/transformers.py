"""The folder layout of Hugging Face transformers, for its ViT and ViT-MAE.

Tensors have the names of transformers 4, which version 5 also reads. transformers' ViT classifies from CLS alone, so a
model whose head reads the mean of the patches is written as a BEiT. With the options in `_AS_VIT`, BEiT is the same
network.
"""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from ocl.data.decoding.pixels import PICTURE, PixelFormat
from ocl.data.survey import IMAGENET_MEAN, IMAGENET_STD
from ocl.data.transforms import EvalCrop
from ocl.encoders import names, tensors
from ocl.encoders.layouts.base import CONFIG, Layout, path_text
from ocl.encoders.layouts.metadata import METADATA_KEY, metadata_of, pixel_format, provenance, read_metadata
from ocl.encoders.model import Arrays, Model
from ocl.encoders.names import UnsupportedError
from ocl.model.config import MLP_RATIO
from ocl.runs.console import log
from ocl.runs.files import read_json, write_json

PROCESSOR = "preprocessor_config.json"

# Each module's name in timm and in transformers.
_MODULES = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "blocks.N.norm1": "encoder.layer.N.layernorm_before",
    "blocks.N.attn.q": "encoder.layer.N.attention.attention.query",
    "blocks.N.attn.k": "encoder.layer.N.attention.attention.key",
    "blocks.N.attn.v": "encoder.layer.N.attention.attention.value",
    "blocks.N.attn.proj": "encoder.layer.N.attention.output.dense",
    "blocks.N.norm2": "encoder.layer.N.layernorm_after",
    "blocks.N.mlp.fc1": "encoder.layer.N.intermediate.dense",
    "blocks.N.mlp.fc2": "encoder.layer.N.output.dense",
    "norm": "layernorm",
    "fc_norm": "pooler.layernorm",
    "head": "classifier",
}
_NOT_THE_ENCODER = ("decoder.", "pooler.dense.", "embeddings.mask_token")
_AS_VIT = {
    "use_absolute_position_embeddings": True,
    "use_relative_position_bias": False,
    "use_shared_relative_position_bias": False,
    "layer_scale_init_value": 0.0,
    "use_mean_pooling": True,
}
_FILTERS = {"bilinear": 2, "bicubic": 3}


class Transformers(Layout):
    """The folder that transformers' `from_pretrained` loads."""

    needs = "transformers"

    def write(self, model: Model, path: Path) -> None:
        vit, kind = model.shape, "beit" if model.pool == "mean" else "vit"
        family = "Beit" if kind == "beit" else "ViT"
        config = {
            "model_type": kind,
            "architectures": [family + ("ForImageClassification" if model.classes else "Model")],
            "image_size": vit.image_size,
            "patch_size": vit.patch_size,
            "num_channels": vit.channels,
            "hidden_size": vit.width,
            "intermediate_size": MLP_RATIO * vit.width,
            "num_hidden_layers": vit.depth,
            "num_attention_heads": vit.heads,
            "hidden_act": "gelu",
            "layer_norm_eps": vit.norm_epsilon,
            **(_AS_VIT if kind == "beit" else {"qkv_bias": True}),
            METADATA_KEY: metadata_of(model),
        }
        state = _renamed(_split_qkv(names.to_timm(model)), _MODULES)
        if kind == "beit":  # BEiT has no bias on its keys. Softmax ignores that bias, so no output changes.
            state = {name: tensor for name, tensor in state.items() if not name.endswith(".key.bias")}
        if model.classes:
            config["id2label"] = dict(enumerate(model.classes))
            config["label2id"] = {name: number for number, name in enumerate(model.classes)}
            state = {key if key.startswith("classifier") else f"{kind}.{key}": value for key, value in state.items()}
        write_json(path / CONFIG, config)
        write_json(path / PROCESSOR, _processor(model.pixels, model.crop))
        tensors.write_safetensors(state, path)

    def check(self, config: dict[str, Any]) -> None:
        kind = config["model_type"]
        is_plain_beit = kind == "beit" and all(config.get(key) == value for key, value in _AS_VIT.items())
        if kind not in ("vit", "vit_mae") and not is_plain_beit:
            raise UnsupportedError(f"it is a {kind} model, and ocl reads vit and vit_mae")
        if config.get("hidden_act", "gelu") not in ("gelu", "gelu_python"):
            raise UnsupportedError(f"its activation is {config['hidden_act']}, and not the exact GELU")

    def read(self, path: Path, heads: int | None) -> Model:
        config = read_json(path / CONFIG)
        metadata = read_metadata(config)
        saved = {re.sub(r"^(vit|beit)\.", "", name): tensor for name, tensor in tensors.read_folder(path).items()}
        saved = {name: tensor for name, tensor in saved.items() if not name.startswith(_NOT_THE_ENCODER)}
        state = _join_qkv(_renamed(saved, {theirs: ours for ours, theirs in _MODULES.items()}))
        epsilon = {"norm_epsilon": config.get("layer_norm_eps", 1e-12)}
        vit, pool, weights, head = names.from_timm(state, config.get("num_attention_heads", 12), metadata | epsilon)
        processor = read_json(path / PROCESSOR) or _default_processor(path, config, metadata, vit.image_size)
        pixels, crop = _pixels(processor, metadata, vit.channels), _crop(processor, metadata, vit.image_size)
        labels = config.get("id2label") or {}
        classes = names.class_names(head, [labels[number] for number in sorted(labels, key=int)])
        return Model(vit, pixels, crop, pool, classes, weights, head, **provenance(metadata))

    def loading_lines(self, model: Model, path: Path) -> list[str]:
        kind = "AutoModelForImageClassification" if model.classes else "AutoModel"
        arguments = repr(path_text(path)) + ("" if model.classes else ", add_pooling_layer=False")
        lines = ["import transformers", f"model = transformers.{kind}.from_pretrained({arguments}).eval()"]
        if model.pixels.kind == PICTURE:
            lines += [
                f"processor = transformers.AutoImageProcessor.from_pretrained({path_text(path)!r})",
                "# The processor rounds an odd margin down, so its crop can be one pixel away from timm's and ocl's.",
                "transform = lambda image: processor(image, return_tensors='pt').pixel_values",
            ]
        return lines

    def output(self, model: Model) -> str:
        return "model(pixels).logits" if model.classes else "model(pixels).last_hidden_state[:, 0]"


def _renamed(state: Arrays, modules: dict[str, str]) -> Arrays:
    """Renames tensors by the table `modules`. Any other name is kept, so that `from_timm` can report it."""

    def rename(name: str) -> str:
        number = "".join(re.findall(r"\.(\d+)\.", name)[:1])
        general = name.replace(f".{number}.", ".N.", 1) if number else name
        module, dot, leaf = (general, "", "") if general in modules else general.rpartition(".")
        return modules[module].replace(".N.", f".{number}.") + dot + leaf if module in modules else name

    return {rename(name): tensor for name, tensor in state.items()}


def _split_qkv(state: Arrays) -> Arrays:
    for name in [name for name in state if ".qkv." in name]:
        parts = zip("qkv", np.split(state.pop(name), 3), strict=True)
        state |= {name.replace("qkv", letter): part for letter, part in parts}
    return state


def _join_qkv(state: Arrays) -> Arrays:
    for name in [name for name in state if ".attn.q." in name]:
        query, key, value = (state.pop(name.replace(".q.", f".{letter}."), None) for letter in "qkv")
        key = np.zeros_like(query) if key is None and name.endswith("bias") else key
        if query is None or key is None or value is None:
            raise UnsupportedError(f"it lacks the keys or the values that go with {name}")
        state[name.replace(".q.", ".qkv.")] = np.concatenate([query, key, value])
    return state


def _processor(pixels: PixelFormat, crop: EvalCrop) -> dict[str, Any]:
    """Returns the image processor's config. It uses BiT's processor, because ViT's processor cannot crop."""
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": pixels.kind == PICTURE and pixels.channels == 3,
        "do_resize": True,
        "size": {"height": crop.resized, "width": crop.resized} if crop.squash else {"shortest_edge": crop.resized},
        "resample": _FILTERS[crop.filter],
        "do_center_crop": True,
        "crop_size": {"height": crop.size, "width": crop.size},
        "do_rescale": pixels.kind == PICTURE,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": pixels.mean,
        "image_std": pixels.std,
    }


def _default_processor(path: Path, config: dict[str, Any], metadata: dict[str, Any], size: int) -> dict[str, Any]:
    """Returns a processor config for a folder without one. A model's `save_pretrained` writes none."""
    if metadata:
        return _processor(PixelFormat(**metadata["pixels"]), EvalCrop(**metadata["crop"] | {"size": size}))
    log.warning("%s has no %s, so it gets the usual preprocessing of a %s.", path, PROCESSOR, config["model_type"])
    statistics = {"image_mean": IMAGENET_MEAN[3], "image_std": IMAGENET_STD[3]}
    return {"size": size} | (statistics if config["model_type"] == "vit_mae" else {})


def _pixels(processor: dict[str, Any], metadata: dict[str, Any], channels: int) -> PixelFormat:
    normalised = processor.get("do_normalize", True)
    mean, std = (processor.get("image_mean", 0.5), processor.get("image_std", 0.5)) if normalised else (0, 1)
    pixels = pixel_format(metadata, np.ravel(mean).tolist(), np.ravel(std).tolist(), channels)
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    if not math.isclose(factor, 1 / 255 if pixels.kind == PICTURE else 1, rel_tol=1e-6):
        raise UnsupportedError(f"its processor scales pixels by {factor:g}")
    return pixels


def _crop(processor: dict[str, Any], metadata: dict[str, Any], size: int) -> EvalCrop:
    name = processor.get("image_processor_type") or processor.get("feature_extractor_type") or "ViT"
    is_bit = name.startswith("Bit")
    filter = {number: name for name, number in _FILTERS.items()}.get(processor.get("resample", 3 if is_bit else 2))
    sides = processor.get("size", 224)
    if isinstance(sides, int):
        sides = {"shortest_edge": sides} if is_bit else {"height": sides}
    cropped = processor.get("crop_size", 224) if processor.get("do_center_crop", is_bit) else sides.get("height")
    resized, cropped = sides.get("shortest_edge") or sides.get("height"), _side(cropped)
    known = name.startswith(("ViT", "Bit")) and filter and processor.get("do_resize", True) and resized and _side(sides)
    if not known or cropped != size or resized < size:
        raise UnsupportedError(f"its processor ({name}) does not resize and crop images to the model's {size} pixels")
    saved = EvalCrop(**metadata["crop"]) if metadata else None
    fraction = saved.fraction if saved and (saved.size, saved.resized) == (size, resized) else size / resized
    if EvalCrop(size, fraction).resized < resized:
        fraction = math.nextafter(fraction, 0)
    return EvalCrop(size, fraction, str(filter), "shortest_edge" not in sides, saved.round_down if saved else True)


def _side(sides: dict[str, int] | int | None) -> int | None:
    """Returns the side of a square size, or None for any other shape."""
    if not isinstance(sides, dict):
        return sides
    lengths = set(filter(None, sides.values()))
    return lengths.pop() if len(lengths) == 1 else None
