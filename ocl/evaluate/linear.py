"""The quick linear probe: L2-regularised logistic regression on standardised features."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from threadpoolctl import threadpool_limits

from ocl.data.sources import by_class

# C is scikit-learn's: the summed loss counts C times, beside half of the squared weights.
STRENGTHS = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_WITHOUT_VALIDATION = 1.0
_FOLDS = 5
_ENOUGH_TO_VALIDATE = 5000
_ITERATIONS = 300
_ROWS = 2**15  # their logits are all that the device holds beside the features
_FOLD_ORDER = 3

Layer = Float[np.ndarray, "width+1 classes"]  # the last row is the bias


@dataclass(frozen=True)
class Probe:
    kernel: Float[np.ndarray, "width classes"]  # for the features as they are
    bias: Float[np.ndarray, " classes"]
    c: float
    validated_on: int  # training examples


def fit_probe(
    features: Float[np.ndarray, "examples width"],
    labels: Int[np.ndarray, " examples"],
    classes: int,
    tick: Callable[[], None] = lambda: None,
) -> Probe:
    """C has the lowest cross-validated loss on these same examples. `tick` is called as the work goes on."""
    problem = _Problem(features, labels, classes, tick)
    folds = _folds(labels)
    losses, starts = [], [problem.zeros] * len(folds)
    for c in STRENGTHS if folds else ():
        starts = [problem.solve(c, ~held, start) for held, start in zip(folds, starts, strict=True)]
        losses.append(sum(problem.loss(layer, held)[0] for held, layer in zip(folds, starts, strict=True)))
        if losses[-1] > min(losses):
            break
    c = STRENGTHS[int(np.argmin(losses))] if folds else _WITHOUT_VALIDATION
    layer = problem.solve(c, np.ones(len(labels), bool), problem.zeros)
    kernel = layer[:-1] / problem.std[:, None]
    return Probe(kernel, layer[-1] - problem.mean @ kernel, c, int(sum(held.sum() for held in folds)))


def linear_classifier(
    features: Float[np.ndarray, "examples width"],
    labels: Int[np.ndarray, " examples"],
    tick: Callable[[], None] = lambda: None,
) -> Callable[[Float[np.ndarray, "*images width"]], Int[np.ndarray, "*images"]]:
    """The probe as a function from features to labels, which need not be numbered from zero."""
    classes, numbers = np.unique(labels, return_inverse=True)
    probe = fit_probe(features, numbers, len(classes), tick)
    return lambda asked: classes[(asked @ probe.kernel + probe.bias).argmax(axis=-1)]


def _folds(labels: Int[np.ndarray, " examples"]) -> list[np.ndarray]:
    """Stratified, and only as many as hold enough examples. A class's only example always trains."""
    fold = np.full(len(labels), -1)
    for members in by_class(labels, 0, _FOLD_ORDER):
        if len(members) > 1:
            fold[members] = np.arange(len(members)) % _FOLDS
    needed = math.ceil(_ENOUGH_TO_VALIDATE * _FOLDS / len(labels))
    return [fold == number for number in range(min(needed, fold.max() + 1))]


class _Problem:
    def __init__(self, features: np.ndarray, labels: np.ndarray, classes: int, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._parts = [slice(start, start + _ROWS) for start in range(0, len(labels), _ROWS)]
        self.mean = features.mean(axis=0, dtype=np.float64)
        variance = sum(((features[rows] - self.mean) ** 2).sum(axis=0) for rows in self._parts) / len(labels)
        self.std = np.where(variance > 1e-14 * self.mean**2, np.sqrt(variance), 1.0)
        self._data = [
            (jnp.asarray((features[rows] - self.mean) / self.std, jnp.float32), jnp.asarray(labels[rows]))
            for rows in self._parts
        ]
        self.zeros = np.zeros((features.shape[1] + 1, classes))

    def loss(self, layer: Layer, counted: np.ndarray) -> tuple[float, Layer]:
        """The summed loss of the `counted` examples, and its gradient."""
        self._tick()
        on_device = jnp.asarray(layer, jnp.float32)
        parts = [_loss(on_device, *data, counted[rows]) for data, rows in zip(self._data, self._parts, strict=True)]
        return sum(float(loss) for loss, _ in parts), sum((np.asarray(grad) for _, grad in parts), self.zeros)

    def solve(self, c: float, counted: np.ndarray, start: Layer) -> Layer:
        from scipy.optimize import minimize  # which a run that has no probe need not wait for

        count = counted.sum()

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            layer = flat.reshape(start.shape)
            loss, gradient = self.loss(layer, counted)
            gradient[:-1] += layer[:-1] / c
            return (loss + (layer[:-1] ** 2).sum() / (2 * c)) / count, gradient.ravel() / count

        options = {"maxiter": _ITERATIONS, "gtol": 1e-5, "ftol": 1e-7}
        with threadpool_limits(1):  # BLAS's idle threads spin, and would starve XLA's between its small products
            found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
        return found.x.reshape(start.shape)


@jax.jit
@jax.value_and_grad
def _loss(layer: Array, features: Array, labels: Array, counted: Array) -> Array:
    logits = jnp.matmul(features, layer[:-1], precision="highest") + layer[-1]
    return jnp.sum(optax.softmax_cross_entropy_with_integer_labels(logits, labels), where=counted)
