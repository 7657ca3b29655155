"""The page of `ocl analyze views`."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from ocl.report.analyses.plots import dots, legend, line, look, sheet
from ocl.report.analyses.story import Section, Story, column, title_of, trained
from ocl.report.measures import Result
from ocl.report.page import panels
from ocl.runs.console import counted

_CHANGES = {"as drawn": "none", "B recoloured": "recoloured", "B cropped apart": "cropped"}
_PAIRS = ("random split", "one on each", "unrelated")


def story(results: Sequence[Result]) -> Story:
    first = results[0]
    columns = {
        "same class (%)": column("same_class"),
        "both right (%)": column("both_right"),
        "smaller coverage": column("min_coverage_mean", ".2f"),
        "matched (%)": column("matched", cue="encoder", change="none"),
        "matched, B recoloured": column("matched", cue="encoder", change="recoloured"),
        "matched, B cropped apart": column("matched", cue="encoder", change="cropped"),
    }
    sections = [
        Section(
            "The shortcut",
            _matching(results),
            f"How often view A's nearest B, among those of {first.facts['candidates']} images, is its own. The dotted "
            "line is chance. Colour statistics are a histogram of each channel of a view, and need no encoder.",
        )
    ]
    if first.all("same_class"):
        note = "A linear probe that learnt from views names each view's class. Whole images have a probe of their own."
        sections.insert(0, Section("The class of each view", _classes(results), note))
    if first.all("min_coverage_mean"):
        note = "A view's coverage is the share of its patches whose centre lies on the object. The dotted line is 0.2."
        sections.append(Section("Coverage of the object", _coverage(results), note))
    if first.all("two_objects_cosine"):
        note = (
            "Each picture joins the middles of two images. Its views are a random split, or one from each half. "
            "Unrelated views come from two such pictures, with no class in common."
        )
        sections.append(Section("The hard case: two objects", _two_objects(results), note))
    masking = f"{first.setting['mask']} masks at {first.setting['mask_ratio']:g}"
    sections.append(Section(f"One draw, with {masking}", sheet(list(first.pictures.items())), ""))
    return Story("Do two views show the same thing?", _findings(results), columns, sections, _cautions(first.facts))


def _cautions(facts: Mapping[str, Any]) -> list[str]:
    if "object_examples" not in facts:
        return []
    told = []
    if lacking := facts["examples"] - facts["object_examples"]:
        told.append(
            f"Coverage leaves out {counted(lacking, 'image')} with no box, none of the class, or no usable mask."
        )
    if empty := facts["examples_with_no_object_patch"]:
        told.append(f"In {counted(empty, 'image')}, no patch's centre lies on the object, so the coverage is zero.")
    if 2 * (full := facts["examples_all_object"]) > facts["object_examples"]:
        told.append(f"In {counted(full, 'image')}, every patch is on the object. Class masks need --object-class.")
    return told


def _findings(results: Sequence[Result]) -> list[str]:
    """In full for the first masking. The table has the others."""
    first, told = results[0], []
    at_first = [result for result in results if result.setting == first.setting]
    for result in at_first:
        matched = [result.one("matched", cue="encoder", change=change).value for change in _CHANGES.values()]
        classes = ""
        if result.all("same_class"):
            same, chance, right = (
                result.one(name).value for name in ("same_class", "same_class_unrelated", "both_right")
            )
            classes = (
                f"both views get the same class in {same:.1f}% of pairs (unrelated views: {chance:.1f}%), and "
                f"the right one in {right:.1f}%. "
            )
        told.append(
            f"{title_of(result, results)}: {classes}{'I' if classes else 'i'}t matches {matched[0]:.1f}% of views, "
            f"{matched[1]:.1f}% when one is recoloured, and {matched[2]:.1f}% when one is cropped apart."
        )
    colour, chance = first.one("matched", cue="colour", change="none").value, first.facts["matched_by_chance"]
    is_open = (first.one("matched", cue="colour", change="none").low or 0) > 2 * chance
    verdict = "Colour is a shortcut" if is_open else "Colour is no clear shortcut"
    told.append(f"{verdict}: its statistics alone match {colour:.1f}% of views, where chance is {chance:.3g}%.")
    if first.all("min_coverage_mean"):
        least, whole = first.one("min_coverage_mean"), first.one("object_share")
        low, none = (100 * first.one(name).value for name in ("low_coverage_share", "no_coverage_share"))
        told.append(
            f"In {counted(least.images, 'image')}, the object has on average {whole.value:.2f} of the patches, and "
            f"{least.value:.2f} of a pair's poorer view. That is below 0.2 in {low:.1f}% of pairs, and zero in "
            f"{none:.1f}%."
        )
    if cosines := [each.value for each in first.all("two_objects_cosine")]:
        told.append(
            f"In pictures of two objects, {first.label}'s views have a cosine of {cosines[0]:z.2f} when split at "
            f"random, and {cosines[1]:z.2f} with one on each object."
            + "".join(f" Unrelated views have {unrelated:z.2f}." for unrelated in cosines[2:])
        )
    return told


def _classes(results: Sequence[Result]) -> Figure:
    figure, ((axis,),) = panels(1, 1, width=8.5)
    names = {
        "same class": "same_class",
        "same, for unrelated views": "same_class_unrelated",
        "both right": "both_right",
        "one view right": "view_top1",
        "whole image right": "whole_top1",
    }
    dots(axis, results, {title: (name, {}) for title, name in names.items()})
    axis.set(ylabel="percent", ylim=(0, 100))
    figure.set_figheight(2.5)
    return legend(figure, results)


def _matching(results: Sequence[Result]) -> Figure:
    figure, (axes,) = panels(1, 2)
    for axis, (cue, title) in zip(
        axes, {"encoder": "by the encoder", "colour": "by colour alone"}.items(), strict=True
    ):
        dots(axis, results, {name: ("matched", {"cue": cue, "change": change}) for name, change in _CHANGES.items()})
        axis.axhline(results[0].facts["matched_by_chance"], color="black", linestyle=":", linewidth=1)
        axis.set(title=f"views matched {title} (%)", ylim=(0, 100))
    return legend(figure, results)


def _coverage(results: Sequence[Result]) -> Figure:
    figure, ((spread, shares),) = panels(1, 2)
    for result in trained(results):
        bins = result.all("min_coverage_distribution")
        line(spread, bins, [each.at["from"] + 0.5 / len(bins) for each in bins], **look(result, results))
    spread.axvline(0.2, color="black", linestyle=":", linewidth=1)
    spread.set(
        title="share of pairs, in tenths", xlabel="the smaller of the two coverages", xlim=(0, 1), ylim=(0, None)
    )
    names = {"a view's": "coverage_mean", "the smaller": "min_coverage_mean"}
    names |= {"pairs below 0.2": "low_coverage_share", "pairs at 0": "no_coverage_share"}
    dots(shares, results, {title: (name, {}) for title, name in names.items()})
    shares.set(title="mean coverage, and shares of pairs", ylim=(0, 1))
    return legend(figure, results)


def _two_objects(results: Sequence[Result]) -> Figure:
    titles = {"two_objects_cosine": "cosine of the views", "two_objects_same_class": "same class (%)"}
    titles = {name: title for name, title in titles.items() if results[0].all(name)}
    figure, (axes,) = panels(1, len(titles))
    for axis, (name, title) in zip(axes, titles.items(), strict=True):
        dots(axis, results, {pair: (name, {"pair": pair}) for pair in _PAIRS})
        axis.set_title(title)
    return legend(figure, results)
