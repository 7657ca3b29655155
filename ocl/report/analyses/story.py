"""The parts of an analysis's page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from matplotlib.figure import Figure

from ocl.report.measures import Measure, Result


class Section(NamedTuple):
    heading: str
    figure: Figure
    note: str


class Column(NamedTuple):
    """Of the table at the top: the measure that it shows of each result, if that has it."""

    find: Callable[[Result], Sequence[Measure]]
    form: str = ".1f"


@dataclass
class Story:
    title: str
    findings: list[str]
    columns: Mapping[str, Column]
    sections: list[Section]
    cautions: list[str] = field(default_factory=list)

    def table(self, results: Sequence[Result]) -> tuple[list[str], list[tuple[str, list[tuple[str, ...]]]]]:
        """The header, and each result's title with its figures parted from their intervals. No column is empty."""
        used = {name: column for name, column in self.columns.items() if any(map(column.find, results))}

        def cells(result: Result) -> list[tuple[str, ...]]:
            return ["".join(each.told(form) for each in find(result)).partition(" ") for find, form in used.values()]

        return ["encoder", *used], [(title_of(result, results), cells(result)) for result in results]


def column(name: str, form: str = ".1f", **at: object) -> Column:
    return Column(lambda result: result.all(name, **at), form)


def title_of(result: Result, results: Sequence[Result]) -> str:
    """The encoder's label, with whichever settings tell its results apart."""
    varied = [key for key in result.setting if len({each.setting[key] for each in results}) > 1]
    return ", ".join([result.label, *(str(result.setting[key]) for key in varied)])


def trained(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if not result.is_control]


def by_sign(change: Measure, rises: str, falls: str, unclear: str) -> str:
    return {1: rises, -1: falls, 0: unclear}[change.sign]
