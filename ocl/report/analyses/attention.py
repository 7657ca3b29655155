"""The page of `ocl analyze attention`."""

from ocl.report.analyses.contents import Contents, Results, Section, column, last, lowest
from ocl.report.analyses.plots import line, sheet, style_of
from ocl.report.measures import Result
from ocl.report.page import DOTTED, brief, grid_of_panels

_LOCAL = 0.5  # A head is local below this share of uniform attention's distance.


def contents(results: Results) -> Contents:
    """Returns the page's findings, table and figures."""
    columns = {
        "mean distance (px)": column("mean_distance"),
        "first layer": column("layer_distance", layer=1),
        "last layer": column("layer_distance", pick=last),
        "nearest head": column("distance", pick=lowest),
        "farthest head": column("distance", pick=lambda heads: [max(heads, key=lambda head: head.value)]),
    }
    rows = [("image", results[0].pictures["images"]), *((each.label, each.pictures["rollout"]) for each in results)]
    caption = "The patches that CLS attends to through all layers. Each map has its own scale, and brighter is more."
    sections = [_by_head(results), Section("Rollout", sheet(rows, cmap="magma"), caption)]
    return Contents("How far does attention reach?", list(map(_finding, results)), columns, sections)


def _finding(result: Result) -> str:
    heads, uniform = [head.value for head in result.all("distance")], result.facts["uniform_distance"]
    local = sum(distance < _LOCAL * uniform for distance in heads)
    return (
        f"{result.label}: its heads reach from {min(heads):.1f} to {max(heads):.1f} px, and uniform attention reaches "
        f"{uniform:.1f}. Local heads, at under half of that: {local} of {len(heads)}."
    )


def _by_head(results: Results) -> Section:
    figure, axes = grid_of_panels(len(results))
    for axis, result in zip(axes, results, strict=True):
        layers, distances = zip(*((head.at["layer"], head.value) for head in result.all("distance")), strict=True)
        style, uniform = style_of(result, results), result.facts["uniform_distance"]
        axis.plot(layers, distances, ".", color=style["color"], alpha=0.5)
        line(axis, result.all("layer_distance"), "layer", **style, marker="")
        axis.axhline(uniform, **DOTTED)
        axis.set(title=brief(result.label, 40), xlabel="layer", ylabel="pixels")
        axis.set_ylim(0, 1.05 * max(1.2 * uniform, *distances) or 1)
        axis.locator_params(axis="x", integer=True, min_n_ticks=1)
    caption = (
        "Each dot is a head, and the line is the layer's mean. The dotted line is uniform attention. A distance is "
        "between the centres of patches, weighted by the attention among them, with the tokens in order."
    )
    return Section("Distance by head", figure, caption)
