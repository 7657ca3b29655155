"""An export's model card."""

import re
from pathlib import Path
from typing import Any

from ocl import __version__
from ocl.config.settings import SPECS
from ocl.data.pixels import PICTURE
from ocl.encoders.layouts.base import Layout
from ocl.encoders.model import Model
from ocl.runs import scores
from ocl.runs.console import cost_in_words, counted
from ocl.runs.files import read_rows
from ocl.runs.folder import Record
from ocl.runs.ledger import read as read_ledger

MARK = "Exported by ocl"
_NORM_OF_MEAN = (
    "This encoder was fine-tuned on the mean of the patches, taken before the last norm, and its CLS was not trained. "
    "For the features that its classifier read, apply that norm to the mean of the last block's patches."
)
_SOAP = (
    "`soap` is one linear layer that takes positional components out. It applies to any token after the last norm. "
    "ocl's own commands apply it only when its file is given to `--soap`."
)
_PROTOCOLS = {"knn": "kNN", "linear": "linear probe", "segment": "patch kNN", "classifier": "its own head"}


def model_card(model: Model, layout: Layout, path: Path) -> str:
    shape, record = model.shape, model.run.record() if model.run else None
    kind = f"classifier of {len(model.classes):,} classes" if model.classes else "encoder"
    task = "image-classification" if model.classes else "image-feature-extraction"
    parts = [
        f"---\nlibrary_name: {layout.needs}\npipeline_tag: {task}\ntags: [ocl, vit]\n---",
        f"# ViT {kind}",
        f"{MARK} {__version__}. Width {shape.width}, depth {shape.depth}, {counted(shape.heads, 'head')} and "
        f"{shape.parameters:,} parameters. It takes {shape.image_size} px images ({model.pixels}) in patches of "
        f"{shape.patch_size}.",
        "## Loading",
        "These lines need neither JAX nor ocl. Change the path if the export has moved.",
        _fenced("\n".join(usage_lines(model, layout, path))),
        *[_NORM_OF_MEAN] * model.norm_of_mean,
        *[_SOAP] * (model.soap is not None),
        "## Training",
        _training(model, record),
        "## Cost",
        f"{cost_in_words(model.cost)}, with any ocl run that it started from." if model.cost else "Unknown.",
        "## Scores",
        _scores(model),
    ]
    if record:
        listed = [(key, value) for key, value in record.settings.used().items() if SPECS[key].kind != "free"]
        rows = [(_code(key), _code(_short(value) if key == "init" else value)) for key, value in listed]
        parts += ["## Recipe", _table(("Setting", "Value"), rows)]
    return "\n\n".join(parts) + "\n"


def usage_lines(model: Model, layout: Layout, path: Path) -> list[str]:
    """From an image file to features."""
    pixels, crop = model.pixels, model.crop
    (library, *loading), output = layout.program(model, path)
    if pixels.kind == PICTURE:
        imports = ["import torch", library, "from PIL import Image, ImageOps"]
        mode = "L" if pixels.channels == 1 else "RGB"
        reading = [
            f"# An 8-bit picture. Scale a deeper one so that {pixels.white or 65535:g} is white.",
            "image = ImageOps.exif_transpose(Image.open('image.jpg')).convert('RGBA')",
            f"image = Image.alpha_composite(Image.new('RGBA', image.size, 'white'), image).convert({mode!r})",
            "pixels = transform(image)",
        ]
    else:
        imports = ["import tifffile", "import torch", library, "from torchvision import transforms"]
        marker = "" if pixels.nodata is None else f" & (tile != {pixels.nodata!r})"
        mode = f"transforms.InterpolationMode.{crop.filter.upper()}"
        reading = [
            f"mean = torch.tensor({list(pixels.mean)})[:, None, None]",
            f"std = torch.tensor({list(pixels.std)})[:, None, None]",
            "with tifffile.TiffFile('tile.tif') as file:  # or any other array of raw values",
            "    tile = torch.from_numpy(file.asarray().astype('float32'))",
            "    nodata = float(file.pages.first.tags.valueof('GDAL_NODATA', 'nan'))",
            "tile = tile[None] if tile.ndim == 2 else tile.movedim(-1, 0) if tile.shape[-1] == len(mean) else tile",
            f"tile = torch.where((tile.abs() <= 1e30) & (tile != nodata){marker}, tile, mean)  # gaps get the mean",
            f"tile = transforms.CenterCrop({crop.size})(transforms.Resize({crop.resized}, {mode})(tile))",
            "pixels = ((tile - mean) / std)[None]",
        ]
    result, size = ("logits", len(model.classes)) if model.classes else ("features", model.shape.width)
    running = ["with torch.no_grad():", f"    {result} = {output}  # [1, {size}]"]
    return [*imports, "", *loading, "", *reading, *running]


def _training(model: Model, record: Record | None) -> str:
    if record is None:
        return f"Converted from {_code(_short(model.name))}, whose own card and licence apply."
    settings, steps = record.settings, record.schedule.steps
    how = {"finetune": "Fine-tuned", "linear": "Given a linear head"}.get(settings.objective.name, "Pretrained")
    origin = f" It started from {_code(_short(record.parent.path))}." if record.parent else ""
    return (
        f"{how} (objective {_code(settings.objective.name)}) on {counted(record.schedule.examples, 'image')} of "
        f"{_code(_short(settings.data.source))}, split {_code(settings.data.split)}. This is step {model.step:,} of "
        f"{steps:,}, at batch {settings.train.batch_size:,}.{origin}"
    )


def _scores(model: Model) -> str:
    if model.run is None or model.step is None:
        return "None was measured on this export."
    kept = [result for result in scores.kept(model.run, model.step) if not result.get("includes_training_images")]
    rows = [_score_row(result) for result in kept if model.classes or result["protocol"] != "classifier"]
    record, attempts = model.run.record(), read_ledger(model.run)
    assert record is not None
    source = _code(_short(record.settings.eval.source or record.settings.data.source))
    where = f"{source}, split {_code(attempts[-1].scored_split)}" if attempts else source
    for row in read_rows(model.run.metrics):
        if row["step"] == model.step and "linear_top1" in row:
            rows += [
                (_PROTOCOLS[name], where, *_figures(scores.logged(row, f"{name}_top1"))) for name in ("knn", "linear")
            ]
        elif row["step"] == model.step and "knn_top1" in row:
            rows.append(("kNN while training, on a sample", where, f"{row['knn_top1']:.1f}% top-1", "", ""))
        if row["step"] == model.step and "top1" in row and model.classes:
            rows.append((_PROTOCOLS["classifier"], where, *_figures(scores.logged(row, "top1"))))
    header = ("Protocol", "Data", "Score", "95% interval", "Images")
    return _table(header, rows) if rows else "None was measured at this step."


def _score_row(result: dict[str, Any]) -> tuple[str, ...]:
    few = f", {result['labels_per_class']} labels a class" if result.get("labels_per_class") else ""
    soap = ", with SOAP" * result.get("soap", False)
    how = f"{_PROTOCOLS[result['protocol']]} ({result['capacity']['features']}, {result['image_size']} px{few}{soap})"
    return how, f"{_code(_short(result['data']))}, split {_code(_short(result['split']))}", *_figures(result)


def _figures(result: dict[str, Any]) -> tuple[str, str, str]:
    score = f"{result['miou']:.1f}% mIoU" if "miou" in result else f"{result['top1']:.1f}% top-1"
    return score, "{:.1f} to {:.1f}".format(*result["interval"]), f"{result['examples']:,}"


def _short(name: str) -> str:
    """A card gets published, and the folders above a path are nobody else's business."""
    return name if name.startswith(("hf:", "tfds:")) else Path(name).name or name


def _code(value: object) -> str:
    """A code span, which shows any text as it is."""
    text = " ".join(str(value).split()).replace("|", "\\|")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _fenced(code: str) -> str:
    return f"```python\n{code}\n```"


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
