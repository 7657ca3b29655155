"""The file of a fitted SOAP projection. PyTorch loads the file as one linear layer."""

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
    """Returns a safetensors file with the state dict of `torch.nn.Linear(width, width, bias=False)`."""
    metadata = {"format": "pt", "ocl_soap": str(FORMAT_VERSION), "encoder": _digest(model)}
    return safetensors.numpy.save({"weight": np.ascontiguousarray(matrix, np.float32)}, metadata=metadata)


def with_soap(model: Model, path: Path | None) -> Model:
    """Returns the model with the projection in `path`, which must have been fitted to the same weights."""
    if path is None:
        return model
    try:
        with safetensors.safe_open(path.expanduser(), "numpy") as file:
            metadata = file.metadata() or {}
            version, matrix = int(metadata["ocl_soap"]), file.get_tensor("weight")
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        raise InputError(f"--soap must name a file that `ocl analyze soap` wrote, and {path} is not.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer ocl. Upgrade to open it.")
    if metadata.get("encoder") != _digest(model):
        raise InputError(
            f"{path} was fitted to other weights than those of {model.name}. Name that encoder, with its @STEP if it "
            "has trained on since, or run `ocl analyze soap` on this one."
        )
    return dataclasses.replace(model, soap=matrix)


def _digest(model: Model) -> str:
    """Identifies a model by weights that every layout stores unchanged."""
    names = f"blocks.{model.shape.depth - 1}.fc2.kernel", "norm.scale", "norm.bias"
    return hashlib.sha256(b"".join(np.asarray(model.weights[name], "<f4").tobytes() for name in names)).hexdigest()[:16]
