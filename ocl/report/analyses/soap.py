"""The page of `ocl analyze soap`."""

import functools

import numpy as np

from ocl.report.analyses.contents import Contents, Results, Section, by_sign, column, trained
from ocl.report.analyses.plots import legend, line, sheet, style_of
from ocl.report.measures import Result
from ocl.report.page import DOTTED, panels
from ocl.runs.console import counted

_EFFECTS = {"position_share": "variance due to position", "knn_top1": "kNN accuracy", "miou": "mean IoU"}
_METHODS = {
    "position_share": "The variance due to position is what the training images' mean token at each position explains.",
    "knn_top1": "kNN reads the mean of the patches.",
    "miou": "Segmentation searches {bank_patches:,} training patches.",
}
_RANDOM = {"marker": "x", "markersize": 5, "linewidth": 0.6}
_RANKS = 64
_ENOUGH = 30  # With fewer training images, the shares of positive signs are too noisy.
_MAPS = (
    "The share of images in which the component is positive at each place, from none (blue) to all (red), and its "
    "value in one image."
)


def contents(results: Results) -> Contents:
    """Returns the page's findings, cautions, table and figures."""
    first, cautions = results[0], []
    effects = {name: words for name, words in _EFFECTS.items() if first.all(name)}
    columns = {"scores above 0.75": column("positional_components", ".0f"), "top score": column("top_score", ".3f")}
    for name, words in effects.items():
        columns[f"{words} (%)"] = column(name)
        columns[f"{words}: change with SOAP"] = functools.partial(_change_column, name)
    examples = sheet([("real", first.pictures["images"]), ("synthetic", first.pictures["noise"])])
    sections = [_scores(results), _effects(results, effects), *map(_maps, trained(results))]
    sections.append(Section("Some of the images", examples))
    if (images := first.facts["train_examples"]) < _ENOUGH:
        cautions.append(f"With {counted(images, 'image')} to fit on, a component can score high by chance.")
    if not first.facts["held_out"]:
        cautions.append("The effect is measured on the split that the projection was fitted on.")
    if unscored := first.facts.get("unscored_classes"):
        cautions.append(f"Mean IoU leaves out {counted(len(unscored), 'class')} that the training sample lacks.")
    findings = [_finding(result, effects) for result in results]
    return Contents("Which components follow position, and not content?", findings, columns, sections, cautions)


def _change_column(name: str, result: Result) -> str:
    return column(f"{name}_change", "+.1f", directions="positional", removed=result.facts["removed"])(result)


def _finding(result: Result, effects: dict[str, str]) -> str:
    count, removed = round(result.one("positional_components").value), result.facts["removed"]
    verb = "scores" if count == 1 else "score"
    found = f"{counted(count, 'component')} of {len(result.facts['scores'])} {verb} above 0.75"
    text = f"{result.label}: {found}, and the top score is {result.one('top_score').value:.2f}."
    name, words = [*effects.items()][-1]
    if changes := result.all(f"{name}_change", removed=removed):
        change, random = changes
        verdict = by_sign(change, "raises", "lowers", "does not clearly change")
        text += (
            f" Removing {removed} {verdict} the {words}: {change.format('+.1f', ' points')}, against "
            f"{random.value:+z.1f} for random directions."
        )
    return text


def _scores(results: Results) -> Section:
    figure, ((axis,),) = panels(1, 1, width=8, height=2.5)
    for result in results:
        ranked = sorted(result.all("score"), key=lambda score: -score.value)[:_RANKS]
        line(axis, ranked, range(1, len(ranked) + 1), **style_of(result, results))
    axis.axhline(0.75, **DOTTED)
    axis.set(xlabel="components, from the highest score", ylabel="score")
    axis.locator_params(axis="x", integer=True)
    caption = (
        "A component scores 0.707 if its sign follows the content. It scores 1 if its sign follows only the position, "
        "both in real images and in noise. The dotted line is 0.75."
    )
    return Section("Invariance scores", legend(figure, results), caption)


def _effects(results: Results, effects: dict[str, str]) -> Section:
    figure, (axes,) = panels(1, len(effects))
    for axis, (name, words) in zip(axes, effects.items(), strict=True):
        for result in results:
            style = style_of(result, results)
            line(axis, result.all(f"{name}_change", directions="positional"), "removed", **style)
            line(axis, result.all(f"{name}_change", directions="random"), "removed", **style, **_RANDOM)
        axis.axhline(0, color="black", linewidth=0.6)
        axis.set_xscale("log", base=2)
        axis.xaxis.set_major_formatter("{x:g}")
        axis.set(title=f"change in {words}", xlabel="components removed")
    caption = "The change in points, on the same images. Thin lines with crosses remove as many random directions. "
    caption += " ".join(_METHODS[name].format(**results[0].facts) for name in effects)
    legend(figure, results, ("random directions", {"color": "black", **_RANDOM}))
    return Section("What removing them does", figure, caption)


def _maps(result: Result) -> Section:
    maps, scores = result.pictures, result.facts["scores"]
    example = 0.5 + maps["example"] / (2 * np.abs(maps["example"]).max(axis=(1, 2), keepdims=True).clip(min=1e-12))
    rows = [("real images", maps["real"]), ("synthetic images", maps["synthetic"]), ("the first image", example)]
    titles = [f"no. {number}: {scores[number - 1]:.2f}" for number in maps["components"]]
    figure = sheet(rows, titles, cmap="coolwarm", vmin=0, vmax=1)
    return Section(f"The most positional components of {result.label}", figure, _MAPS)
