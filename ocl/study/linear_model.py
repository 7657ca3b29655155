"""A linear model of a study's scores, with a mean for each cell and a shift for each block of runs."""

import functools
import itertools
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg
from statsmodels.regression.linear_model import OLS

Factors = Mapping[str, Sequence[str]]
Contrast = dict[str, tuple[str, str]]  # For each factor, a later level and the first level.
ROUNDING = 1e-8


class Observation(NamedTuple):
    """One run's score, with its levels and its seed."""

    levels: Mapping[str, str]
    seed: int
    value: float


class LinearModel:
    """A least-squares fit of the scores, with a parameter for each cell and for each block.

    Attributes:
        rows: The cell of each observation, as a tuple of levels.
        cells: The distinct cells.
        df_resid: The residual degrees of freedom.
        ssr: The sum of squared residuals.
    """

    def __init__(self, factors: Factors, observations: Sequence[Observation], within: Sequence[str] = ()) -> None:
        """The runs of a block share a seed, and share their level of each factor in `within`."""
        self.factors, self.observations = factors, observations
        self.rows = [tuple(observation.levels[key] for key in factors) for observation in observations]
        self.cells, self.df_resid, self.ssr = list(dict.fromkeys(self.rows)), 0, 0.0
        if not observations:
            return
        blocks = [(run.seed, *(run.levels[key] for key in within)) for run in observations]
        self._matrix = np.hstack([_indicators(self.rows), _indicators(blocks)])
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The matrix is rank-deficient.
            # Searching for an implicit constant would double the time, and only R-squared depends on it.
            self.fit = OLS(np.array([run.value for run in observations]), self._matrix, hasconst=False).fit()
        self.df_resid, self.ssr = round(self.fit.df_resid), float(self.fit.ssr)

    @functools.cached_property
    def _undetermined(self) -> Float[np.ndarray, "parameters directions"]:
        return linalg.null_space(self._matrix)

    def weights(self, contrast: Contrast) -> Float[np.ndarray, " parameters"] | None:
        """Returns the contrast's weight on each parameter, or None if the runs do not determine the contrast.

        The contrast is averaged over the levels of the other factors.
        """
        others = math.prod(len(values) for key, values in self.factors.items() if key not in contrast)
        signs = [self._sign(cell, contrast) for cell in self.cells]
        if np.count_nonzero(signs) < 2 ** len(contrast) * others:
            return None
        weights = np.array(signs + [0] * (self._matrix.shape[1] - len(signs))) / others
        return weights if np.abs(weights @ self._undetermined).max() < ROUNDING else None

    def standard_error(self, weights: Float[np.ndarray, " parameters"]) -> float:
        """Returns the standard error of a weighted sum of the parameters."""
        return math.sqrt(max(weights @ self.fit.normalized_cov_params @ weights, 0) * self.ssr / self.df_resid)

    def cell_means(self) -> dict[tuple[str, ...], float]:
        """Returns each cell's mean, adjusted as if the cell had been run with every seed."""
        if not self.cells:
            return {}
        own, shifts = np.split(self.fit.params, [len(self.cells)])
        if self._undetermined.shape[1] == 1:
            return dict(zip(self.cells, (own + shifts.mean()).tolist(), strict=True))
        runs = self._matrix[:, : len(self.cells)]  # Some cells share no seed, so no adjustment is possible.
        return dict(zip(self.cells, (self.fit.model.endog @ runs / runs.sum(axis=0)).tolist(), strict=True))

    def obstacle(self, contrast: Contrast) -> str:
        """Returns a clause that says why the contrast cannot be estimated."""
        if not self.observations:
            return "no run has finished"
        for key in contrast:
            if partners := [other for other in self.factors if other != key and self._move_together(key, other)]:
                names = [name for name in self.factors if name == key or name in partners]
                return f"{' and '.join(names)} only ever changed together, so their effects are inseparable"
        choices, present = [contrast.get(key, values) for key, values in self.factors.items()], set(self.cells)
        if missing := next((cell for cell in itertools.product(*choices) if cell not in present), None):
            where = ", ".join(f"{key}={level}" for key, level in zip(self.factors, missing, strict=True))
            harm = ", so the effect is confounded with the other factors" if len(contrast) < len(self.factors) else ""
            return f"there is no finished run with {where}{harm}"
        return "the cells that it compares share no seed, so it is confounded with the seeds"

    def _sign(self, cell: tuple[str, ...], contrast: Contrast) -> int:
        own = dict(zip(self.factors, cell, strict=True))
        return math.prod((own[key] == later) - (own[key] == first) for key, (later, first) in contrast.items())

    def _move_together(self, key: str, other: str) -> bool:
        pairs = {(observation.levels[key], observation.levels[other]) for observation in self.observations}
        return 1 < len(pairs) == len({one for one, _ in pairs}) == len({two for _, two in pairs})


def _indicators(values: Sequence[Hashable]) -> Float[np.ndarray, "runs distinct"]:
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return np.eye(len(numbers))[[numbers[value] for value in values]]
