"""What an audit's report has beyond a study's: loss, transfer and compute apart, beside the limits of any model."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ocl.report.analyses.plots import sheet
from ocl.report.page import colour_of, grid_of_panels, legend_above
from ocl.report.tables import mean_and_deviation
from ocl.runs.files import read_rows
from ocl.study.findings import Analysis
from ocl.study.folder import StudyFolder

Row = dict[str, Any]

_CLEAR = 4  # deviations between seeds: the best of several cells is flattered by its luck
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
        lowest = min(cells, key=lambda cell: cell["loss"]["mean"])
        best = max([lowest, *cells], key=lambda cell: cell["linear_top1"]["mean"])
        spreads = [spread for cell in cells if (spread := cell["linear_top1"]["std"]) is not None]
        gap = best["linear_top1"]["mean"] - lowest["linear_top1"]["mean"]
        if best is lowest:
            verdict = "the lowest pretext loss has the best probe too"
        elif not spreads:
            verdict = "with one seed, the lowest pretext loss is not where the probe is best"
        elif gap > _CLEAR * statistics.fmean(spread**2 for spread in spreads) ** 0.5:
            verdict = "the lowest pretext loss does not mark the best features"
        else:
            verdict = "the lowest pretext loss is not clearly worse than the best"
        compared = [lowest] if best is lowest else [lowest, best]
        told.append(f"{objective}: {verdict}. {'. '.join(map(_in_words, compared))}.")
    return told


def _in_words(cell: Row) -> str:
    where = "texture {texture}, redundancy {redundancy}, {mask}".format(**cell["levels"])
    return f"Loss {cell['loss']['mean']:.2f} scores {mean_and_deviation(cell['linear_top1'])}% ({where})"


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
    figure, axes = grid_of_panels(len(objectives), height=2.6)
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
    return legend_above(figure, [(name, plain | look) for name, look in looks.items()])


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
