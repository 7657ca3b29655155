"""The page of `ocl analyze subspaces`."""

from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ocl.report.analyses.plots import legend, lines, sheet
from ocl.report.analyses.story import Column, Section, Story, by_sign, column
from ocl.report.measures import Result
from ocl.report.page import brief, grid_of_panels, panels

_NAMED = 20  # classes that t-SNE's colours can tell apart


def story(results: Sequence[Result]) -> Story:
    first = results[0]
    k = first.facts["ks"][len(first.facts["ks"]) // 2]
    columns = {
        f"angle at k = {k}, first layer (°)": column("angle", layer=1, k=k),
        "last layer": Column(lambda result: result.all("angle", k=k)[-1:]),
        "beyond one class's halves": Column(lambda result: result.all("angle_excess", k=k)[-1:], "+.1f"),
        "kNN, first layer (%)": column("layer_knn_top1", layer=1),
        "last layer (%)": column("knn_top1"),
    }
    knn, ((axis,),) = panels(1, 1, width=6)
    lines(axis, results, "layer_knn_top1", "layer")
    axis.set(title="kNN, top-1 (%)", ylim=(0, 101))
    sections = [
        Section(
            "Angles between classes",
            _by_k(results, "angle"),
            "The smallest principal angle of two classes' subspaces of k dimensions, averaged over all pairs. "
            "A subspace holds the leading right singular vectors of a class's patch tokens, which are not centred.",
        ),
        Section(
            "Accuracy by layer",
            legend(knn, results),
            f"From each layer's {'CLS' if first.facts['pool'] == 'cls' else 'mean patch'}, after the last norm.",
        ),
        Section("t-SNE by layer", _maps(results), "The same features. Only what lies close together means anything."),
        Section(
            "Some of the images", sheet([("", first.pictures["images"])], list(map(brief, first.pictures["names"]))), ""
        ),
    ]
    if all(result.all("angle_excess") for result in results):
        note = (
            "Any two samples of images have an angle, and a larger one if they are few. This is the angle between "
            "halves of two classes, less that between the halves of one. Zero means that the class has no part in it."
        )
        sections.insert(1, Section("How much of that is the class", _by_k(results, "angle_excess"), note))
    return Story(
        "Do the classes move apart with depth?", [_finding(result, k) for result in results], columns, sections
    )


def _finding(result: Result, k: int) -> str:
    verdicts: dict[str, list[str]] = {}
    for growth in result.all("angle_growth"):
        verdicts.setdefault(by_sign(growth, "grows", "shrinks", "does not clearly change"), []).append(
            str(growth.at["k"])
        )
    told = ", and ".join(f"{verdict} for k = {', '.join(ks)}" for verdict, ks in verdicts.items())
    knn = result.all("layer_knn_top1")
    best = max(reversed(knn), key=lambda layer: layer.value)
    widest = max(result.all("angle", k=k), key=lambda layer: layer.value)
    angles = (
        f"from the first layer to the last, the angle between classes {told}. "
        f"At k = {k}, it is widest in layer {widest.at['layer']}, at {widest.value:.1f}°. "
    ) * (len(knn) > 1)
    return f"{result.label}: {angles}kNN is best in layer {best.at['layer']}, at {best.value:.1f}%."


def _by_k(results: Sequence[Result], name: str) -> Figure:
    ks = results[0].facts["ks"]
    figure, axes = grid_of_panels(len(ks), height=2.4)
    for axis, k in zip(axes, ks, strict=True):
        lines(axis, results, name, "layer", k=k)
        axis.axhline(0, color="black", linewidth=0.6)
        axis.set(title=f"k = {k}", ylabel="degrees")
    return legend(figure, results)


def _maps(results: Sequence[Result]) -> Figure:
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
    return figure
