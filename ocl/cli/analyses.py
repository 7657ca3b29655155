"""`ocl analyze`."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ocl.cli.arguments import (
    Data,
    Dtype,
    IgnoreLabel,
    ImageSize,
    Json,
    Pool,
    WhiteLevel,
    ignored_labels,
    listed,
    positive,
    takes_options,
)
from ocl.cli.output import print_json, print_skipped, printable, standard_output_kept_clear
from ocl.errors import InputError

if TYPE_CHECKING:
    from ocl.analysis.run import Analysis
    from ocl.analysis.sample import Needs

app = typer.Typer(
    name="analyze", help="Measure what encoders have learned, beside an untrained one.", no_args_is_help=True
)

_MOST_IMAGES = 200_000
_USUAL_MASK_RATIO = 0.3

Encoders = Annotated[
    list[str], typer.Argument(metavar="ENCODER...", help="Run folders, DIR@STEP, exports, .pth files or hf:OWNER/NAME.")
]
Ks = Annotated[list[str] | None, typer.Option("--k", metavar="A,B", help="The values of k. Default: a sweep.")]


def _count(least: int, most: int, text: str) -> Any:
    return typer.Option(min=least, max=most, metavar="N", help=text)


@dataclass(frozen=True)
class Common:
    data: Data
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the page, the JSON and the CSV go.")] = Path(
        "analysis"
    )
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split to look at. Default: the held-out one.")
    ] = None
    train_split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The split to learn from. Default: train.")
    ] = None
    holdout: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Look at this share of each training class.")
    ] = None
    images: Annotated[int, _count(2, _MOST_IMAGES, "The most images to look at.")] = 1000
    train_images: Annotated[
        int | None, _count(2, 2 * _MOST_IMAGES, "The most to learn from. Default: twice as many.")
    ] = None
    classes: Annotated[int, _count(2, _MOST_IMAGES, "The most classes, where labels are used.")] = 20
    seed: Annotated[int, _count(0, 2**32 - 1, "Chooses the images, the draws and the control's weights.")] = 0
    image_size: ImageSize = None
    white_level: WhiteLevel = None
    dtype: Dtype = "float32"
    json: Json = False

    def open(self, encoders: list[str], needs: "Needs") -> "Analysis":
        from ocl.runs.files import check_can_write

        check_can_write(self.out.expanduser() / "page.html")
        from ocl.analysis.run import Analysis
        from ocl.analysis.sample import Wanted

        chosen = self.split, self.train_split, self.holdout, self.images, self.train_images, self.classes, self.seed
        with standard_output_kept_clear():
            return Analysis(
                encoders,
                Wanted(self.data, *chosen),
                needs,
                lambda model: model.at_size(self.image_size).with_white(self.white_level),
                self.dtype,
            )

    def run(self, name: str, analysis: "Analysis", measure: Callable[..., Any], **options: Any) -> None:
        from ocl.report.analyses import write_analysis
        from ocl.runs.clock import Clock, process_age
        from ocl.runs.console import cost_in_words

        with standard_output_kept_clear():
            found = analysis.run(functools.partial(measure, **options), Clock(process_age()))
            written = write_analysis(name, *found, self.out.expanduser().resolve())
        if self.json:
            return print_json(written)
        print(*map(printable, [*written["cautions"], *written["findings"]]), sep="\n")
        print(f"Cost: {cost_in_words(written['cost'])}, on {written['cost']['device_kinds'][0]}.")
        print(f"Wrote {written['report']}, and beside it {', '.join(written['files'])}.")
        print_skipped(written["skipped"])


def _command(function: Callable[..., None]) -> Callable[..., None]:
    return app.command()(takes_options(Common, "common")(function))


@_command
def views(
    encoders: Encoders,
    mask_ratio: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Shares to hide. Default: the first run's own, or 0.3.")
    ] = None,
    mask: Annotated[list[str] | None, typer.Option(metavar="independent,block", help="Either or both.")] = None,
    draws: Annotated[int, _count(1, 1000, "Pairs of views of each image.")] = 10,
    masks: Annotated[Path | None, typer.Option(metavar="DIR", help="A mask for each image, under its name.")] = None,
    boxes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The objects' boxes, as CSV or COCO's JSON.")
    ] = None,
    object_class: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The object's class in those, or in masks beside the images.")
    ] = None,
    pool: Pool = "cls",
    *,
    common: Common,
) -> None:
    """Do two views of an image show the same thing?"""
    # In `--mask-ratio 0.3 0.6`, the parser takes the second for an encoder.
    more = [name for name in encoders if mask_ratio and _is_number(name) and not Path(name).exists()]
    if len(more) == len(encoders):
        raise InputError(f"The encoder {encoders[-1]} does not exist.")
    ratios = listed([*(mask_ratio or []), *more], "--mask-ratio", _as_setting("objective.mask_ratio"))
    kinds = listed(mask, "--mask", _as_setting("objective.mask"))
    analysis = common.open([name for name in encoders if name not in more], "classes if any")
    from ocl.analysis.pairs import Masking
    from ocl.analysis.views import measure
    from ocl.data.objects import Objects

    record = run.record() if (run := analysis.models[0].run) else None
    own = record.settings.objective.mask_ratio if record and record.settings.contrastive else _USUAL_MASK_RATIO
    maskings = [Masking(ratio, kind) for kind in kinds or ["independent"] for ratio in ratios or [own]]
    for masking, model in itertools.product(maskings, analysis.models):
        masking.length(model.shape)
    folder, file = (path and path.expanduser() for path in (masks, boxes))
    objects = Objects(analysis.sample.examples, folder, file, object_class) if masks or boxes or object_class else None
    common.run("views", analysis, measure, maskings=maskings, draws=draws, pool=pool, objects=objects)


@_command
def subspaces(encoders: Encoders, k: Ks = None, pool: Pool = "mean", *, common: Common) -> None:
    """Angles between the classes' subspaces of k dimensions, kNN accuracy and t-SNE, by layer."""
    ks, analysis = listed(k, "--k", positive), common.open(encoders, "classes")
    from ocl.analysis.subspaces import MAX_CLASSES, dimensions, measure

    if len(analysis.sample.classes) > MAX_CLASSES:
        raise InputError(f"Every pair of classes is compared, so --classes must be at most {MAX_CLASSES}.")
    usable = [dimensions(model.shape, ks) for model in analysis.models]
    common.run("subspaces", analysis, measure, pool=pool, ks=min(usable, key=len))


@_command
def attention(encoders: Encoders, *, common: Common) -> None:
    """How far each head looks, with rollout maps."""
    analysis = common.open(encoders, "nothing")
    from ocl.analysis.attention import measure

    common.run("attention", analysis, measure)


@_command
def robustness(encoders: Encoders, k: Ks = None, pool: Pool = "cls", *, common: Common) -> None:
    """A probe's accuracy, alignment, and retention of each head's top k features, under blur and occlusion."""
    ks, analysis = listed(k, "--k", positive), common.open(encoders, "classes")
    from ocl.analysis.robustness import measure, top_counts

    for model in analysis.models:
        top_counts(model.shape, ks)
    common.run("robustness", analysis, measure, pool=pool, ks=ks)


@_command
def soap(
    encoders: Encoders,
    remove: Annotated[
        int | None, _count(0, 2**15, "Components to project out. Default: those that score over 0.75.")
    ] = None,
    ignore_label: IgnoreLabel = "255",
    *,
    common: Common,
) -> None:
    """Find the components that follow position, and fit the projection that takes them out."""
    ignored, analysis = ignored_labels(ignore_label), common.open(encoders, "classes or masks if any")
    from ocl.analysis.soap import check_removed, measure

    for model in analysis.models:
        check_removed(model.shape, remove)
    common.run("soap", analysis, measure, removed=remove, ignored_labels=ignored)


def _is_number(text: str) -> bool:
    return text.replace(".", "").replace(",", "").isdecimal()


def _as_setting(key: str) -> Callable[[str], Any]:
    from ocl.config.values import parse_overrides

    return lambda text: parse_overrides([f"{key}={text.lower()}"])[key]
