"""The page of `ocl analyze robustness`."""

from matplotlib.figure import Figure

from ocl.report.analyses.contents import Contents, Results, Section, by_sign, column, lowest, middle_k
from ocl.report.analyses.plots import legend, line, sheet, style_of
from ocl.report.measures import Result
from ocl.report.page import panels

_PERTURBATIONS = {
    "blur": ("blur", "kernel/sigma, in pixels"),
    "guided": ("guided occlusion", "patches hidden (%)"),
    "random": ("random occlusion", "patches hidden (%)"),
}
_ALIGNMENTS = {
    "all images": "alignment",
    "rightly classified": "alignment_when_right",
    "wrongly classified": "alignment_when_wrong",
}
_SHOWN = [("blur", "5/1"), ("blur", "11/5"), ("guided", 30), ("guided", 70), ("random", 70)]


def contents(results: Results) -> Contents:
    """Returns the page's findings, table and figures."""
    columns = {
        "clean, top-1 (%)": column("top1"),
        "worst blur": column("perturbed_top1", pick=lowest, perturbation="blur"),
        "half hidden, guided": column("perturbed_top1", perturbation="guided", level=50),
        "half hidden, random": column("perturbed_top1", perturbation="random", level=50),
        "90% hidden, guided": column("perturbed_top1", perturbation="guided", level=90),
    }
    pictures, ks = results[0].pictures, " or ".join(dict.fromkeys(str(middle_k(result)) for result in results))
    changed = [(f"{kind} {level}", pictures["changed"][kind, level]) for kind, level in _SHOWN]
    examples = sheet([("clean", pictures["images"]), *changed])
    sections = [
        Section(
            "Accuracy",
            _figure(results, {"top-1 (%)": "perturbed_top1"}, "top1"),
            "The linear probe learns from clean images alone, and the dotted lines are its accuracy on them. Guided "
            "occlusion paints over the patches that the encoder's own rollout ranks highest.",
        ),
        Section(
            "Directional alignment",
            _figure(results, _ALIGNMENTS, "alignment_unrelated"),
            "The cosine of an image's clean and perturbed mean patch. The dotted lines are for two different images.",
        ),
        Section(
            "Feature retention",
            _figure(results, {"retained (%)": "retention"}),
            f"A head's feature is common if it is among the k = {ks} largest in 60% of a class's images. The figure "
            "shows the share of the clean common features that stay common. The CSV has the other values of k.",
        ),
        Section(f"The perturbations, as {results[0].label} guides them", examples),
    ]
    return Contents("What do blur and occlusion do?", list(map(_finding, results)), columns, sections)


def _finding(result: Result) -> str:
    gap, hidden = result.one("guided_against_random"), result.one("perturbed_top1", perturbation="guided", level=90)
    (blurred,) = lowest(result.all("perturbed_top1", perturbation="blur"))
    verdict = by_sign(gap, "hurts less than", "hurts more than", "is not clearly different from")
    return (
        f"{result.label}: accuracy goes from {result.one('top1').value:.1f}% to {blurred.value:.1f}% "
        f"under the worst blur, and to {hidden.value:.1f}% with nine tenths hidden. Guided occlusion {verdict} "
        f"random: {gap.format('+.1f', ' points')}, over all levels."
    )


def _figure(results: Results, rows: dict[str, str], reference: str = "") -> Figure:
    """Plots a row of panels for each measure in `rows`. The `reference` measure is drawn as dotted lines."""
    figure, axes = panels(len(rows), len(_PERTURBATIONS), width=3.1, height=2.5, sharey=True)
    for (ylabel, name), row in zip(rows.items(), axes, strict=True):
        row[0].set_ylabel(ylabel)
        for axis, (kind, (title, across)) in zip(row, _PERTURBATIONS.items(), strict=True):
            levels = [each.at["level"] for each in results[0].all("perturbed_top1", perturbation=kind)]
            for result in results:
                at = {"k": middle_k(result)} if name == "retention" else {}
                points, style = result.all(name, perturbation=kind, **at), style_of(result, results)
                line(axis, points, [levels.index(point.at["level"]) for point in points], **style)
                for each in result.all(reference):
                    axis.axhline(each.value, color=style["color"], linestyle=":", linewidth=1)
            axis.set_xticks(range(len(levels)), list(map(str, levels)), rotation=60 if kind == "blur" else 0)
            axis.set(title=title, xlabel=across)
    return legend(figure, results)
