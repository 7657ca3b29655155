"""SOAP's parts (Hjelkrem-Tan et al.; arXiv 2604.00172): components, images without content, scores, the projection."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from ocl.analysis import bootstrap
from ocl.report.measures import Estimate

THRESHOLD = 0.75
_TAU = 0.05
_GROUPS, _RESAMPLES = 40, 100  # images are resampled in groups, so that the counts do not grow with them
_FLAT = 1e-10  # of the largest variance. The last norm leaves one direction with nothing but rounding in it.

Tokens = Float[np.ndarray, "batch patches width"]
Matrix = Float[np.ndarray, "width width"]
Shares = Float[np.ndarray, "*batch patches width"]


@dataclass(frozen=True)
class Components:
    mean: Float[np.ndarray, " width"]
    vectors: Matrix  # by column, from the largest variance
    variances: Float[np.ndarray, " width"]
    by_place: Float[np.ndarray, "patches width"]  # the mean token at each

    def of(self, tokens: Tokens) -> Tokens:
        return (tokens - self.mean) @ self.vectors


class StreamingPCA:
    def __init__(self, patches: int, width: int) -> None:
        self._images, self._sums, self._products = 0, np.zeros((patches, width)), np.zeros((width, width))

    def add(self, tokens: Tokens) -> None:
        rows = tokens.reshape(-1, tokens.shape[2]).astype(float)
        self._images += len(tokens)
        self._sums += tokens.sum(axis=0, dtype=float)
        self._products += rows.T @ rows

    def components(self) -> Components:
        by_place = self._sums / self._images
        mean = by_place.mean(axis=0)
        variances, vectors = np.linalg.eigh(self._products / (self._images * len(by_place)) - np.outer(mean, mean))
        return Components(mean, vectors[:, ::-1].copy(), variances[::-1].clip(min=0), by_place)


class Signs:
    """How often each component is positive at each place."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._counts, self._sizes = np.zeros((_GROUPS, *components.by_place.shape), np.float32), np.zeros(_GROUPS)
        self.images = 0

    def add(self, tokens: Tokens) -> None:
        for positive in self._components.of(tokens) > 0:
            self._counts[self.images % _GROUPS] += positive
            self._sizes[self.images % _GROUPS] += 1
            self.images += 1

    def resamples(self, stream: int) -> Float[np.ndarray, "1+resamples groups"]:
        return bootstrap.resamples(min(self.images, _GROUPS), _RESAMPLES, stream)

    def shares(self, times: Float[np.ndarray, " groups"] | None = None) -> Shares:
        times, variances = np.ones(_GROUPS) if times is None else times, self._components.variances
        counts = np.tensordot(times.astype(np.float32), self._counts[: len(times)], 1)
        return np.where(variances > _FLAT * variances[0], counts / (times @ self._sizes[: len(times)]), 0.5)


def invariance(p: Shares, q: Shares) -> Float[np.ndarray, "*batch width"]:
    """0.707 for a component that follows content, and 1 for one that follows the place alone."""
    return (2 * (p * q + (1 - p) * (1 - q)) / (np.hypot(p, 1 - p) + np.hypot(q, 1 - q))).mean(axis=-2)


def scores_of(real: Signs, synthetic: Signs) -> tuple[Estimate, Estimate]:
    """Each component's score, and how many are above the threshold. The components stay fixed in the resamples."""
    times = zip(real.resamples(0), synthetic.resamples(1), strict=True)
    scores = np.array([invariance(real.shares(first), synthetic.shares(second)) for first, second in times])
    count = bootstrap.around((scores > THRESHOLD).sum(axis=1), real.images, (0, scores.shape[1]))
    return bootstrap.around(scores, real.images, (0, 1)), count


def projection(vectors: Matrix, scores: Float[np.ndarray, " width"], removed: int) -> Matrix:
    """I - V diag(w) V^T, which shrinks each of the `removed` highest-scoring components by its score."""
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    weights = scores * expit((removed - 0.5 - ranks) / _TAU)
    return (np.eye(len(vectors)) - (vectors * weights) @ vectors.T).astype(np.float32)


def synthetic_image(size: int, channels: int, rng: np.random.Generator) -> Float[np.ndarray, "size size channels"]:
    """In normalised pixels: white noise under a pink field, pink noise and a gradient, mixed as Dirichlet(1, 1, 2)."""
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    frequency[0, 0] = np.inf

    def pink() -> Float[np.ndarray, "channels size size"]:
        field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((channels, size, size))) / frequency, (size, size))
        return field / field.std(axis=(1, 2), keepdims=True)

    line, (across, down) = np.linspace(-1, 1, size), rng.standard_normal((2, channels, 1, 1))
    fields = rng.standard_normal((channels, size, size)) * pink(), pink(), across * line + down * line[:, None]
    return np.tensordot(rng.dirichlet((1, 1, 2)), fields, 1).transpose(1, 2, 0)
