"""A picture of the first training images, each beside what the objective makes of it."""

from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from PIL import Image, ImageDraw, ImageFont

from ocl.config.settings import MAE, Settings
from ocl.config.validate import differences
from ocl.data.dataset import Dataset
from ocl.data.display import Pictures, only, viewable
from ocl.data.loader import load_rows
from ocl.data.pixels import PixelFormat
from ocl.errors import InputError
from ocl.model.backbone import Backbone, Images, Weights
from ocl.model.patches import patchify, unit_scale, unpatchify
from ocl.objectives.augment import view_images
from ocl.objectives.mae import MaskedAutoencoder
from ocl.objectives.ocl import OccludedContrast
from ocl.objectives.views import example_keys
from ocl.runs.console import log
from ocl.runs.folder import find_checkpoint

_TILE, _GAP, _TITLE = 160, 6, 24
_ACROSS = 2
_OF_THE_WEIGHTS = ("model.width", "model.depth", "model.heads", "model.patch_size", "data.image_size", "data.channels")
_FOLLOWED = ("model.norm_epsilon", "model.positions", "data.mean", "data.std")


def preview(settings: Settings, out: Path, count: int, run: str | None = None) -> int:
    """Draws what the run's first step gets, and returns how many images it drew. `run` has MAE's weights."""
    if out.suffix.lower() != ".png":
        raise InputError(f"--out must name a .png file, but is {out}.")
    if settings.supervised:
        raise InputError(f"objective.name={settings.objective.name} sees whole images, so there are no views to draw.")
    if run and settings.objective.name != MAE:
        raise InputError("--workdir gives the weights for reconstructions, which only objective.name=mae has.")
    dataset = Dataset.open(settings)
    batch = min(settings.train.batch_size, len(dataset.train))
    settings = dataset.settings.replace({"train.batch_size": batch, "model.dtype": "float32", "model.attention": "xla"})
    count = min(count, batch)
    images = jax.device_put(load_rows(dataset.train, settings, step=0, rows=range(count)).images)
    keys = example_keys(settings.seed, 0, np.arange(count))
    panels = (
        _reconstructions(settings, images, keys, run)
        if settings.objective.name == MAE
        else _views(settings, images, keys)
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        _sheet({"image": _viewable(unit_scale(images), settings), **panels}, settings.data.image_size).save(out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    return count


def _views(settings: Settings, images: Images, keys: PRNGKeyArray) -> dict[str, Pictures]:
    views = OccludedContrast(settings, Backbone.of(settings)).views(keys)
    pictures = jax.jit(view_images, static_argnums=2)(images, keys, settings)
    return {
        f"view {name}: {settings.view_patches} of {settings.patches} patches": _only(
            pictures[:, n], views[:, n], settings
        )
        for n, name in enumerate("AB")
    }


def _reconstructions(settings: Settings, images: Images, keys: PRNGKeyArray, run: str | None) -> dict[str, Pictures]:
    title, params = "untrained reconstruction", None
    if run:
        settings, params, step = _trained(settings, run)
        title = f"reconstruction, step {step:,}"
    else:
        log.warning("The reconstructions are an untrained model's. --workdir names a run to take the weights from.")
    objective, size = MaskedAutoencoder(settings, Backbone.of(settings)), settings.model.patch_size
    order, plain = objective.order(keys), unit_scale(images)
    predicted = jax.jit(objective.reconstruct)(params or objective.initial_params(), images, order)
    visible, hidden = np.split(np.asarray(order), [settings.view_patches], axis=1)
    filled = patchify(plain, size).at[np.arange(len(images))[:, None], hidden].set(predicted)
    return {
        f"visible: {settings.view_patches} of {settings.patches} patches": _only(plain, visible, settings),
        title: _viewable(unpatchify(filled, size), settings),
    }


def _trained(settings: Settings, name: str) -> tuple[Settings, Weights, int]:
    """The weights of a run of the same model, with the settings that they go with. The data and the mask may differ."""
    from ocl.train.storage import read_params

    run, record, step = find_checkpoint(name)
    theirs = record.settings.flat()
    keys = ["objective.name", *_OF_THE_WEIGHTS, *(key for key in theirs if key.startswith("objective.decoder_"))]
    if changes := differences(settings.replace({key: theirs[key] for key in keys}), settings):
        raise InputError(f"The run in {run} has another model: {'; '.join(changes)}. Give the settings that it had.")
    return settings.replace({key: theirs[key] for key in _FOLLOWED}), read_params(run.checkpoints.state(step)), step


def _sheet(panels: dict[str, Pictures], side: int) -> Image.Image:
    count, tile = len(panels["image"]), side * -(-_TILE // side)
    pitch, across = tile + _GAP, min(_ACROSS, count)
    group = len(panels) * pitch + 3 * _GAP
    sheet = Image.new("RGB", (across * group - 2 * _GAP, _TITLE + -(-count // across) * pitch), "white")
    draw = ImageDraw.Draw(sheet)
    for place, (title, pictures) in enumerate(panels.items()):
        for number, picture in enumerate(pictures):
            row, column = divmod(number, across)
            left = _GAP + column * group + place * pitch
            shown = Image.fromarray(picture).resize((tile, tile), Image.Resampling.NEAREST)
            sheet.paste(shown, (left, _TITLE + row * pitch))
            if row == 0:
                draw.text((left, 4), title, "black", ImageFont.load_default(12))
    return sheet


def _viewable(images: Float[jax.Array, "images size size channels"], settings: Settings) -> Pictures:
    return viewable(np.asarray(images), PixelFormat.of(settings.data))


def _only(
    images: Float[jax.Array, "images size size channels"],
    patches: Int[jax.Array | np.ndarray, "images patches"],
    settings: Settings,
) -> Pictures:
    return only(_viewable(images, settings), np.asarray(patches), settings.model.patch_size)
