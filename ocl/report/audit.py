"""What an audit's report has beyond a study's: loss, transfer and compute apart, beside the limits of any model."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from ocl.report.analyses.plots import sheet
from ocl.report.page import colour_of, grid_of_panels
from ocl.runs.files import read_rows
from ocl.study.findings import Analysis
from ocl.study.folder import StudyFolder

Row = dict[str, Any]

_SHOWN = 3  # of each class
_MARKERS = "os^DvPX*"


def audit_rows(analysis: Analysis, limits: Mapping[str, Row]) -> list[Row]:
    """Each cell's summary, with its limits, its operations and its kNN accuracy before training."""
    before: dict[str, list[float]] = {cell.name: [] for cell in analysis.study.cells}
    for result in analysis.results:
        if result.scores and (first := read_rows(result.run.metrics)[0])["step"] == 0:
            before[result.cell.name].append(first["knn_top1"])
    return [
        summary
        | limits[cell.name]
        | {
            "nominal_flops": cell.flops,
            "untrained_knn_top1": statistics.fmean(before[cell.name]) if before[cell.name] else None,
        }
        for cell, summary in zip(analysis.study.cells, analysis.cells, strict=True)
    ]


def verdicts(rows: Sequence[Row]) -> list[str]:
    """For each objective, whether picking a cell by its loss would have picked the best features."""
    told = []
    for objective, cells in _by(rows, "objective").items():
        if len(cells := [cell for cell in cells if cell["loss"]["seeds"]]) < 2:
            continue
        lowest, best = (
            min(cells, key=lambda cell: cell["loss"]["mean"]),
            max(cells, key=lambda cell: cell["linear_top1"]["mean"]),
        )
        (loss, score), (other_loss, top) = (
            (cell["loss"]["mean"], cell["linear_top1"]["mean"]) for cell in (lowest, best)
        )
        ending = (
            "which is the best"
            if score == top
            else f"and the best cell scores {top:.1f}% at a loss of {other_loss:.2f}"
        )
        told.append(f"{objective}: the cell with the lowest pretext loss ({loss:.2f}) scores {score:.1f}%, {ending}.")
    return told


def distinct(rows: Sequence[Row], *factors: str) -> list[Row]:
    """The first row of each combination of these factors' levels."""
    return [cells[0] for cells in _by(rows, *factors).values()]


def _by(rows: Sequence[Row], *factors: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(", ".join(row["levels"][factor] for factor in factors), []).append(row)
    return groups


def loss_against_transfer(rows: Sequence[Row]) -> Figure:
    """Each objective has its own panel, as their losses are not comparable."""
    objectives, textures, copies = _by(rows, "objective"), list(_by(rows, "texture")), list(_by(rows, "redundancy"))
    looks: dict[str, dict[str, Any]] = {"mask block": {"fillstyle": "none"}} if "block" in _by(rows, "mask") else {}
    looks |= {f"texture {level}": {"color": colour_of(at, len(textures))} for at, level in enumerate(textures)}
    looks |= {f"redundancy {level}": {"marker": marker} for level, marker in zip(copies, itertools.cycle(_MARKERS))}
    figure, axes = grid_of_panels(len(objectives), height=2.8)
    for axis, (objective, cells) in zip(axes, objectives.items(), strict=True):
        for cell in (cell for cell in cells if cell["loss"]["seeds"]):
            style = {
                key: value for pair in cell["levels"].items() for key, value in looks.get(" ".join(pair), {}).items()
            }
            loss, score = cell["loss"], cell["linear_top1"]
            axis.errorbar(loss["mean"], score["mean"], score["std"], loss["std"], elinewidth=0.8, **style)
        axis.axhline(50, color="black", linestyle=":", linewidth=1)
        axis.set(title=objective, xlabel="pretext loss", ylabel="linear probe, top-1 (%)", ylim=(44, 103))
    plain: dict[str, Any] = {"color": "grey", "marker": "o", "linestyle": "none"}
    figure.legend(
        [Line2D([], [], **plain | look) for look in looks.values()], list(looks), loc="outside upper center", ncols=5
    )
    return figure


def examples(folder: StudyFolder, rows: Sequence[Row]) -> Figure | None:
    """None if the images have been deleted."""
    shown = []
    for row in distinct(rows, "texture", "redundancy"):
        classes = [
            sorted((folder.audit_images / row["images"] / name).glob("*.png"))[:_SHOWN] for name in row["classes"]
        ]
        if all(classes):
            pictures = [np.asarray(Image.open(path)) for paths in classes for path in paths]
            shown.append(("texture {texture}, redundancy {redundancy}".format(**row["levels"]), pictures))
    titles = [name for name in rows[0]["classes"] for _ in range(_SHOWN)]
    return sheet(shown, titles, cmap="gray", vmin=32, vmax=223) if shown else None
