"""What each factor did. The unit is the run, the seeds are blocks, and an effect is a weighted sum of cell means."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from ocl.study.linear_model import ROUNDING, Contrast, Factors, Model, Observation

ERROR_RATE = 0.05
# With these, one seed draws other weights or other images at each level.
_REDRAWING = (
    "init",
    "model.width",
    "model.depth",
    "model.patch_size",
    "data.source",
    "data.split",
    "data.labels_per_class",
)
_PLAINLY = 0.005  # the p-value at which the runs overrule an assumption about their noise
_TOO_FEW = "too few runs have finished to measure the noise, so there is no interval"
_NO_WHOLE_SEED = "no seed has finished all of the runs that it compares"


@dataclass(frozen=True)
class Effect:
    metric: str
    levels: Contrast
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    obstacle: str | None = None  # why there is no estimate, or no interval

    @property
    def factor(self) -> str:
        return " x ".join(self.levels)

    @property
    def contrast(self) -> str:
        parts = [f"{later} - {first}" for later, first in self.levels.values()]
        return parts[0] if len(parts) == 1 else " x ".join(f"({part})" for part in parts)

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > ROUNDING or self.high < -ROUNDING)


class Strata:
    """The models of one metric.

    Where a seed's luck differs between a factor's levels, the runs of one seed and one level share theirs, and count
    as one in measuring that factor: the design is a split plot. The other factors are measured within those runs.
    """

    def __init__(self, factors: Factors, observations: Sequence[Observation]) -> None:
        self.plain = self._between = self._within = Model(factors, observations)
        self._whole = [key for key in factors if len(factors) > 1 and (key in _REDRAWING or self._has_own_luck(key))]
        if 0 < len(self._whole) < len(factors):
            self._between = Model({key: factors[key] for key in self._whole}, self._plots())
            self._within = Model(factors, observations, self._whole)

    def model(self, contrast: Contrast) -> Model:
        return self._between if set(contrast) <= set(self._whole) else self._within

    def effect(self, metric: str, contrast: Contrast, tail: float) -> Effect:
        model = self.model(contrast)
        weights = model.weights(contrast)
        if weights is None:
            whole_is_known = self.plain.weights(contrast) is not None
            return Effect(
                metric, contrast, obstacle=_NO_WHOLE_SEED if whole_is_known else self.plain.obstacle(contrast)
            )
        estimate = float(weights @ model.fit.params)
        if not model.freedom:
            has_seeds = len({run.seed for run in self.plain.observations}) > 1
            return Effect(metric, contrast, estimate, obstacle=_TOO_FEW if has_seeds else "one seed gives no interval")
        reach = float(stats.t.isf(tail, model.freedom)) * model.standard_error(weights)
        return Effect(metric, contrast, estimate, estimate - reach, estimate + reach)

    def anova(self) -> list[dict[str, Any]]:
        """Type III sums of squares, with unadjusted p. It is empty unless every effect has an interval."""
        rows: list[tuple[Any, ...]] = []
        for model in dict.fromkeys([self._between, self._within]):
            terms = collections.defaultdict(list)
            for contrast in _contrasts(self.plain.factors):
                if self.model(contrast) is model:
                    terms[" x ".join(contrast)].append(model.weights(contrast))
            if not model.freedom or model.squares < ROUNDING or any(w is None for term in terms.values() for w in term):
                return []
            runs_each, residual = 1, "residual"
            if model is self._between:
                blocks = np.eye(len(model.fit.params))[len(model.cells) :]
                terms["seed"], runs_each = list(blocks[1:] - blocks[0]), len(self.plain.cells) // len(model.cells)
                residual += "" if model is self.plain else f" (seed x {' x '.join(self._whole)})"
            for term, weights in terms.items():
                test = model.fit.f_test(np.array(weights))
                squares = float(test.fvalue) * len(weights) * model.fit.scale * runs_each
                rows.append((term, len(weights), squares, float(test.fvalue), float(test.pvalue)))
            rows.append((residual, model.freedom, model.squares * runs_each, None, None))
        return [dict(zip(("term", "df", "sum_sq", "F", "p"), row, strict=True)) for row in rows]

    def noise_is_unequal(self) -> bool:
        """Bartlett's test of the cells' own spreads."""
        groups = collections.defaultdict(list)
        for cell, run in zip(self.plain.rows, self.plain.observations, strict=True):
            groups[cell].append(run.value)
        spreads = [values for values in groups.values() if np.ptp(values) > ROUNDING]
        return len(spreads) > 1 and stats.bartlett(*spreads).pvalue < ERROR_RATE

    def _has_own_luck(self, key: str) -> bool:
        plain = self.plain
        if not plain.freedom or plain.squares < ROUNDING:
            return False
        finer = Model(plain.factors, plain.observations, [key])
        if not (finer.freedom and (spent := plain.freedom - finer.freedom)):
            return False
        ratio = (plain.squares - finer.squares) / spent / max(finer.squares / finer.freedom, ROUNDING**2)
        return stats.f.sf(ratio, spent, finer.freedom) < _PLAINLY

    def _plots(self) -> list[Observation]:
        """The mean of each seed's runs at each level, where all of them have finished."""
        plots = collections.defaultdict(list)
        for run in self.plain.observations:
            plots[run.seed, tuple(run.levels[key] for key in self._whole)].append(run.value)
        size = math.prod(len(levels) for key, levels in self.plain.factors.items() if key not in self._whole)
        return [
            Observation(dict(zip(self._whole, levels, strict=True)), seed, statistics.fmean(values))
            for (seed, levels), values in plots.items()
            if len(values) == size
        ]


def estimate_effects(factors: Factors, scores: Mapping[str, Sequence[Observation]]) -> list[Effect]:
    """Main effects, then interactions. Bonferroni's rule makes the intervals hold all at once, over all metrics."""
    contrasts = list(_contrasts(factors))
    tail = ERROR_RATE / 2 / max(len(contrasts) * len(scores), 1)
    fitted = {metric: Strata(factors, observations) for metric, observations in scores.items()}
    return [strata.effect(metric, contrast, tail) for metric, strata in fitted.items() for contrast in contrasts]


def _contrasts(factors: Factors) -> Iterator[Contrast]:
    for size in range(1, len(factors) + 1):
        for keys in itertools.combinations(factors, size):
            for later in itertools.product(*(factors[key][1:] for key in keys)):
                yield {key: (level, factors[key][0]) for key, level in zip(keys, later, strict=True)}
