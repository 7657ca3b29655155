"""The page of `ocl analyze subspaces`."""

from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ocl.report.analyses.contents import Contents, Results, Section, by_sign, column, last, middle_k
from ocl.report.analyses.plots import legend, line, sheet, style_of
from ocl.report.measures import Result
from ocl.report.page import brief, grid_of_panels, panels
from ocl.study.grouping import grouped

_NAMED = 20  # The t-SNE maps have distinct colours, and a legend, for at most this many classes.


def contents(results: Results) -> Contents:
    """Returns the page's findings, table and figures."""
    first, k = results[0], middle_k(results[0])
    columns = {
        f"angle at k = {k}, first layer (°)": column("angle", layer=1, k=k),
        "last layer": column("angle", pick=last, k=k),
        "beyond one class's halves": column("angle_excess", "+.1f", last, k=k),
        "kNN, first layer (%)": column("layer_knn_top1", layer=1),
        "last layer (%)": column("knn_top1"),
    }
    caption = (
        "The smallest principal angle of two classes' subspaces of k dimensions, averaged over all pairs. "
        "A subspace holds the leading right singular vectors of a class's patch tokens, which are not centred."
    )
    sections = [Section("Angles between classes", _by_k(results, "angle"), caption)]
    if all(result.all("angle_excess") for result in results):
        caption = (
            "Any two samples of images differ by an angle, which is larger for small samples. This is the angle "
            "between halves of two classes, minus that between the halves of one. At zero, the class plays no part."
        )
        sections.append(Section("How much of that is the class", _by_k(results, "angle_excess"), caption))
    examples = sheet([("", first.pictures["images"])], list(map(brief, first.pictures["names"])))
    sections += [_accuracy(results), _maps(results), Section("Some of the images", examples)]
    return Contents("Do the classes move apart with depth?", [_finding(each, k) for each in results], columns, sections)


def _finding(result: Result, k: int) -> str:
    words = "grows", "shrinks", "does not clearly change"
    verdicts = grouped((by_sign(growth, *words), str(growth.at["k"])) for growth in result.all("angle_growth"))
    trend = ", and ".join(f"{verdict} for k = {', '.join(ks)}" for verdict, ks in verdicts.items())
    knn = result.all("layer_knn_top1")
    best = max(reversed(knn), key=lambda layer: layer.value)
    widest = max(result.all("angle", k=k), key=lambda layer: layer.value)
    angles = (
        f"from the first layer to the last, the angle between classes {trend}. "
        f"At k = {k}, it is widest in layer {widest.at['layer']}, at {widest.value:.1f}°. "
    )
    accuracy = f"kNN is best in layer {best.at['layer']}, at {best.value:.1f}%."
    return f"{result.label}: {angles if len(knn) > 1 else ''}{accuracy}"


def _by_layer(axis: Any, results: Results, name: str, **at: int) -> None:
    for result in results:
        line(axis, result.all(name, **at), "layer", **style_of(result, results))
    axis.set_xlabel("layer")
    axis.locator_params(axis="x", integer=True)


def _accuracy(results: Results) -> Section:
    figure, ((axis,),) = panels(1, 1, width=6)
    _by_layer(axis, results, "layer_knn_top1")
    axis.set(title="kNN, top-1 (%)", ylim=(0, 101))
    token = "CLS" if results[0].facts["pool"] == "cls" else "mean patch"
    return Section("Accuracy by layer", legend(figure, results), f"From each layer's {token}, after the last norm.")


def _by_k(results: Results, name: str) -> Figure:
    ks = results[0].facts["ks"]
    figure, axes = grid_of_panels(len(ks), height=2.4)
    for axis, k in zip(axes, ks, strict=True):
        _by_layer(axis, results, name, k=k)
        axis.axhline(0, color="black", linewidth=0.6)
        axis.set(title=f"k = {k}", ylabel="degrees")
    return legend(figure, results)


def _maps(results: Results) -> Section:
    classes = results[0].pictures["classes"]
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    colours = {label: palette(number % _NAMED) for number, label in enumerate(classes)}
    figure, axes = panels(len(results), max(len(result.pictures["maps"]) for result in results), width=2.3)
    figure.set_figheight(max(2.1 * len(results), 0.2 * min(len(classes), _NAMED)))
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    for result, row in zip(results, axes, strict=True):
        row[0].set_ylabel(brief(result.label, 28))
        for axis, (layer, places) in zip(row, result.pictures["maps"].items(), strict=False):
            axis.scatter(*places.T, s=9, linewidths=0, color=[colours[label] for label in result.pictures["labels"]])
            axis.set_title(f"layer {layer}")
    if len(classes) <= _NAMED:
        marks = [Line2D([], [], marker="o", linestyle="none", color=colour) for colour in colours.values()]
        figure.legend(marks, list(map(brief, classes.values())), loc="outside right upper")
    caption = "The same features. Only the distances between close points mean anything."
    return Section("t-SNE by layer", figure, caption)
