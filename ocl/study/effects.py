"""What each factor did: a linear model with a mean for each cell, and the seeds as blocks.

The unit is the run. An effect is a weighted sum of cell means, and is reported only if the runs determine it.
"""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg, stats
from statsmodels.regression.linear_model import OLS

Factors = Mapping[str, Sequence[str]]
ERROR_RATE = 0.05
_ROUNDING = 1e-8


class Observation(NamedTuple):
    levels: Mapping[str, str]
    seed: int
    value: float


@dataclass(frozen=True)
class Effect:
    metric: str
    levels: dict[str, tuple[str, str]]  # for each factor in it, a later level and the first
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
        return self.low is not None and self.high is not None and (self.low > _ROUNDING or self.high < -_ROUNDING)


def estimate_effects(factors: Factors, scores: Mapping[str, Sequence[Observation]]) -> list[Effect]:
    """Main effects, then interactions. Bonferroni's rule makes the intervals hold all at once, over all metrics."""
    contrasts, effects = list(_contrasts(factors)), []
    for metric, observations in scores.items():
        model = _Model(factors, observations)
        tail = ERROR_RATE / 2 / max(len(contrasts) * len(scores), 1)
        quantile = stats.t.isf(tail, model.freedom) if model.freedom else None
        for levels in contrasts:
            weights = model.weights(levels)
            if weights is None:
                effects.append(Effect(metric, levels, obstacle=model.obstacle(levels)))
                continue
            estimate = float(weights @ model.fit.params)
            if quantile is None:
                effects.append(Effect(metric, levels, estimate, obstacle=_why_no_interval(observations)))
                continue
            reach = float(quantile * np.sqrt(max(weights @ model.covariance @ weights, 0)))
            effects.append(Effect(metric, levels, estimate, estimate - reach, estimate + reach))
    return effects


def anova(factors: Factors, observations: Sequence[Observation]) -> list[dict[str, Any]]:
    """Type III sums of squares, with unadjusted p. It is empty unless every effect has an interval."""
    model = _Model(factors, observations)
    terms: dict[str, list[Any]] = {}
    for levels in _contrasts(factors):
        terms.setdefault(" x ".join(levels), []).append(model.weights(levels))
    if not model.freedom or model.fit.scale < _ROUNDING**2 or any(w is None for term in terms.values() for w in term):
        return []
    blocks = np.eye(len(model.fit.params))[len(model.cells) :]
    rows = []
    for term, weights in (terms | {"seed": list(blocks[1:] - blocks[0])}).items():
        test = model.fit.f_test(np.array(weights))
        squares = float(test.fvalue) * len(weights) * model.fit.scale
        rows.append(
            {"term": term, "df": len(weights), "sum_sq": squares, "F": float(test.fvalue), "p": float(test.pvalue)}
        )
    return [*rows, {"term": "residual", "df": model.freedom, "sum_sq": float(model.fit.ssr), "F": None, "p": None}]


def _contrasts(factors: Factors) -> Iterator[dict[str, tuple[str, str]]]:
    for size in range(1, len(factors) + 1):
        for keys in itertools.combinations(factors, size):
            for later in itertools.product(*(factors[key][1:] for key in keys)):
                yield {key: (level, factors[key][0]) for key, level in zip(keys, later, strict=True)}


def _why_no_interval(observations: Sequence[Observation]) -> str:
    if len({observation.seed for observation in observations}) == 1:
        return "one seed gives no interval"
    return "too few runs have finished to measure the noise, so there is no interval"


class _Model:
    def __init__(self, factors: Factors, observations: Sequence[Observation]) -> None:
        self._factors, self._observations = factors, observations
        rows = [tuple(observation.levels[key] for key in factors) for observation in observations]
        self.cells, self.freedom = list(dict.fromkeys(rows)), 0
        if not observations:
            return
        self._matrix = np.hstack([_indicators(rows), _indicators([observation.seed for observation in observations])])
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # both sets of columns sum to one
            self.fit = OLS(np.array([observation.value for observation in observations]), self._matrix).fit()
        self._undetermined = linalg.null_space(self._matrix)
        self.freedom = round(self.fit.df_resid)
        self.covariance = self.fit.cov_params() if self.freedom else None

    def weights(self, levels: Mapping[str, tuple[str, str]]) -> Float[np.ndarray, " parameters"] | None:
        """The contrast, averaged over the levels of the other factors. None if the runs do not determine it."""
        others = math.prod(len(values) for key, values in self._factors.items() if key not in levels)
        signs = [self._sign(cell, levels) for cell in self.cells]
        if np.count_nonzero(signs) < 2 ** len(levels) * others:
            return None
        weights = np.pad(np.array(signs) / others, (0, self._matrix.shape[1] - len(signs)))
        return weights if np.abs(weights @ self._undetermined).max() < _ROUNDING else None

    def obstacle(self, levels: Mapping[str, tuple[str, str]]) -> str:
        if not self._observations:
            return "no run has finished"
        for key in levels:
            if partners := [other for other in self._factors if other != key and self._move_together(key, other)]:
                names = [name for name in self._factors if name == key or name in partners]
                return f"{' and '.join(names)} only ever changed together, so their effects are inseparable"
        choices, present = [levels.get(key, values) for key, values in self._factors.items()], set(self.cells)
        if missing := next((cell for cell in itertools.product(*choices) if cell not in present), None):
            where = ", ".join(f"{key}={level}" for key, level in zip(self._factors, missing, strict=True))
            return f"no run with {where} has finished, which leaves the effect confounded with an interaction"
        return "the cells that it compares share no seed, so it is confounded with the seeds"

    def _sign(self, cell: tuple[str, ...], levels: Mapping[str, tuple[str, str]]) -> int:
        own = dict(zip(self._factors, cell, strict=True))
        return math.prod((own[key] == later) - (own[key] == first) for key, (later, first) in levels.items())

    def _move_together(self, key: str, other: str) -> bool:
        pairs = {(observation.levels[key], observation.levels[other]) for observation in self._observations}
        return 1 < len(pairs) == len({one for one, _ in pairs}) == len({two for _, two in pairs})


def _indicators(values: Sequence[Any]) -> Float[np.ndarray, "runs distinct"]:
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return np.eye(len(numbers))[[numbers[value] for value in values]]
