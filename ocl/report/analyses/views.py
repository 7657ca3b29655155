"""The page of `ocl analyze views`."""

from collections.abc import Iterator

from ocl.report.analyses.contents import Contents, Results, Section, column, title_of, trained
from ocl.report.analyses.plots import dots, legend, line, sheet, style_of
from ocl.report.measures import Result
from ocl.report.page import DOTTED, panels
from ocl.runs.console import counted

_CHANGES = {"as drawn": "none", "B recoloured": "recoloured", "B cropped apart": "cropped"}
_CLASSES = {
    "same class": "same_class",
    "same, for unrelated views": "same_class_unrelated",
    "both right": "both_right",
    "one view right": "view_top1",
    "whole image right": "whole_top1",
}
_PAIRS = ("random split", "one on each", "unrelated")


def contents(results: Results) -> Contents:
    """Returns the page's findings, cautions, table and figures."""
    first = results[0]
    columns = {
        "same class (%)": column("same_class"),
        "both right (%)": column("both_right"),
        "smaller coverage": column("min_coverage_mean", ".2f"),
        "matched (%)": column("matched", cue="encoder", change="none"),
        "matched, B recoloured": column("matched", cue="encoder", change="recoloured"),
        "matched, B cropped apart": column("matched", cue="encoder", change="cropped"),
    }
    # Each section is drawn only if its measure was taken.
    uses = {_classes: "same_class", _matching: "matched", _coverage: "object_share", _two_objects: "two_objects_cosine"}
    sections = [draw(results) for draw, name in uses.items() if first.all(name)]
    masking = f"{first.setting['mask']} masks at {first.setting['mask_ratio']:g}"
    sections.append(Section(f"One draw, with {masking}", sheet(list(first.pictures.items()))))
    return Contents("Do two views show the same thing?", [*_findings(results)], columns, sections, [*_cautions(first)])


def _cautions(result: Result) -> Iterator[str]:
    if "object_examples" not in (facts := result.facts):
        return
    if lacking := facts["examples"] - facts["object_examples"]:
        yield f"Coverage leaves out {counted(lacking, 'image')} with no box, none of the class, or no usable mask."
    if empty := facts["examples_with_no_object_patch"]:
        yield f"In {counted(empty, 'image')}, no patch's centre lies on the object, so the coverage is zero."
    if 2 * (full := facts["examples_all_object"]) > facts["object_examples"]:
        yield f"In {counted(full, 'image')}, every patch is on the object. Class masks need --object-class."


def _findings(results: Results) -> Iterator[str]:
    """Describes the results under the first masking. The summary table has the other maskings."""
    first = results[0]
    for result in (result for result in results if result.setting == first.setting):
        plain, recoloured, cropped = (each.value for each in result.all("matched", cue="encoder"))
        start = "it"
        if result.all("same_class"):
            same, other, right = (result.one(name).value for name in list(_CLASSES.values())[:3])
            start = (
                f"both views get the same class in {same:.1f}% of pairs (unrelated views: {other:.1f}%), and "
                f"the right class in {right:.1f}%. It"
            )
        yield (
            f"{title_of(result, results)}: {start} matches {plain:.1f}% of views, {recoloured:.1f}% when one view is "
            f"recoloured, and {cropped:.1f}% when one view is cropped apart."
        )
    colour, chance = first.one("matched", cue="colour", change="none"), first.facts["matched_by_chance"]
    verdict = "Colour is a shortcut" if (colour.low or 0) > 2 * chance else "Colour is no clear shortcut"
    yield f"{verdict}: its statistics alone match {colour.value:.1f}% of views, where chance is {chance:.3g}%."
    if first.all("min_coverage_mean"):
        least, whole = first.one("min_coverage_mean"), first.one("object_share")
        low, none = (100 * first.one(name).value for name in ("low_coverage_share", "no_coverage_share"))
        yield (
            f"In {counted(least.images, 'image')}, the object has on average {whole.value:.2f} of the patches, and "
            f"{least.value:.2f} of a pair's poorer view. That is below 0.2 in {low:.1f}% of pairs, and zero in "
            f"{none:.1f}%."
        )
    if cosines := [each.value for each in first.all("two_objects_cosine")]:
        unrelated = f" Unrelated views have {cosines[2]:z.2f}." if cosines[2:] else ""
        yield (
            f"In pictures of two objects, {first.label}'s views have a cosine of {cosines[0]:z.2f} when split at "
            f"random, and {cosines[1]:z.2f} with one view on each object.{unrelated}"
        )


def _classes(results: Results) -> Section:
    figure, ((axis,),) = panels(1, 1, width=8.5, height=2.5)
    dots(axis, results, {title: (name, {}) for title, name in _CLASSES.items()})
    axis.set(ylabel="percent", ylim=(0, 100))
    caption = "A linear probe that was fitted on views predicts each view's class. Whole images have their own probe."
    return Section("The class of each view", legend(figure, results), caption)


def _matching(results: Results) -> Section:
    (figure, (axes,)), facts = panels(1, 2), results[0].facts
    for axis, cue, title in zip(axes, ("encoder", "colour"), ("by the encoder", "by colour alone"), strict=True):
        dots(axis, results, {name: ("matched", {"cue": cue, "change": change}) for name, change in _CHANGES.items()})
        axis.axhline(facts["matched_by_chance"], **DOTTED)
        axis.set(title=f"views matched {title} (%)", ylim=(0, 100))
    caption = (
        f"How often view A's nearest view B, among {facts['candidates']} images, is from the same image. The dotted "
        "line is chance. Colour statistics are a histogram of each channel of a view, and need no encoder."
    )
    return Section("The shortcut", legend(figure, results), caption)


def _coverage(results: Results) -> Section:
    figure, ((spread, shares),) = panels(1, 2)
    for result in trained(results):
        bins = result.all("min_coverage_distribution")
        line(spread, bins, [each.at["from"] + 0.5 / len(bins) for each in bins], **style_of(result, results))
    spread.axvline(0.2, **DOTTED)
    spread.set(title="share of pairs, in tenths", xlabel="the smaller of two coverages", xlim=(0, 1), ylim=(0, None))
    names = {"a view's": "coverage_mean", "the smaller": "min_coverage_mean"}
    names |= {"pairs below 0.2": "low_coverage_share", "pairs at 0": "no_coverage_share"}
    dots(shares, results, {title: (name, {}) for title, name in names.items()})
    shares.set(title="mean coverage, and shares of pairs", ylim=(0, 1))
    caption = "A view's coverage is the share of its patches whose centre lies on the object. The dotted line is 0.2."
    return Section("Coverage of the object", legend(figure, results), caption)


def _two_objects(results: Results) -> Section:
    titles = {"two_objects_cosine": "cosine of the views", "two_objects_same_class": "same class (%)"}
    titles = {name: title for name, title in titles.items() if results[0].all(name)}
    figure, (axes,) = panels(1, len(titles))
    for axis, (name, title) in zip(axes, titles.items(), strict=True):
        dots(axis, results, {pair: (name, {"pair": pair}) for pair in _PAIRS})
        axis.set_title(title)
    caption = (
        "Each picture joins the middles of two images. Its views are a random split, or one view from each half. "
        "Unrelated views come from two such pictures, with no class in common."
    )
    return Section("The hard case: two objects", legend(figure, results), caption)
