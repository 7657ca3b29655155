"""A picture of the first training images, each beside its two views."""

from pathlib import Path

import numpy as np
from jaxtyping import Int, Shaped, UInt8
from PIL import Image, ImageDraw, ImageFont

from ocl.config.settings import Settings
from ocl.data.dataset import Dataset
from ocl.data.loader import load_rows
from ocl.data.pixels import PICTURE, PixelFormat
from ocl.errors import InputError
from ocl.objectives.views import example_keys, split_views

_TILE, _GAP, _TITLE = 160, 6, 24
_ACROSS = 2
_HIDDEN = (70, 90, 140)  # not a grey, so that hidden patches stand out in grey images too


def preview(settings: Settings, out: Path, count: int) -> int:
    """Draws the crops and views that the run's first step gets, and returns how many it drew."""
    if out.suffix.lower() != ".png":
        raise InputError(f"--out must name a .png file, but is {out}.")
    dataset = Dataset.open(settings)
    batch = min(settings.train.batch_size, len(dataset.train))
    settings, count = dataset.settings.replace({"train.batch_size": batch}), min(count, batch)
    images = _viewable(
        load_rows(dataset.train, settings, step=0, rows=range(count)).images, PixelFormat.of(settings.data)
    )
    views = split_views(example_keys(settings.seed, 0, np.arange(count)), settings.patches, settings.view_patches)

    side = settings.data.image_size
    tile = side * (_TILE // side) or side
    pitch, across = tile + _GAP, min(_ACROSS, count)
    group = 3 * pitch + 3 * _GAP
    sheet = Image.new("RGB", (across * group - 2 * _GAP, _TITLE + -(-count // across) * pitch), "white")
    draw = ImageDraw.Draw(sheet)
    for number, (image, pair) in enumerate(zip(images, np.asarray(views), strict=True)):
        row, column = divmod(number, across)
        panels = {"image": np.arange(settings.patches), "view A": pair[0], "view B": pair[1]}
        for place, (title, patches) in enumerate(panels.items()):
            left = _GAP + column * group + place * pitch
            shown = Image.fromarray(_only(image, patches, settings.model.patch_size))
            sheet.paste(shown.resize((tile, tile), Image.Resampling.NEAREST), (left, _TITLE + row * pitch))
            if row == 0:
                draw.text((left, 4), f"{title}: {len(patches)} patches", "black", ImageFont.load_default(13))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    return count


def _viewable(images: Shaped[np.ndarray, "batch size size channels"], pixels: PixelFormat) -> np.ndarray:
    """Bands in false colour: the first, the middle and the last, each stretched over five deviations."""
    if pixels.kind == PICTURE:
        return images
    shown = np.linspace(0, pixels.channels - 1, 3).round().astype(int)
    return (255 * (0.5 + (images - pixels.mean) / pixels.std / 5)[..., shown].clip(0, 1)).astype(np.uint8)


def _only(
    image: UInt8[np.ndarray, "size size channels"], patches: Int[np.ndarray, " patches"], patch_size: int
) -> UInt8[np.ndarray, "size size 3"]:
    grid = len(image) // patch_size
    visible = np.isin(np.arange(grid * grid), patches).reshape(grid, grid, 1)
    return np.where(visible.repeat(patch_size, 0).repeat(patch_size, 1), image, np.array(_HIDDEN, np.uint8))
