"""A study's figures."""

import collections
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ocl.report.page import brief, colour_of, panels
from ocl.runs.files import read_rows
from ocl.study.design import LENGTHS
from ocl.study.findings import Analysis
from ocl.study.folder import Cell, Study
from ocl.study.results import METRICS, metrics_of

_MOST_PAIRS = 6
_LEGEND_ROWS = 14
_MARKERS, _DASHES = "os^DvPX*<>ph", ("-", "--", ":", "-.")


def study_figures(analysis: Analysis) -> dict[str, Figure]:
    if not any(result.scores for result in analysis.results):
        return {}
    drawers = {
        "heat_map": _heat_map,
        "interaction": _interaction,
        "cost": _cost,
        "compute": _compute,
        "curves": _curves,
    }
    levels = [len(each) for each in analysis.study.varied.values()]
    if len(levels) > 2 and len(analysis.study.cells) < math.prod(levels):  # a pair's means would mix unlike cells
        del drawers["heat_map"], drawers["interaction"]
    return {name: draw(analysis) for name, draw in drawers.items()}


def _keys(study: Study) -> list[str]:
    return list(study.varied or study.factors)


def _pairs(study: Study) -> list[tuple[str, str]]:
    """A factor for the rows or lines, if there are two, and one for the horizontal axis."""
    keys = _keys(study)
    return [*itertools.combinations(keys, 2)][:_MOST_PAIRS] if len(keys) > 1 else [("", keys[0])]


def _grid(study: Study, scores: Mapping[str, float], pair: tuple[str, str]) -> Float[np.ndarray, "a b"]:
    """The mean over any other factors, or NaN if one of those cells has no score: a partial mean would mislead."""
    means = collections.defaultdict(list)
    for cell in study.cells:
        means[cell.levels.get(pair[0], ""), cell.levels[pair[1]]].append(scores.get(cell.name, np.nan))
    rows, columns = (study.factors.get(key, [""]) for key in pair)
    return np.array([[np.mean(means[row, column] or np.nan) for column in columns] for row in rows])


def _of_seed(analysis: Analysis, metric: str, seed: int) -> dict[str, float]:
    return {run.cell.name: run.scores[metric] for run in analysis.results if run.seed == seed and metric in run.scores}


def _by_pair(analysis: Analysis) -> tuple[Figure, list[tuple[Any, str, tuple[str, str]]]]:
    study = analysis.study
    pairs, metrics = _pairs(study), metrics_of(study)
    figure, axes = panels(len(pairs), len(metrics))
    places = [(axes[row, at], metric, pair) for row, pair in enumerate(pairs) for at, metric in enumerate(metrics)]
    for axis, metric, (_, across) in places:
        levels = study.factors[across]
        axis.set_xticks(range(len(levels)), map(brief, levels), rotation=30 * (sum(map(len, levels)) > 40))
        axis.set(xlabel=study.short(across), title=f"{METRICS[metric]}, top-1 (%)")
    return figure, places


def _heat_map(analysis: Analysis) -> Figure:
    figure, places = _by_pair(analysis)
    for axis, metric, pair in places:
        grid, levels = _grid(analysis.study, analysis.means(metric), pair), analysis.study.factors.get(pair[0], [""])
        image = axis.imshow(grid, cmap="viridis", aspect="auto")
        axis.set_yticks(range(len(levels)), map(brief, levels))
        axis.set_ylabel(analysis.study.short(pair[0]))
        axis.spines[:].set_visible(False)
        for (row, column), value in np.ndenumerate(grid):
            text, colour = ("none", "grey") if np.isnan(value) else (f"{value:.1f}", "black")
            colour = "white" if not np.isnan(value) and image.norm(value) < 0.6 else colour
            axis.text(column, row, text, ha="center", va="center", color=colour, size=11 if grid.size < 30 else 7)
    return figure


def _interaction(analysis: Analysis) -> Figure:
    (figure, places), study = _by_pair(analysis), analysis.study
    for axis, metric, pair in places:
        grid = _grid(study, analysis.means(metric), pair)
        runs = [_grid(study, _of_seed(analysis, metric, seed), pair) for seed in study.seeds]
        lines = []
        for row, means in enumerate(grid):
            across = np.arange(len(means)) + 0.04 * (row - (len(grid) - 1) / 2)
            lines += axis.plot(across, means, marker=_MARKERS[row % len(_MARKERS)], color=colour_of(row, len(grid)))
            for run in runs:
                axis.plot(across, run[row], ".", color=colour_of(row, len(grid)), alpha=0.35)
        axis.set_xlim(-0.3, grid.shape[1] - 0.7)
        if pair[0] and metric == metrics_of(study)[-1]:
            names = map(brief, study.factors[pair[0]])
            axis.legend(lines, names, title=study.short(pair[0]), loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _look(study: Study, cell: Cell) -> dict[str, Any]:
    """The first factor picks the colour, and the second the marker and the dashes."""
    first, second, *_ = [*(study.factors[key].index(cell.levels[key]) for key in _keys(study)), 0]
    return {
        "color": colour_of(first, len(study.factors[_keys(study)[0]])),
        "marker": _MARKERS[second % len(_MARKERS)],
        "linestyle": _DASHES[second % len(_DASHES)],
    }


def _legend(figure: Figure, study: Study, lines: bool) -> None:
    handles = {}
    for number, key in enumerate(_keys(study)[:2]):
        for cell in study.cells:
            shape = {"color": "grey"} | ({} if lines else {"linestyle": "none"})
            colour = {"marker": "", "linestyle": "-", "linewidth": 5}
            look: Any = _look(study, cell) | (shape if number else colour)
            handles[f"{study.short(key)} {brief(cell.levels[key])}"] = Line2D([], [], **look)
    columns = -(-len(handles) // _LEGEND_ROWS)
    figure.set_figwidth(figure.get_figwidth() + 1.8 * (columns - 1))
    figure.legend(handles.values(), list(handles), loc="outside right upper", ncols=columns)


def _cost(analysis: Analysis) -> Figure:
    study, metrics = analysis.study, metrics_of(analysis.study)
    figure, (axes,) = panels(1, len(metrics))
    for axis, metric in zip(axes, metrics, strict=True):
        means, summaries = analysis.means(metric), zip(study.cells, analysis.cells, strict=True)
        scored = [(cell, summary) for cell, summary in summaries if cell.name in means]
        points = {cell.name: (summary["step_device_hours"]["mean"], means[cell.name]) for cell, summary in scored}
        front = np.array([points[cell.name] for cell in analysis.front(metric)]).reshape(-1, 2)
        axis.step(*front.T, where="post", color="grey", linewidth=1)
        axis.plot(*front.T, "o", color="grey", markersize=12, fillstyle="none")
        for cell, summary in scored:
            axis.errorbar(*points[cell.name], summary[metric]["std"], elinewidth=0.8, **_look(study, cell))
        axis.set(xlabel="device-hours of training steps", title=f"{METRICS[metric]}, top-1 (%)")
        axis.set_xlim(0, 1.08 * max((hours for hours, _ in points.values()), default=1) or 1)
        axis.locator_params(axis="x", nbins=5)
    _legend(figure, study, lines=False)
    return figure


def _compute(analysis: Analysis) -> Figure:
    """Cells that differ only in their length are joined."""
    study, metrics = analysis.study, metrics_of(analysis.study)
    figure, (axes,) = panels(1, len(metrics))
    for axis, metric in zip(axes, metrics, strict=True):
        means, lines = analysis.means(metric), collections.defaultdict(list)
        for cell, summary in zip(study.cells, analysis.cells, strict=True):
            if cell.name in means:
                look = _look(study, cell)
                axis.errorbar(cell.flops, means[cell.name], summary[metric]["std"], elinewidth=0.8, **look)
                others = tuple(level for key, level in cell.levels.items() if key not in LENGTHS)
                lines[others].append((cell.flops, means[cell.name], look["color"]))
        for points in lines.values():
            flops, scores, colours = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            axis.plot(flops, scores, color=colours[0] if len(set(colours)) == 1 else "grey", linewidth=1)
        axis.set(xlabel="nominal FLOPs of pretraining", title=f"{METRICS[metric]}, top-1 (%)")
        axis.set_xlim(0, 1.08 * max(cell.flops for cell in study.cells))
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.locator_params(axis="x", nbins=5)
    _legend(figure, study, lines=False)
    return figure


def _curves(analysis: Analysis) -> Figure:
    figure, (axes,) = panels(1, 2)
    titles = {"knn_top1": "kNN, top-1 (%)", "loss": "pretext loss, which does not rank cells"}
    for cell, results in itertools.groupby(analysis.results, lambda result: result.cell):
        rows = [row for result in results if result.scores for row in read_rows(result.run.metrics)]
        for axis, name in zip(axes, titles, strict=True):
            values = collections.defaultdict(list)
            for row in rows:
                if name in row:
                    values[row["step"] * cell.epochs / cell.updates].append(row[name])
            look = _look(analysis.study, cell) | {"markersize": 3 * (len(values) < 15), "linewidth": 1.2}
            axis.plot(sorted(values), [statistics.fmean(values[epoch]) for epoch in sorted(values)], **look)
            axis.set(xlabel="epoch", title=titles[name])
    _legend(figure, analysis.study, lines=True)
    return figure
