"""The table between ocl's weights and timm's tensors, which every other layout builds on."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ocl.encoders.model import Arrays, Model
from ocl.errors import InputError
from ocl.model.positions import sincos_positions
from ocl.model.shape import MLP_RATIO, ViTShape

# Ours, timm's, and the widths of its output and its input. A norm has no input size.
_BLOCK = (
    ("norm1", "norm1", 1, None),
    ("qkv", "attn.qkv", 3, 1),
    ("proj", "attn.proj", 1, 1),
    ("norm2", "norm2", 1, None),
    ("fc1", "mlp.fc1", MLP_RATIO, 1),
    ("fc2", "mlp.fc2", 1, MLP_RATIO),
)
_FOREIGN = {
    r"\.(ls|gamma_|lambda_)\d": "LayerScale",
    r"reg_token|register": "register tokens",
    r"dist(illation)?_token": "a distillation token",
    r"norm_pre": "a norm before its first block",
    r"\.[qk]_norm": "norms on queries and keys",
    r"rel(ative)?_pos": "relative positions",
    r"attn_pool": "attention pooling",
    r"pre_logits": "a hidden layer in its head",
}


class UnsupportedError(InputError):
    """The model is not one that ocl computes exactly. The message is a clause, such as "it has LayerScale"."""


def _table(shape: ViTShape, pool: str) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Our name, timm's name and timm's shape, for each tensor of the encoder."""
    width, patch = shape.width, shape.patch_size
    yield "cls_token", "cls_token", (1, 1, width)
    yield "positions", "pos_embed", (1, shape.grid**2 + 1, width)
    layers: list[tuple[str, str, tuple[int, ...]]] = [
        ("patch_embed", "patch_embed.proj", (width, shape.channels, patch, patch))
    ]
    for number in range(shape.depth):
        for ours, theirs, outputs, inputs in _BLOCK:
            size: tuple[int, ...] = (outputs * width, inputs * width) if inputs else (width,)
            layers.append((f"blocks.{number}.{ours}", f"blocks.{number}.{theirs}", size))
    for ours, theirs, size in [*layers, ("norm", "fc_norm" if pool == "mean" else "norm", (width,))]:
        yield f"{ours}.{'kernel' if len(size) > 1 else 'scale'}", f"{theirs}.weight", size
        yield f"{ours}.bias", f"{theirs}.bias", size[:1]


def to_timm(model: Model) -> Arrays:
    """Contiguous tensors: safetensors writes an array's memory as it lies."""
    weights, tensors = model.weights | {"positions": model.table}, {}
    for ours, theirs, size in _table(model.shape, model.pool):
        weight = weights[ours]
        if len(size) == 4:  # a row of ours is a patch's (row, column, channel)
            weight = weight.reshape(size[2], size[3], size[1], size[0]).transpose(3, 2, 0, 1)
        tensors[theirs] = weight.T if len(size) == 2 else weight.reshape(size)
    if model.classes:
        tensors |= {"head.weight": model.head["kernel"].T, "head.bias": model.head["bias"]}
    return {name: np.array(tensor, np.float32, order="C") for name, tensor in tensors.items()}


def width_of(tensors: Arrays) -> int:
    if tensors.get("patch_embed.proj.weight", np.zeros(0)).ndim != 4:
        found = ", ".join(list(tensors)[:3]) or "none"
        raise UnsupportedError(f"it has no ViT's patch embedding, and its first tensors are: {found}")
    return len(tensors["patch_embed.proj.weight"])


def from_timm(
    tensors: Arrays, heads: int, norm_epsilon: float, learned: bool = False
) -> tuple[ViTShape, str, Arrays, Arrays]:
    """The shape, the pooling, the encoder's weights and any head's. Every tensor must have its place."""
    tensors = {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}
    shape, pool = _shape_of(tensors, heads, norm_epsilon), "mean" if "fc_norm.weight" in tensors else "cls"
    table = list(_table(shape, pool))
    _check_known(sorted(set(tensors) - {theirs for _, theirs, _ in table} - {"head.weight", "head.bias"}))
    if tensors["pos_embed"].shape[1] == shape.grid**2:  # some models give CLS no position
        tensors["pos_embed"] = np.pad(tensors["pos_embed"], ((0, 0), (1, 0), (0, 0)))
    weights = {}
    for ours, theirs, size in table:
        tensor = tensors.get(theirs, np.zeros(size, np.float32) if theirs.endswith("qkv.bias") else None)
        if tensor is None:
            raise UnsupportedError(f"it lacks {theirs}")
        if tensor.shape != size:
            rule = f", as the MLP is {MLP_RATIO} times the width" * (".mlp." in theirs)
            raise UnsupportedError(f"its {theirs} is {list(tensor.shape)} where ocl has {list(size)}{rule}")
        if not np.isfinite(tensor).all():
            raise UnsupportedError(f"its {theirs} is not finite")
        if len(size) == 4:
            tensor = tensor.transpose(0, 2, 3, 1).reshape(size[0], -1)
        weights[ours] = np.ascontiguousarray(tensor.T) if ours.endswith("kernel") else tensor
    weights["cls_token"], weights["positions"] = weights["cls_token"][0, 0], weights["positions"][0]
    fixed = sincos_positions(shape.grid, shape.width)
    if not learned and shape.width % 4 == 0 and np.allclose(weights["positions"], fixed, rtol=0, atol=2e-6):
        shape = dataclasses.replace(shape, positions="sincos")
        del weights["positions"]
    return shape, pool, weights, _head(tensors, shape.width)


def class_names(head: Arrays, names: Sequence[str] | None) -> tuple[str, ...]:
    """Classes that a file does not name go by their numbers. ImageNet has two that are named crane."""
    count = len(head.get("bias", ()))
    given = list(map(str, names if names and len(names) == count else range(count)))
    first = {name: number for number, name in reversed(list(enumerate(given)))}
    return tuple(name if first[name] == number else f"{name} ({number})" for number, name in enumerate(given))


def _shape_of(tensors: Arrays, heads: int, norm_epsilon: float) -> ViTShape:
    width = width_of(tensors)
    _, channels, patch, _ = tensors["patch_embed.proj.weight"].shape
    if "cls_token" not in tensors or tensors.get("pos_embed", np.zeros(0)).ndim != 3:
        raise UnsupportedError("it lacks a CLS token or a table of positions")
    _check_known([name for name in tensors if any(re.search(pattern, name) for pattern in _FOREIGN)])
    rows = tensors["pos_embed"].shape[1]
    grid = math.isqrt(rows)
    if rows - grid**2 > 1 or not grid:
        raise UnsupportedError(f"its {rows} positions are not those of a square image")
    if heads < 1 or width % heads:
        raise UnsupportedError(f"{heads} heads do not divide its width of {width}")
    depth = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    return ViTShape(grid * patch, patch, channels, width, max(depth, 1), heads, norm_epsilon, "learned")


def _check_known(unknown: list[str]) -> None:
    if unknown:
        part = next((words for pattern, words in _FOREIGN.items() if re.search(pattern, unknown[0])), None)
        raise UnsupportedError(f"it has {part or 'a weight that has no place in a plain ViT'} ({unknown[0]})")


def _head(tensors: Arrays, width: int) -> Arrays:
    if "head.weight" not in tensors:
        return {}
    kernel = tensors["head.weight"].T
    if kernel.ndim != 2 or len(kernel) != width:
        raise UnsupportedError(f"its head is {list(kernel.T.shape)}, which does not fit a width of {width}")
    return {"kernel": kernel, "bias": tensors.get("head.bias", np.zeros(kernel.shape[1], np.float32))}
