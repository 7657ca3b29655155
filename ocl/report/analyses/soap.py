"""The page of `ocl analyze soap`."""

import functools
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ocl.report.analyses.plots import legend, line, look, sheet
from ocl.report.analyses.story import Column, Section, Story, by_sign, column, trained
from ocl.report.measures import Measure, Result
from ocl.report.page import panels
from ocl.runs.console import counted

_EFFECTS = {"position_share": "variance due to position", "knn_top1": "kNN accuracy", "miou": "mean IoU"}
_RANKS = 64
_ENOUGH = 30  # images, for the shares of positive signs
_MAPS = (
    "The share of images in which the component is positive at each place, from none (blue) to all (red), and its "
    "value in one image."
)


def story(results: Sequence[Result]) -> Story:
    first = results[0]
    effects = {name: words for name, words in _EFFECTS.items() if first.all(name)}
    columns = {"scores above 0.75": column("positional_components", ".0f"), "top score": column("top_score", ".3f")}
    for name, words in effects.items():
        columns[f"{words} (%)"] = column(name)
        columns[f"{words}: change with SOAP"] = Column(functools.partial(_change, name=name), "+.1f")
    sections = [
        Section(
            "Invariance scores",
            _scores(results),
            "A component scores 0.707 if its sign follows the content, and 1 if it follows the position alone, in real "
            "images as in noise. The dotted line is 0.75.",
        ),
        Section(
            "What removing them does",
            _effects(results, effects),
            "The change in points, on the same images. Thin lines with crosses remove as many random directions. "
            "Position's share of the variance is what the training images' mean token at each place explains."
            + " kNN reads the mean of the patches." * ("knn_top1" in effects)
            + f" Segmentation searches {first.facts.get('bank_patches', 0):,} training patches." * ("miou" in effects),
        ),
        *(
            Section(f"The most positional components of {result.label}", _maps(result), _MAPS)
            for result in trained(results)
        ),
        Section(
            "Some of the images",
            sheet([("real", first.pictures["images"]), ("synthetic", first.pictures["noise"])]),
            "",
        ),
    ]
    cautions = []
    if (images := first.facts["train_examples"]) < _ENOUGH:
        cautions.append(f"With {counted(images, 'image')} to fit on, a component can score high by chance.")
    if not first.facts["held_out"]:
        cautions.append("The effect is measured on the split that the projection was fitted on.")
    if unscored := first.facts.get("unscored_classes"):
        cautions.append(f"Mean IoU leaves out {counted(len(unscored), 'class')} that the training sample lacks.")
    findings = [_finding(result, effects) for result in results]
    return Story("Which components follow position, and not content?", findings, columns, sections, cautions)


def _change(result: Result, name: str, directions: str = "positional") -> list[Measure]:
    return result.all(f"{name}_change", directions=directions, removed=result.facts["removed"])


def _finding(result: Result, effects: dict[str, str]) -> str:
    count, removed = round(result.one("positional_components").value), result.facts["removed"]
    found = f"{counted(count, 'component')} of {len(result.facts['scores'])} score{'s' * (count == 1)} above 0.75"
    told = f"{result.label}: {found}, and the top score is {result.one('top_score').value:.2f}."
    name, words = [*effects.items()][-1]
    for change, chance in zip(_change(result, name), _change(result, name, "random"), strict=True):
        verdict = by_sign(change, "raises", "lowers", "does not clearly change")
        told += (
            f" Removing {removed} {verdict} the {words}: {change.told('+.1f', ' points')}, against "
            f"{chance.value:+z.1f} for random directions."
        )
    return told


def _scores(results: Sequence[Result]) -> Figure:
    figure, ((axis,),) = panels(1, 1, width=8)
    figure.set_figheight(2.5)
    for result in results:
        ranked = sorted(result.all("score"), key=lambda score: -score.value)[:_RANKS]
        line(axis, ranked, range(1, len(ranked) + 1), **look(result, results))
    axis.axhline(0.75, color="black", linestyle=":", linewidth=1)
    axis.set(xlabel="components, from the highest score", ylabel="score")
    axis.locator_params(axis="x", integer=True)
    return legend(figure, results)


def _effects(results: Sequence[Result], effects: dict[str, str]) -> Figure:
    figure, (axes,) = panels(1, len(effects))
    for axis, (name, words) in zip(axes, effects.items(), strict=True):
        for result in results:
            for directions, style in (
                ("positional", {}),
                ("random", {"marker": "x", "markersize": 5, "linewidth": 0.6}),
            ):
                points = result.all(f"{name}_change", directions=directions)
                line(axis, points, [point.at["removed"] for point in points], **look(result, results) | style)
        axis.axhline(0, color="black", linewidth=0.6)
        axis.set_xscale("log", base=2)
        axis.xaxis.set_major_formatter("{x:g}")
        axis.set(title=f"change in {words}", xlabel="components removed")
    return legend(figure, results, {"random directions": {"marker": "x", "linewidth": 0.6}})


def _maps(result: Result) -> Figure:
    pictures, scores = result.pictures, result.facts["scores"]
    example = 0.5 + pictures["example"] / (
        2 * np.abs(pictures["example"]).max(axis=(1, 2), keepdims=True).clip(min=1e-12)
    )
    rows = [
        ("real images", pictures["real"]),
        ("synthetic images", pictures["synthetic"]),
        ("the first image", example),
    ]
    titles = [f"no. {number}: {scores[number - 1]:.2f}" for number in pictures["components"]]
    return sheet(rows, titles, cmap="coolwarm", vmin=0, vmax=1)
