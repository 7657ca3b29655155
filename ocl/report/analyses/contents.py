"""The contents of an analysis's page."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from ocl.report.measures import Measure, Result

Results = Sequence[Result]
Column = Callable[[Result], str]  # Returns a result's entry in the summary table, which is empty if it has none.


class Section(NamedTuple):
    """A figure with its heading and caption."""

    heading: str
    figure: Figure
    caption: str = ""


class Contents(NamedTuple):
    """What a page shows: its findings and cautions as sentences, a summary table, and sections with figures."""

    title: str
    findings: list[str]
    columns: Mapping[str, Column]
    sections: list[Section]
    cautions: Sequence[str] = ()


def column(name: str, spec: str = ".1f", pick: Callable[[list], list] = list, **at: object) -> Column:
    """Returns a column that shows the measure with this name and these conditions. `pick` chooses among several."""
    return lambda result: "".join(measure.format(spec) for measure in pick(result.all(name, **at)))


def last(measures: list[Measure]) -> list[Measure]:
    """Picks the last measure for a column, such as that of the last layer."""
    return measures[-1:]


def lowest(measures: list[Measure]) -> list[Measure]:
    """Picks the measure with the lowest value for a column."""
    return [min(measures, key=lambda measure: measure.value)]


def middle_k(result: Result) -> int:
    """Returns the value of k that the page shows, out of those that were measured."""
    return result.facts["ks"][len(result.facts["ks"]) // 2]


def title_of(result: Result, results: Results) -> str:
    """Returns the encoder's label, followed by the settings in which the results differ."""
    varied = [key for key in result.setting if len({each.setting[key] for each in results}) > 1]
    return ", ".join([result.label, *(str(result.setting[key]) for key in varied)])


def trained(results: Results) -> list[Result]:
    """Returns the results of the trained encoders, without those of the control."""
    return [result for result in results if not result.is_control]


def by_sign(change: Measure, rises: str, falls: str, unclear: str) -> str:
    """Returns the words for a change whose interval is above zero, below zero, or neither."""
    return {1: rises, -1: falls, 0: unclear}[change.sign]
