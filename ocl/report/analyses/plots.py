"""The kinds of plot that the analyses share. A result has the same colour in every plot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ocl.report.analyses.contents import Results, title_of
from ocl.report.measures import Measure, Result
from ocl.report.page import brief, colour_of, legend_above

_TILE = 1.25  # The side of one picture, in inches.


def style_of(result: Result, results: Results) -> dict[str, Any]:
    """Returns a result's line style. The controls are grey and dashed."""
    peers = [each for each in results if each.is_control == result.is_control]
    number = peers.index(result)
    if result.is_control:
        return {"color": str(0.45 + 0.35 * number / len(peers)), "linestyle": "--"}
    return {"color": colour_of(number, len(peers)), "linestyle": "-"}


def legend(figure: Figure, results: Results, *more: tuple[str, dict[str, Any]]) -> Figure:
    """Adds a legend with an entry for each result, followed by `more` names and styles."""
    entries = [(brief(title_of(result, results), 40), style_of(result, results)) for result in results]
    return legend_above(figure, [*entries, *more])


def line(axis: Any, points: Sequence[Measure], x: str | Sequence[float], **style: Any) -> None:
    """Draws measures as a line with a band of intervals. `x` holds the positions, or names one of the conditions."""
    (values, low, high), x = _arrays(points), [point.at[x] for point in points] if isinstance(x, str) else x
    axis.plot(x, values, **{"marker": "o", "markersize": 3, "linewidth": 1.3} | style)
    axis.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def dots(axis: Any, results: Results, groups: Mapping[str, tuple[str, dict[str, Any]]]) -> None:
    """Draws a dot with its interval for each result. `groups` maps each tick to a measure's name and conditions."""
    for number, result in enumerate(results):
        shift, colour = 0.6 * ((number + 0.5) / len(results) - 0.5), style_of(result, results)["color"]
        for place, (name, at) in enumerate(groups.values()):
            for value, low, high in _arrays(result.all(name, **at)).T:
                axis.plot([place + shift] * 2, [low, high], color=colour, linewidth=1.2)
                axis.plot(place + shift, value, "o", color=colour, markersize=5, clip_on=False)
    axis.set_xticks(range(len(groups)), list(groups))
    axis.set_xlim(-0.5, len(groups) - 0.5)
    axis.grid(axis="y", color="0.92")


def sheet(rows: Sequence[tuple[str, Sequence[np.ndarray]]], titles: Sequence[str] = (), **maps: Any) -> Figure:
    """Returns a figure of named rows of pictures. `maps` styles the pictures that have one value for each pixel."""
    columns = max(len(pictures) for _, pictures in rows)
    figure = Figure((_TILE * columns + 1.6, _TILE * len(rows) + (0.3 if titles else 0)), layout="constrained")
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
