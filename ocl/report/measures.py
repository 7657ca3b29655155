"""The results of an analysis, in the one form from which its JSON, CSV and page are made."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int


class Estimate(NamedTuple):
    """Values with their 95% intervals, and the number of images behind each. NaN marks what could not be measured."""

    value: Float[np.ndarray, "*shape"]
    low: Float[np.ndarray, "*shape"]
    high: Float[np.ndarray, "*shape"]
    images: Int[np.ndarray, "*shape"] | int


class Measure(NamedTuple):
    """One number with its 95% interval. `at` holds its conditions, such as the layer or the perturbation."""

    name: str
    at: dict[str, Any]
    value: float
    low: float | None
    high: float | None
    images: int

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of zero, and otherwise 0."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)

    def format(self, spec: str = ".1f", unit: str = "") -> str:
        """Returns the value in the format `spec`, followed by the unit and the interval."""
        ends = spec.removeprefix("+")
        interval = "" if self.low is None else f" ({self.low:z{ends}} to {self.high:z{ends}})"
        return f"{self.value:{spec.removesuffix(ends)}z{ends}}{unit}{interval}"


@dataclass(eq=False)
class Result:
    """What an analysis measured on one encoder.

    Attributes:
        label: The encoder's name in tables and figures.
        about: Facts about the encoder, such as its step and its cost.
        setting: The setting of the analysis, such as the mask ratio, if the analysis compares several.
        measures: The numbers that have intervals.
        facts: The values that need no interval.
        pictures: Arrays that only the page shows.
        projection: The contents of the file of a fitted SOAP projection.
    """

    label: str
    about: dict[str, Any]
    setting: dict[str, Any] = field(default_factory=dict)
    measures: list[Measure] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    pictures: dict[str, Any] = field(default_factory=dict)
    projection: bytes | None = None

    @property
    def is_control(self) -> bool:
        """Whether the encoder is the untrained control."""
        return self.about["untrained"]

    def add(self, name: str, estimate: Estimate, at: dict[str, Any] | None = None, **axes: Sequence[Any]) -> None:
        """Adds a measure for each finite element of the estimate.

        `axes` gives the name and the levels of each dimension. The conditions in `at` hold for all of the elements.
        """
        arrays = [np.broadcast_to(part, tuple(map(len, axes.values()))).ravel().tolist() for part in estimate]
        for levels, value, low, high, images in zip(itertools.product(*axes.values()), *arrays, strict=True):
            conditions = (at or {}) | dict(zip(axes, levels, strict=True))
            low, high = (low, high) if images > 1 and math.isfinite(low) else (None, None)
            if math.isfinite(value):
                self.measures.append(Measure(name, conditions, value, low, high, images))

    def all(self, name: str, **at: Any) -> list[Measure]:
        """Returns the measures that have this name and these conditions."""
        return [each for each in self.measures if each.name == name and at.items() <= each.at.items()]

    def one(self, name: str, **at: Any) -> Measure:
        """Returns the only measure that has this name and these conditions."""
        (found,) = self.all(name, **at)
        return found

    def as_json(self) -> dict[str, Any]:
        """Returns the result for JSON.

        A single measure is a number, with its interval under `intervals`. A measure with conditions is a list of
        objects.
        """
        figures: dict[str, Any] = {}
        intervals = {}
        for each in self.measures:
            if each.at:
                point = {"value": each.value, "low": each.low, "high": each.high, "images": each.images}
                figures.setdefault(each.name, []).append(each.at | point)
            else:
                figures[each.name], intervals[each.name] = each.value, [each.low, each.high]
        return self.about | self.setting | self.facts | figures | {"intervals": intervals}
