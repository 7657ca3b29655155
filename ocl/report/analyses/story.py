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

    def table(self, results: Sequence[Result]) -> list[list[str]]:
        """With its header, and without the columns that no result has."""
        used = {name: column for name, column in self.columns.items() if any(map(column.find, results))}
        rows = [
            [
                title_of(result, results),
                *("".join(each.told(form) for each in find(result)) for find, form in used.values()),
            ]
            for result in results
        ]
        return [["encoder", *used], *rows]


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
