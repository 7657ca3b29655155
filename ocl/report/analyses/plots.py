"""The kinds of plot that the analyses share. A result keeps its colour on every one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ocl.report.analyses.story import title_of, trained
from ocl.report.measures import Measure, Result
from ocl.report.page import brief, colour_of, legend_above

_TILE = 1.25  # inches


def look(result: Result, results: Sequence[Result]) -> dict[str, Any]:
    """The controls are grey and dashed."""
    peers = [each for each in results if each.is_control == result.is_control]
    number = next(at for at, each in enumerate(peers) if each is result)
    if result.is_control:
        return {"color": str(0.45 + 0.35 * number / len(peers)), "linestyle": "--"}
    return {"color": colour_of(number, len(trained(results))), "linestyle": "-"}


def legend(figure: Figure, results: Sequence[Result], more: Mapping[str, Mapping[str, Any]] | None = None) -> Figure:
    looks = [(brief(title_of(result, results), 40), look(result, results)) for result in results]
    looks += [(name, {"color": "black", **style}) for name, style in (more or {}).items()]
    return legend_above(figure, looks)


def line(axis: Any, points: Sequence[Measure], x: Sequence[float], **style: Any) -> None:
    """With its intervals as a band."""
    values, low, high = _arrays(points)
    axis.plot(x, values, **{"marker": "o", "markersize": 3, "linewidth": 1.3} | style)
    axis.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def lines(axis: Any, results: Sequence[Result], name: str, across: str, **at: Any) -> None:
    """A line for each result, along one of the measure's numeric conditions."""
    for result in results:
        points = result.all(name, **at)
        line(axis, points, [point.at[across] for point in points], **look(result, results))
    axis.set_xlabel(across)
    axis.locator_params(axis="x", integer=True)


def dots(axis: Any, results: Sequence[Result], groups: Mapping[str, tuple[str, dict[str, Any]]]) -> None:
    """Each group is one measure, with a dot and its interval for each result."""
    for number, result in enumerate(results):
        shift = 0.6 * ((number + 0.5) / len(results) - 0.5)
        for place, (name, at) in enumerate(groups.values()):
            for value, low, high in zip(*_arrays(result.all(name, **at)), strict=True):
                colour = look(result, results)["color"]
                axis.plot([place + shift] * 2, [low, high], color=colour, linewidth=1.2)
                axis.plot(place + shift, value, "o", color=colour, markersize=5, clip_on=False)
    axis.set_xticks(range(len(groups)), list(groups))
    axis.set_xlim(-0.5, len(groups) - 0.5)
    axis.grid(axis="y", color="0.92")


def sheet(rows: Sequence[tuple[str, Sequence[np.ndarray]]], titles: Sequence[str] = (), **maps: Any) -> Figure:
    """Rows of pictures, each with its name. `maps` styles those that are one value a pixel."""
    columns = max(len(pictures) for _, pictures in rows)
    figure = Figure((_TILE * columns + 1.6, _TILE * len(rows) + 0.3 * bool(titles)), layout="constrained")
    axes = figure.subplots(len(rows), columns, squeeze=False)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    for (name, pictures), row in zip(rows, axes, strict=True):
        row[0].set_ylabel(brief(name, 28), rotation=0, ha="right", va="center")
        for axis, picture in zip(row, pictures, strict=False):
            axis.imshow(picture, interpolation="none", **(maps if picture.ndim == 2 else {}))
    for axis, title in zip(axes[0], titles, strict=False):
        axis.set_title(title, size=8)
    return figure


def _arrays(points: Sequence[Measure]) -> np.ndarray:
    return np.array([(point.value, point.low, point.high) for point in points], float).reshape(-1, 3).T
