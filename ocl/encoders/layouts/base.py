"""What a layout does, and the note that ocl adds to each for what the layout cannot say."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ocl import __version__
from ocl.data.pixels import PICTURE, PixelFormat
from ocl.encoders.model import Model
from ocl.encoders.names import UnsupportedError

NOTE = "ocl"
FORMAT_VERSION = 1
CONFIG = "config.json"
_HISTORY = ("step", "cost", "trained_on", "norm_of_mean")


class Layout(abc.ABC):
    is_folder: ClassVar[bool] = True
    needs: ClassVar[str]  # the library that loads it

    @abc.abstractmethod
    def write(self, model: Model, path: Path) -> None: ...

    def check(self, config: dict[str, Any]) -> None:  # noqa: B027
        """Raises `UnsupportedError` for what a folder's config.json alone rules out."""

    @abc.abstractmethod
    def read(self, path: Path, heads: int | None) -> Model:
        """`heads` counts only where the files do not say. Raises `UnsupportedError`."""

    @abc.abstractmethod
    def loading_lines(self, model: Model, path: Path) -> list[str]:
        """Python that makes `model`, and for pictures `transform`, from a Pillow image to a batch of one."""

    @abc.abstractmethod
    def output(self, model: Model) -> str:
        """A Python expression for the features, or a classifier's logits, of the batch `pixels`."""

    def soap_file(self, path: Path) -> Path:
        return path / "soap.safetensors" if self.is_folder else path.with_name(f"{path.stem}.soap.safetensors")

    def program(self, model: Model, path: Path) -> tuple[list[str], str]:
        """The loading lines and the output, with any SOAP projection as a layer after the model."""
        lines, output, width = self.loading_lines(model, path), self.output(model), model.shape.width
        if model.soap is None:
            return lines, output
        layer = [
            "import safetensors.torch",
            f"soap = torch.nn.Linear({width}, {width}, bias=False)",
            f"soap.load_state_dict(safetensors.torch.load_file({str(self.soap_file(path))!r}))",
        ]
        return [*lines, *layer], f"soap({output})"


def note_on(model: Model) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "heads": model.shape.heads,
        "norm_epsilon": model.shape.norm_epsilon,
        "positions": model.shape.positions,
        "pixels": dataclasses.asdict(model.pixels),
        "crop": dataclasses.asdict(model.crop),
        **{name: getattr(model, name) for name in _HISTORY},
    }


def history(note: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Model` that only a note can give."""
    return {name: note[name] for name in _HISTORY if name in note}


def read_note(holder: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for a model that ocl did not write."""
    note = holder.get(NOTE) or {}
    if note.get("format_version", 0) > FORMAT_VERSION:
        raise UnsupportedError(f"it has export format {note['format_version']}, from a newer ocl")
    return note


def pixel_format(note: Mapping[str, Any], mean: Sequence[float], std: Sequence[float], channels: int) -> PixelFormat:
    noted = note.get("pixels", {})
    kind = noted.get("kind", PICTURE)
    if any(len(values) not in (1, channels) for values in (mean, std)) or (kind == PICTURE and channels not in (1, 3)):
        raise UnsupportedError(f"it takes {channels} channels, and does not say how their values are scaled")
    mean, std = (tuple(map(float, values)) * (channels // len(values)) for values in (mean, std))
    return PixelFormat(kind, mean, std, noted.get("nodata"), noted.get("white"))
