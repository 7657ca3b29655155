"""Writing a model in one of PyTorch's layouts, and loading it back to check it."""

import contextlib
import importlib.util
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ocl.config.settings import NORM_EPSILON
from ocl.data.pixels import PICTURE
from ocl.encoders.card import MARK, model_card
from ocl.encoders.find import find_model
from ocl.encoders.layouts import LAYOUTS
from ocl.encoders.layouts.base import CONFIG, NOTE, Layout
from ocl.encoders.layouts.transformers import PROCESSOR
from ocl.encoders.load import Encoder, with_weights
from ocl.encoders.model import Model
from ocl.encoders.soap import as_file, with_soap
from ocl.encoders.tensors import import_torch
from ocl.errors import InputError, OclError, suggestion
from ocl.runs.console import log
from ocl.runs.files import read_json

_TOLERANCE = 1e-3  # of the largest feature: far above rounding, and far below any misplaced weight
_CARD = "README.md"


def export(
    encoder: str,
    to: str,
    out: Path,
    with_head: bool = False,
    overwrite: bool = False,
    image_size: int | None = None,
    soap: Path | None = None,
) -> dict[str, Any]:
    if to not in LAYOUTS:
        raise InputError(f"--to must be one of {', '.join(LAYOUTS)}, but is {to!r}.{suggestion(to, LAYOUTS)}")
    layout, out = LAYOUTS[to], out.expanduser().resolve()
    card = out / _CARD if layout.is_folder else out.with_name(f"{out.stem}.md")
    _check_place(layout, out, card, overwrite)
    model = find_model(encoder)
    if with_head and not model.classes:
        raise InputError(f"--with-head was given, but {encoder} has no classifier. `ocl finetune` trains one.")
    if with_head and soap:
        raise InputError(
            "--soap does not go with --with-head: the classifier expects the features that it learnt from."
        )
    model = with_soap(with_weights(model), soap).at_size(image_size)
    model = model if with_head else model.without_head()
    if to != "transformers" and model.shape.norm_epsilon != NORM_EPSILON:
        log.warning(
            "This layout cannot hold the model's LayerNorm epsilon (%g). Load it with the card's line, which sets it.",
            model.shape.norm_epsilon,
        )
    try:
        with _scratch_near(out) as scratch:
            folder = Path(scratch) / "export"
            folder.mkdir()
            draft = folder if layout.is_folder else folder / out.name
            layout.write(model, draft)
            if model.soap is not None:
                layout.soap_file(draft).write_bytes(as_file(model.soap, model))
            difference = _difference(model, layout, draft)
            (folder / card.name).write_text(model_card(model, layout, out), errors="backslashreplace")
            _put_in_place(folder, out, layout)
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    return {
        "out": str(out),
        "to": to,
        "card": str(card),
        "encoder": model.name,
        "step": model.step,
        "classes": len(model.classes),
        "soap": None if model.soap is None else str(layout.soap_file(out)),
        "max_difference": difference,
        "cost": model.cost,
    }


@contextlib.contextmanager
def _scratch_near(out: Path) -> Iterator[str]:
    """In the nearest folder that exists, so that a failure leaves no new one behind. SIGTERM removes it too."""
    with tempfile.TemporaryDirectory(prefix=".ocl-export-", dir=next(filter(Path.exists, out.parents))) as scratch:

        def leave(number: int, frame: object) -> None:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(128 + number)

        before = signal.signal(signal.SIGTERM, leave)
        try:
            yield scratch
        finally:
            signal.signal(signal.SIGTERM, before)


def _check_place(layout: Layout, out: Path, card: Path, overwrite: bool) -> None:
    """Even on request, only an earlier export is replaced."""
    if not layout.is_folder and (out.suffix.lower() not in (".pth", ".pt") or out.is_dir()):
        raise InputError(f"--to mae writes one file, so --out must end in .pth, but is {out}.")
    if layout.is_folder and out.is_file():
        raise InputError(f"--out must name a folder, but {out} is a file.")
    files = out, card, layout.soap_file(out)
    taken = any(out.glob("*")) if layout.is_folder else any(map(Path.exists, files))
    if not taken:
        return
    if layout.is_folder:
        config = read_json(out / CONFIG)
        if not (isinstance(config, dict) and NOTE in config):
            raise InputError(f"{out} holds something other than an export of ocl's. Choose a new or empty folder.")
    elif card.exists() and MARK.encode() not in card.read_bytes():
        raise InputError(f"The model card would replace {card}, which ocl did not write. Choose another --out.")
    if not overwrite:
        raise InputError(f"{next(filter(Path.exists, files))} already exists. Add --overwrite to replace it.")


def _put_in_place(draft: Path, out: Path, layout: Layout) -> None:
    """Other files in an earlier export's folder, such as a licence or .git, stay."""
    folder = out if layout.is_folder else out.parent
    if layout.is_folder and not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(folder)
        return
    folder.mkdir(parents=True, exist_ok=True)
    if layout.is_folder:
        (folder / PROCESSOR).unlink(missing_ok=True)
    layout.soap_file(out).unlink(missing_ok=True)
    for file in list(draft.iterdir()):
        shutil.move(file, folder / file.name)


def _difference(model: Model, layout: Layout, path: Path) -> float | None:
    """Runs the card's loading lines, and compares that model with ours on noise. None without the libraries."""
    if not all(importlib.util.find_spec(name) for name in ("torch", "torchvision", layout.needs)):
        log.info("Without PyTorch and %s here, the export is not loaded back.", layout.needs)
        return None
    torch, shape, pixels = import_torch("The check"), model.shape, model.pixels
    noise = np.random.default_rng(0).uniform(-1, 1, (2, shape.image_size, shape.image_size, shape.channels))
    values = (pixels.mean + noise * pixels.std).astype(np.float32)
    values = values.clip(0, 1) if pixels.kind == PICTURE else values
    ours = Encoder(model).run(values, model.pool)
    ours = ours @ model.head["kernel"] + model.head["bias"] if model.classes else ours
    normalised = ((values - pixels.mean) / pixels.std).astype(np.float32).transpose(0, 3, 1, 2)
    scope = {"torch": torch, "pixels": torch.from_numpy(normalised)}
    lines, output = layout.program(model, path)
    with torch.no_grad():
        exec("\n".join([*lines, f"theirs = {output}"]), scope)
    difference = float(np.abs(scope["theirs"].numpy() - ours).max() / np.abs(ours).max())
    if not difference <= _TOLERANCE:
        raise OclError(f"In {layout.needs}, the export's features differ from ocl's by {difference:.2g}: not written.")
    return difference
