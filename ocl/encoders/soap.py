"""A fitted SOAP projection, as a file that PyTorch loads as one linear layer."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from ocl.encoders.model import Model
from ocl.errors import InputError

FORMAT_VERSION = 1


def as_file(matrix: Float[np.ndarray, "width width"], model: Model) -> bytes:
    """The state dict of `torch.nn.Linear(width, width, bias=False)`."""
    metadata = {"format": "pt", "ocl_soap": str(FORMAT_VERSION), "encoder": _digest(model)}
    return safetensors.numpy.save({"weight": np.ascontiguousarray(matrix, np.float32)}, metadata=metadata)


def with_soap(model: Model, path: Path | None) -> Model:
    """The model with its features projected. The file must have been fitted to these weights, in any layout."""
    if path is None:
        return model
    try:
        with safetensors.safe_open(path.expanduser(), "numpy") as file:
            note = file.metadata() or {}
            version, matrix = int(note["ocl_soap"]), file.get_tensor("weight")
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        raise InputError(f"--soap must name a file that `ocl analyze soap` wrote, but {path} is none.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer ocl. Upgrade to open it.")
    if note.get("encoder") != _digest(model):
        raise InputError(
            f"{path} was fitted to other weights than those of {model.name}. Name that encoder, with its @STEP if it "
            "has trained on since, or run `ocl analyze soap` on this one."
        )
    return dataclasses.replace(model, soap=matrix)


def _digest(model: Model) -> str:
    names = f"blocks.{model.shape.depth - 1}.fc2.kernel", "norm.scale", "norm.bias"
    return hashlib.sha256(b"".join(np.asarray(model.weights[name], "<f4").tobytes() for name in names)).hexdigest()[:16]
