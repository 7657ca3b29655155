"""The page of `ocl analyze attention`."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from ocl.report.analyses.plots import line, look, sheet
from ocl.report.analyses.story import Column, Section, Story, column
from ocl.report.measures import Measure, Result
from ocl.report.page import brief, grid_of_panels

_LOCAL = 0.5  # of uniform attention's distance


def story(results: Sequence[Result]) -> Story:
    columns = {
        "mean distance (px)": column("mean_distance"),
        "first layer": column("layer_distance", layer=1),
        "last layer": Column(lambda result: result.all("layer_distance")[-1:]),
        "nearest head": Column(lambda result: _heads(result)[:1]),
        "farthest head": Column(lambda result: _heads(result)[-1:]),
    }
    maps = [(result.label, result.pictures["rollout"]) for result in results]
    sections = [
        Section(
            "Distance by head",
            _by_head(results),
            "Each dot is a head, and the line is the layer's mean. The dotted line is uniform attention. A distance is "
            "between the centres of patches, weighted by the attention among them, with the tokens in order.",
        ),
        Section(
            "Rollout",
            sheet([("image", results[0].pictures["images"]), *maps], cmap="magma"),
            "Where CLS's attention ends up after all the layers. Each map has its own scale, and bright is more.",
        ),
    ]
    return Story("How far does attention reach?", list(map(_finding, results)), columns, sections)


def _heads(result: Result) -> list[Measure]:
    return sorted(result.all("distance"), key=lambda head: head.value)


def _finding(result: Result) -> str:
    heads, uniform = _heads(result), result.facts["uniform_distance"]
    local = sum(head.value < _LOCAL * uniform for head in heads)
    return (
        f"{result.label}: its heads reach from {heads[0].value:.1f} to {heads[-1].value:.1f} px, and uniform attention "
        f"{uniform:.1f}. Local heads, at under half of that: {local} of {len(heads)}."
    )


def _by_head(results: Sequence[Result]) -> Figure:
    figure, axes = grid_of_panels(len(results))
    for axis, result in zip(axes, results, strict=True):
        heads, means, style = result.all("distance"), result.all("layer_distance"), look(result, results)
        axis.plot(
            [head.at["layer"] for head in heads], [head.value for head in heads], ".", color=style["color"], alpha=0.5
        )
        line(axis, means, [mean.at["layer"] for mean in means], **style, marker="")
        uniform = result.facts["uniform_distance"]
        axis.axhline(uniform, color="black", linestyle=":", linewidth=1)
        axis.set(title=brief(result.label, 40), xlabel="layer", ylabel="pixels")
        axis.set_ylim(0, 1.05 * max(1.2 * uniform, *(head.value for head in heads)) or 1)
        axis.locator_params(axis="x", integer=True, min_n_ticks=1)
    return figure
