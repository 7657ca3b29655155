"""Running one analysis on each encoder in turn, and then on the untrained control."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from ocl.analysis.sample import Needs, Sample, Wanted, choose
from ocl.analysis.subject import Subject, untrained
from ocl.data.reading import Damage
from ocl.data.sources import locate
from ocl.data.survey import check_fit
from ocl.encoders.find import find_model
from ocl.encoders.load import load_model
from ocl.encoders.model import Model
from ocl.errors import InputError
from ocl.evaluate.protocols import cost_of
from ocl.report.measures import Result
from ocl.runs.clock import Clock

MAX_ENCODERS = 12
_CONTROL = "untrained"


class Analysis:
    def __init__(
        self, names: Sequence[str], wanted: Wanted, needs: Needs, prepare: Callable[[Model], Model], dtype: str
    ) -> None:
        """Refuses any bad encoder or source before work is spent. `models` are without their weights."""
        self._names, self._prepare, self._dtype = list(dict.fromkeys(names)), prepare, dtype
        if len(self._names) > MAX_ENCODERS:
            raise InputError(f"An analysis takes at most {MAX_ENCODERS} encoders, but {len(self._names)} were given.")
        locate(wanted.data)
        self.models = [dataclasses.replace(prepare(find_model(name)), weights={}, head={}) for name in self._names]
        self.sample = choose(wanted, self.models[0], needs)
        for model in self.models:
            check_fit(model.pixels, self.sample.examples)

    def run(
        self, measure: Callable[[Subject, Sample], list[Result]], clock: Clock
    ) -> tuple[list[Result], dict[str, Any]]:
        """The results, and what they have in common. Only one encoder's weights are held at a time."""
        results, sample = [], self.sample
        skipped: dict[str, Damage] = {}
        for subject in self._subjects():
            results += measure(subject, sample)
            skipped |= subject.skipped
            cost = cost_of(subject.encoder, clock)
            del subject
            jax.clear_caches()
        data = sample.wanted.data
        return results, {
            "data": data if data.startswith("tfds:") else str(locate(data) or data),
            "split": sample.split,
            "classes": list(sample.classes.values()),
            "seed": sample.wanted.seed,
            "dtype": self._dtype,
            "cost": cost,
            "skipped": [damage._asdict() for damage in skipped.values()],
        }

    def _subjects(self) -> Iterator[Subject]:
        most = max(len(self.sample.examples), len(self.sample.train))
        for name, label in zip(self._names, _labels(self._names), strict=True):
            yield Subject(self._prepare(load_model(name)), label, most, self._dtype)
        yield Subject(untrained(self.models[0], self.sample.wanted.seed), _CONTROL, most, self._dtype, is_control=True)


def _labels(names: Sequence[str]) -> list[str]:
    """The last part of each name, or all of it where that would not tell them apart."""
    short = [Path(name).name or name for name in names]
    uses = collections.Counter([*short, _CONTROL])
    whole = [name if name != _CONTROL else f"./{name}" for name in names]
    return [brief if uses[brief] == 1 else name for brief, name in zip(short, whole, strict=True)]
