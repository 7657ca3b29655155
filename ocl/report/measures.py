"""What an analysis found, in the one form that its JSON, CSV and page are all made from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int


class Estimate(NamedTuple):
    """Figures with their 95% intervals, and the number of images behind each. NaN is what could not be measured."""

    value: Float[np.ndarray, "*shape"]
    low: Float[np.ndarray, "*shape"]
    high: Float[np.ndarray, "*shape"]
    images: Int[np.ndarray, "*shape"] | int


@dataclass(frozen=True)
class Measure:
    name: str
    at: dict[str, Any]  # the layer, the k, the perturbation...
    value: float
    low: float | None
    high: float | None
    images: int

    @property
    def sign(self) -> int:
        """Which side of zero the whole interval lies on, if either."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)

    def told(self, form: str = ".1f", unit: str = "") -> str:
        ends = form.removeprefix("+")
        interval = "" if self.low is None else f" ({self.low:z{ends}} to {self.high:z{ends}})"
        return f"{self.value:{form.removesuffix(ends)}z{ends}}{unit}{interval}"


@dataclass
class Result:
    """One encoder's figures, under one `setting` if the analysis has any."""

    label: str
    about: dict[str, Any]  # the encoder
    setting: dict[str, Any] = field(default_factory=dict)
    measures: list[Measure] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # figures that need no interval
    pictures: dict[str, Any] = field(default_factory=dict)  # for the page alone
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def is_control(self) -> bool:
        return self.about["untrained"]

    def add(self, name: str, estimate: Estimate, at: dict[str, Any] | None = None, **axes: Sequence[Any]) -> None:
        """`axes` name the estimate's dimensions, with their levels. `at` holds for all of it."""
        arrays = [np.broadcast_to(part, tuple(map(len, axes.values()))) for part in estimate]
        for index in np.ndindex(arrays[0].shape):
            value, low, high, images = (array[index].item() for array in arrays)
            where = (at or {}) | {
                axis: levels[place] for (axis, levels), place in zip(axes.items(), index, strict=True)
            }
            known = images > 1 and math.isfinite(low)
            if math.isfinite(value):
                self.measures.append(
                    Measure(name, where, value, low if known else None, high if known else None, images)
                )

    def all(self, name: str, **at: Any) -> list[Measure]:
        return [each for each in self.measures if each.name == name and at.items() <= each.at.items()]

    def one(self, name: str, **at: Any) -> Measure:
        (found,) = self.all(name, **at)
        return found

    def as_json(self) -> dict[str, Any]:
        """A single figure is a number, with its interval under `intervals`. A series is a list of objects."""
        figures: dict[str, Any] = {}
        intervals = {}
        for each in self.measures:
            if each.at:
                point = {"value": each.value, "low": each.low, "high": each.high, "images": each.images}
                figures.setdefault(each.name, []).append(each.at | point)
            else:
                figures[each.name], intervals[each.name] = each.value, [each.low, each.high]
        return self.about | self.setting | self.facts | figures | {"intervals": intervals}
