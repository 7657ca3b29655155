"""Converts between ocl's weights and timm's tensors. The other layouts build on timm's names."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ocl.config.settings import NORM_EPSILON
from ocl.encoders.model import Arrays, Model
from ocl.errors import InputError
from ocl.model.config import MLP_RATIO, ViTConfig
from ocl.model.positions import sincos_positions

# Each layer's name in ocl and in timm, and its output and input sizes in multiples of the width. A norm has no input.
_BLOCK = (
    ("norm1", "norm1", 1, None),
    ("qkv", "attn.qkv", 3, 1),
    ("proj", "attn.proj", 1, 1),
    ("norm2", "norm2", 1, None),
    ("fc1", "mlp.fc1", MLP_RATIO, 1),
    ("fc2", "mlp.fc2", 1, MLP_RATIO),
)
_UNSUPPORTED = {
    r"\.(ls|gamma_|lambda_)\d": "LayerScale",
    r"reg_token|register": "register tokens",
    r"dist(illation)?_token": "a distillation token",
    r"norm_pre": "a norm before its first block",
    r"\.[qk]_norm": "norms on queries and keys",
    r"rel(ative)?_pos": "relative positions",
    r"attn_pool": "attention pooling",
    r"pre_logits": "a hidden layer in its head",
}

_Row = tuple[str, str, tuple[int, ...]]


class UnsupportedError(InputError):
    """The model is not one that ocl computes exactly. The message is a clause, such as "it has LayerScale"."""


def _tensor_table(config: ViTConfig, pool: str) -> Iterator[_Row]:
    """Yields ocl's name, timm's name and timm's shape for each tensor of the encoder."""
    width, patch = config.width, config.patch_size
    yield "cls_token", "cls_token", (1, 1, width)
    yield "positions", "pos_embed", (1, config.grid**2 + 1, width)
    layers: list[_Row] = [("patch_embed", "patch_embed.proj", (width, config.channels, patch, patch))]
    for number in range(config.depth):
        for ours, theirs, outputs, inputs in _BLOCK:
            size: tuple[int, ...] = (outputs * width, inputs * width) if inputs else (width,)
            layers.append((f"blocks.{number}.{ours}", f"blocks.{number}.{theirs}", size))
    for ours, theirs, size in [*layers, ("norm", "fc_norm" if pool == "mean" else "norm", (width,))]:
        yield f"{ours}.{'kernel' if len(size) > 1 else 'scale'}", f"{theirs}.weight", size
        yield f"{ours}.bias", f"{theirs}.bias", size[:1]


def to_timm(model: Model) -> Arrays:
    """Returns the model's tensors under timm's names. They are contiguous, which safetensors needs."""
    weights, tensors = model.weights | {"positions": model.table}, {}
    for ours, theirs, size in _tensor_table(model.shape, model.pool):
        weight = weights[ours]
        if len(size) == 4:  # ocl flattens a patch in the order (row, column, channel).
            weight = weight.reshape(size[2], size[3], size[1], size[0]).transpose(3, 2, 0, 1)
        tensors[theirs] = weight.T if len(size) == 2 else weight.reshape(size)
    if model.classes:
        tensors |= {"head.weight": model.head["kernel"].T, "head.bias": model.head["bias"]}
    return {name: np.array(tensor, np.float32, order="C") for name, tensor in tensors.items()}


def width_of(tensors: Arrays) -> int:
    """Returns the width of the ViT that has these timm tensors."""
    if tensors.get("patch_embed.proj.weight", np.zeros(0)).ndim != 4:
        found = ", ".join(list(tensors)[:3]) or "none"
        raise UnsupportedError(f"it has no ViT's patch embedding, and its first tensors are: {found}")
    return len(tensors["patch_embed.proj.weight"])


def from_timm(tensors: Arrays, heads: int, metadata: Mapping[str, Any]) -> tuple[ViTConfig, str, Arrays, Arrays]:
    """Returns the ViT's sizes, its pooling, the encoder's weights and the head's weights.

    `metadata` may give the `norm_epsilon`, and may say that the `positions` are learned. Raises `UnsupportedError` if
    any tensor is missing, or has no place in a plain ViT.
    """
    tensors = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
    config = _config_of(tensors, heads, metadata.get("norm_epsilon", NORM_EPSILON))
    pool = "mean" if "fc_norm.weight" in tensors else "cls"
    table = list(_tensor_table(config, pool))
    _check_known(sorted(set(tensors) - {theirs for _, theirs, _ in table} - {"head.weight", "head.bias"}))
    if tensors["pos_embed"].shape[1] == config.grid**2:  # Some models give CLS no position.
        tensors["pos_embed"] = np.pad(tensors["pos_embed"], ((0, 0), (1, 0), (0, 0)))
    weights = {}
    for ours, theirs, size in table:
        tensor = tensors.get(theirs, np.zeros(size, np.float32) if theirs.endswith("qkv.bias") else None)
        if tensor is None:
            raise UnsupportedError(f"it lacks {theirs}")
        if tensor.shape != size:
            rule = f", as the MLP is {MLP_RATIO} times the width" if ".mlp." in theirs else ""
            raise UnsupportedError(f"its {theirs} is {list(tensor.shape)} where ocl has {list(size)}{rule}")
        if not np.isfinite(tensor).all():
            raise UnsupportedError(f"its {theirs} is not finite")
        if len(size) == 4:
            tensor = tensor.transpose(0, 2, 3, 1).reshape(size[0], -1)
        weights[ours] = np.ascontiguousarray(tensor.T) if ours.endswith("kernel") else tensor
    weights["cls_token"], weights["positions"] = weights["cls_token"][0, 0], weights["positions"][0]
    fixed, learned = sincos_positions(config.grid, config.width), metadata.get("positions") == "learned"
    if not learned and config.width % 4 == 0 and np.allclose(weights["positions"], fixed, rtol=0, atol=2e-6):
        config = dataclasses.replace(config, positions="sincos")
        del weights["positions"]
    return config, pool, weights, _head(tensors, config.width)


def class_names(head: Arrays, names: Sequence[str] | None) -> tuple[str, ...]:
    """Returns a distinct name for each class of the head.

    A class without a name is called by its number. A repeated name, such as ImageNet's `crane`, gets its number added.
    """
    count = len(head.get("bias", ()))
    given = list(map(str, names if names and len(names) == count else range(count)))
    first = {name: number for number, name in reversed(list(enumerate(given)))}
    return tuple(name if first[name] == number else f"{name} ({number})" for number, name in enumerate(given))


def _config_of(tensors: Arrays, heads: int, norm_epsilon: float) -> ViTConfig:
    width = width_of(tensors)
    _, channels, patch, _ = tensors["patch_embed.proj.weight"].shape
    if "cls_token" not in tensors or tensors.get("pos_embed", np.zeros(0)).ndim != 3:
        raise UnsupportedError("it lacks a CLS token or a table of positions")
    _check_known([name for name in tensors if any(re.search(pattern, name) for pattern in _UNSUPPORTED)])
    rows = tensors["pos_embed"].shape[1]
    grid = math.isqrt(rows)
    if rows - grid**2 > 1 or not grid:
        raise UnsupportedError(f"its {rows} positions are not those of a square image")
    if heads < 1 or width % heads:
        raise UnsupportedError(f"{heads} heads do not divide its width of {width}")
    depth = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    return ViTConfig(grid * patch, patch, channels, width, max(depth, 1), heads, norm_epsilon, "learned")


def _check_known(unknown: list[str]) -> None:
    if unknown:
        part = next((words for pattern, words in _UNSUPPORTED.items() if re.search(pattern, unknown[0])), None)
        raise UnsupportedError(f"it has {part or 'a weight that has no place in a plain ViT'} ({unknown[0]})")


def _head(tensors: Arrays, width: int) -> Arrays:
    if "head.weight" not in tensors:
        return {}
    kernel = tensors["head.weight"].T
    if kernel.ndim != 2 or len(kernel) != width:
        raise UnsupportedError(f"its head is {list(kernel.T.shape)}, which does not fit a width of {width}")
    return {"kernel": kernel, "bias": tensors.get("head.bias", np.zeros(kernel.shape[1], np.float32))}
