"""95% intervals, from resampling the images. Every encoder gets the same resamples of the same images."""

import warnings
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from jaxtyping import Float, Shaped

from ocl.report.measures import Estimate

_RESAMPLES, _AT_ONCE = 1000, 100
_Z = NormalDist().inv_cdf(0.975)


def resamples(units: int, count: int, stream: int = 0) -> Float[np.ndarray, "1+count units"]:
    """How often each unit is drawn in each resample. The first row is the sample itself."""
    drawn = np.random.default_rng(stream).multinomial(units, np.full(units, 1 / units), count)
    return np.vstack([np.ones(units), drawn])


def of_sums(values: Shaped[np.ndarray, "images ..."], statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """The percentile interval of a function of the sums over images. It is given several sums at once, by row."""
    values = values.astype(float)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a resample may have nothing to average
        parts = [
            statistic(np.tensordot(resamples(len(values), _AT_ONCE, stream), values, 1))
            for stream in range(_RESAMPLES // _AT_ONCE)
        ]
        low, high = np.nanpercentile(np.concatenate([part[1:] for part in parts]), [2.5, 97.5], axis=0)
    return Estimate(parts[0][0], low, high, len(values))


def mean(values: Shaped[np.ndarray, "images ..."]) -> Estimate:
    """An image does not count where it has NaN."""
    values = np.asarray(values, float)
    known = ~np.isnan(values)
    found = of_sums(np.stack([np.where(known, values, 0), known], axis=1), lambda sums: sums[:, 0] / sums[:, 1])
    return found._replace(images=known.sum(axis=0))


def around(values: Float[np.ndarray, "1+count ..."], images: int, limits: tuple[float, float]) -> Estimate:
    """The first row, give or take the spread of the others, which follow `resamples`.

    It is for a figure that depends on how many distinct images there are. A resample has fewer, so its percentiles
    would lie to one side.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        reach = _Z * np.nanstd(values[1:], axis=0, ddof=1)
    return Estimate(values[0], np.clip(values[0] - reach, *limits), np.clip(values[0] + reach, *limits), images)
