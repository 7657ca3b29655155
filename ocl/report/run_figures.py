"""One run's figures."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from ocl.report.page import grid_of_panels, panels
from ocl.runs.clock import PHASES
from ocl.runs.console import duration

_CURVES = {
    "knn_top1": "kNN, top-1 (%)",
    "top1": "top-1 (%)",
    "loss": "loss",
    "rankme": "RankMe",
    "learning_rate": "learning rate",
    "grad_norm": "gradient norm",
    "images_per_second": "images a second",
}


def curves(rows: Sequence[Mapping[str, float]]) -> Figure | None:
    names = [name for name in _CURVES if any(name in row for row in rows)]
    if not names:
        return None
    figure, axes = grid_of_panels(len(names))
    for axis, name in zip(axes, names, strict=True):
        steps, values = zip(*((row["step"], row[name]) for row in rows if name in row), strict=True)
        axis.plot(steps, values, marker="o" if len(steps) < 30 else "", markersize=3, linewidth=1.2)
        axis.set(title=_CURVES[name], xlabel="step")
        axis.locator_params(axis="x", nbins=5, integer=True)
    return figure


def time_spent(hours_by_phase: Mapping[str, float]) -> Figure:
    figure, ((axis,),) = panels(1, 1, width=9.3)
    figure.set_figheight(2)
    total = sum(hours_by_phase.values()) or 1
    bars = axis.barh([PHASES[phase] for phase in hours_by_phase], list(hours_by_phase.values()))
    axis.bar_label(
        bars, [f"{duration(3600 * spent)} ({spent / total:.0%})" for spent in hours_by_phase.values()], padding=4
    )
    axis.set(xlabel="wall-clock hours", xlim=(0, 1.2 * max(hours_by_phase.values()) or 1))
    axis.invert_yaxis()
    return figure
