"""One file of timm-named tensors, as MAE saves them and ViTDet takes them."""

import collections
from pathlib import Path

from ocl.config.settings import NORM_EPSILON
from ocl.data.pixels import PICTURE
from ocl.data.survey import IMAGENET_MEAN, IMAGENET_STD
from ocl.data.transforms import EvalCrop
from ocl.encoders import names, tensors
from ocl.encoders.layouts.base import NOTE, Layout, history, note_on, pixel_format, read_note
from ocl.encoders.layouts.timm import epsilon_argument, model_arguments
from ocl.encoders.model import Model
from ocl.errors import InputError
from ocl.runs.console import log

_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}


class MAE(Layout):
    is_folder = False
    needs = "timm"

    def write(self, model: Model, path: Path) -> None:
        torch = tensors.import_torch("Writing a .pth file")
        state = collections.OrderedDict((name, torch.from_numpy(value)) for name, value in names.to_timm(model).items())
        # A state dict's own metadata travels with it, and adds no key that a loader would trip over.
        state._metadata = {NOTE: note_on(model) | {"classes": model.classes}}  # type: ignore[attr-defined]
        with path.open("wb") as file:
            torch.save({"model": state}, file)

    def read(self, path: Path, heads: int | None) -> Model:
        saved, metadata = tensors.read_file(path)
        saved = {name.removeprefix("module.").removeprefix("_orig_mod."): tensor for name, tensor in saved.items()}
        encoder = {name: tensor for name, tensor in saved.items() if not name.startswith(("decoder_", "mask_token"))}
        note, width = read_note(metadata), names.width_of(encoder)
        heads = note.get("heads") or heads or _USUAL_HEADS.get(width)
        if heads is None:
            raise InputError(
                f"{path} does not say how many attention heads it has, and a width of {width} has no usual number. "
                f"Name it as {path}@heads=N."
            )
        shape, pool, weights, head = names.from_timm(
            encoder, heads, note.get("norm_epsilon", NORM_EPSILON), note.get("positions") == "learned"
        )
        usual = {"mean": IMAGENET_MEAN.get(shape.channels, ()), "std": IMAGENET_STD.get(shape.channels, ())}
        given = note.get("pixels", usual)
        pixels = pixel_format(note, given["mean"], given["std"], shape.channels)
        if not note:
            log.info("%s holds only weights, so it gets %d heads and MAE's preprocessing.", path.name, heads)
        crop = EvalCrop(**note.get("crop", {"fraction": 0.875}) | {"size": shape.image_size})
        classes = names.class_names(head, note.get("classes"))
        return Model(shape, pixels, crop, pool, classes, weights, head, **history(note))

    def loading_lines(self, model: Model, path: Path) -> list[str]:
        arguments = model_arguments(model) | {"num_classes": len(model.classes)}
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        lines = [
            "import timm",
            f"model = timm.models.VisionTransformer({listed}{epsilon_argument(model)}).eval()",
            f"model.load_state_dict(torch.load({str(path)!r})['model'])",
        ]
        if model.pixels.kind == PICTURE:
            crop, pixels = model.crop, model.pixels
            lines += [
                f"prepare = timm.data.create_transform({crop.size}, crop_pct={crop.fraction}, "
                f"crop_mode={'squash' if crop.squash else 'center'!r}, interpolation={crop.filter!r}, "
                f"mean={pixels.mean}, std={pixels.std})",
                "transform = lambda image: prepare(image)[None]",
            ]
        return lines

    def output(self, model: Model) -> str:
        return "model(pixels)"
