"""The page of `ocl analyze robustness`."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.figure import Figure

from ocl.report.analyses.plots import legend, line, look, sheet
from ocl.report.analyses.story import Column, Section, Story, by_sign, column
from ocl.report.measures import Measure, Result
from ocl.report.page import panels

_PERTURBATIONS = {
    "blur": ("blur", "kernel/sigma, in pixels"),
    "guided": ("guided occlusion", "patches hidden (%)"),
    "random": ("random occlusion", "patches hidden (%)"),
}
_SHOWN = [("blur", "5/1"), ("blur", "11/5"), ("guided", 30), ("guided", 70), ("random", 70)]

Series = Callable[[Result, str], list[Measure]]


def story(results: Sequence[Result]) -> Story:
    columns = {
        "clean, top-1 (%)": column("top1"),
        "worst blur": Column(lambda result: [_worst_blur(result)]),
        "half hidden, guided": column("perturbed_top1", perturbation="guided", level=50),
        "half hidden, random": column("perturbed_top1", perturbation="random", level=50),
        "90% hidden, guided": column("perturbed_top1", perturbation="guided", level=90),
    }
    pictures, ks = results[0].pictures, [result.facts["ks"][len(result.facts["ks"]) // 2] for result in results]
    middle = {id(result): k for result, k in zip(results, ks, strict=True)}
    rows = [
        ("clean", pictures["images"]),
        *((f"{kind} {level}", pictures["changed"][kind, level]) for kind, level in _SHOWN),
    ]
    sections = [
        Section(
            "Accuracy",
            _figure(results, {"top-1 (%)": _series("perturbed_top1")}, "top1"),
            "The linear probe learns from clean images alone, and the dotted lines are its accuracy on them. Guided "
            "occlusion paints over the patches that the encoder's own rollout ranks highest.",
        ),
        Section(
            "Directional alignment",
            _figure(
                results,
                {
                    "all images": _series("alignment"),
                    "rightly classified": _series("alignment_when_right"),
                    "wrongly classified": _series("alignment_when_wrong"),
                },
                "alignment_unrelated",
            ),
            "The cosine of an image's clean and perturbed mean patch. The dotted lines are for two different images.",
        ),
        Section(
            "Feature retention",
            _figure(
                results,
                {"retained (%)": lambda result, kind: result.all("retention", perturbation=kind, k=middle[id(result)])},
            ),
            f"A head's feature is common if it is among the k = {' or '.join(map(str, dict.fromkeys(ks)))} largest in "
            "60% of a class's images. This is the share of the clean common features that stay common. The CSV has "
            "the other values of k.",
        ),
        Section(f"The perturbations, as {results[0].label} guides them", sheet(rows), ""),
    ]
    return Story("What do blur and occlusion do?", list(map(_finding, results)), columns, sections)


def _worst_blur(result: Result) -> Measure:
    return min(result.all("perturbed_top1", perturbation="blur"), key=lambda each: each.value)


def _finding(result: Result) -> str:
    gap, hidden = result.one("guided_against_random"), result.one("perturbed_top1", perturbation="guided", level=90)
    verdict = by_sign(gap, "hurts less than", "hurts more than", "is not clearly different from")
    return (
        f"{result.label}: accuracy goes from {result.one('top1').value:.1f}% to {_worst_blur(result).value:.1f}% "
        f"under the worst blur, and to {hidden.value:.1f}% with nine tenths hidden. Guided occlusion {verdict} "
        f"random: {gap.told('+.1f', ' points')}, over all levels."
    )


def _series(name: str) -> Series:
    return lambda result, kind: result.all(name, perturbation=kind)


def _figure(results: Sequence[Result], rows: dict[str, Series], reference: str = "") -> Figure:
    figure, axes = panels(len(rows), len(_PERTURBATIONS), width=3.1)
    figure.set_figheight(2.5 * len(rows))
    for (name, series), row in zip(rows.items(), axes, strict=True):
        row[0].set_ylabel(name)
        for axis, (kind, (title, across)) in zip(row, _PERTURBATIONS.items(), strict=True):
            levels: list[Any] = [each.at["level"] for each in results[0].all("perturbed_top1", perturbation=kind)]
            for result in results:
                points, style = series(result, kind), look(result, results)
                line(axis, points, [levels.index(point.at["level"]) for point in points], **style)
                for each in result.all(reference):
                    axis.axhline(each.value, color=style["color"], linestyle=":", linewidth=1)
            axis.set_xticks(range(len(levels)), list(map(str, levels)), rotation=60 * (kind == "blur"))
            axis.set(title=title, xlabel=across)
            if axis is not axes[0, 0]:
                axis.sharey(axes[0, 0])
    axes[0, 0].autoscale(axis="y")
    return legend(figure, results)
