"""From an ENCODER argument to its model, without JAX."""

import dataclasses
import os
from pathlib import Path

from ocl.encoders import hub
from ocl.encoders.layouts import LAYOUTS
from ocl.encoders.layouts.base import CONFIG, Layout
from ocl.encoders.layouts.timm import Timm
from ocl.encoders.layouts.transformers import Transformers
from ocl.encoders.model import Model
from ocl.encoders.names import UnsupportedError
from ocl.encoders.tensors import SAFETENSORS
from ocl.errors import InputError
from ocl.runs.files import read_json
from ocl.runs.folder import Parent, RunFolder, find_checkpoint, split_checkpoint_name

_HEADS = "@heads="
_KINDS = "a run folder, DIR@STEP, an export, a .pth or .safetensors file, or hf:OWNER/NAME"


def find_model(encoder: str | os.PathLike[str], heads: int | None = None) -> Model:
    """A run's model comes without its weights. `heads` is for a file that does not say how many it has."""
    name = str(encoder)
    try:
        if name.startswith(hub.PREFIX):
            folder, pinned = hub.download(name, _folder_layout)
            return _read(folder, pinned, None)
        before, marked, count = name.rpartition(_HEADS)
        if marked and count.isdecimal():
            name, heads = before, int(count)
        if "://" in name or not Path(split_checkpoint_name(name)[0]).expanduser().exists():
            raise InputError(f"The encoder {name} does not exist. Give {_KINDS}.")
        path = Path(name).expanduser().absolute()
        if path.name == SAFETENSORS and (path.parent / CONFIG).is_file():
            path = path.parent
        if path.is_file() or _folder_layout(path):
            return _read(path, str(path.resolve()), heads)
        if path.is_dir() and not RunFolder(path).is_run():
            raise InputError(f"{name} is neither a run folder nor an export. Give {_KINDS}.")
        return Model.of_run(*find_checkpoint(name))
    except UnsupportedError as error:
        raise InputError(f"ocl cannot represent {encoder} exactly: {error}.") from None


def name_of(parent: Parent) -> str:
    """The ENCODER argument for what a run started from."""
    is_run = not parent.path.startswith(hub.PREFIX) and RunFolder(parent.path).is_run()
    return f"{parent.path}@{parent.step}" if is_run else parent.path


def _folder_layout(folder: Path) -> Layout | None:
    config = read_json(folder / CONFIG)
    for key, layout in (("architecture", Timm()), ("model_type", Transformers())):
        if isinstance(config, dict) and isinstance(config.get(key), str):
            layout.check(config)
            return layout
    return None


def _read(path: Path, name: str, heads: int | None) -> Model:
    layout = LAYOUTS["mae"] if path.is_file() else _folder_layout(path)
    if layout is None:
        raise UnsupportedError(f"its {CONFIG} is neither timm's nor transformers'")
    try:
        return dataclasses.replace(layout.read(path, heads), name=name)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The settings in {name} are incomplete or mistyped ({error!r}).") from error
