"""Scores during training: the kNN accuracy and RankMe of an encoder, or the accuracy of a classifier."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from ocl.data.dataset import EvalSplits
from ocl.errors import DivergedError
from ocl.evaluation.inference import DistributedInference, Labels
from ocl.evaluation.knn import knn_predict
from ocl.evaluation.linear import fit_probe
from ocl.runs.console import log

_COLLAPSED_RANK = 2  # Below this RankMe, all features lie very nearly along one line.
_COLLAPSED = (
    "The encoder has collapsed at step %d: all images get nearly the same features (RankMe %.2f). "
    "A lower train.base_learning_rate or a longer train.warmup_fraction may help."
)


def rankme(features: Float[np.ndarray, "images width"]) -> float:
    """Returns the effective rank: the exponential of the entropy of the singular values (Garrido et al. 2023)."""
    singular = np.linalg.svd(features.astype(np.float64), compute_uv=False)
    shares = singular[singular > 0] / singular.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


@dataclass(frozen=True)
class EncoderMonitor:
    """Scores an encoder's features by RankMe and, if there are labels, by kNN. Every process must call it.

    Attributes:
        splits: The images to learn from and the images to score.
        embed: Computes the features.
        scores: Whether this process computes the scores. The other processes only help to compute the features.
        full_eval_step: The step, if any, that is scored on the whole splits and also by the linear probe.
    """

    splits: EvalSplits
    embed: DistributedInference
    scores: bool
    full_eval_step: int | None

    def __call__(self, params: Any, step: int) -> dict[str, float]:
        splits, is_full = self.splits, step == self.full_eval_step
        with self.embed.clock.during("monitoring"):
            test, train = (splits.whole, splits.whole_bank) if is_full else (splits.queries, splits.bank)
            queries = self.embed(params, test, cache=not is_full)
            bank = self.embed(params, train, cache=not is_full) if train else None
            if not all(np.isfinite(part[0]).all() for part in (queries, bank) if part):
                raise DivergedError(f"The encoder's features are not finite at step {step}.")
            if not self.scores:
                return {}
            rank = rankme(queries[0])
            if step > 0 and rank < _COLLAPSED_RANK:
                log.warning(_COLLAPSED, step, rank)
            return (self._accuracies(bank, queries, is_full) if bank else {}) | {"rankme": rank}

    def _accuracies(self, bank: tuple[np.ndarray, Labels], queries: tuple[np.ndarray, Labels], linear: bool) -> dict:
        (train, labels), (test, truth) = ([part[pair[1] >= 0] for part in pair] for pair in (bank, queries))
        if not (len(labels) and len(truth)):
            return {}
        scores = {"knn_top1": 100 * float(np.mean(knn_predict(train, labels, test) == truth))}
        if linear:
            right = fit_probe(train, labels, self.embed.clock.tick).predict(test) == truth
            scores |= {"linear_top1": 100 * float(right.mean()), "examples": len(truth), "train_examples": len(labels)}
        return scores


@dataclass(frozen=True)
class ClassifierMonitor:
    """Scores a classifier on a sample of the held-out split, and on the whole split at the last step."""

    splits: EvalSplits
    predict: DistributedInference
    last_step: int

    def __call__(self, params: Any, step: int) -> dict[str, float]:
        last = step == self.last_step
        with self.predict.clock.during("monitoring"):
            predictions, labels = self.predict(params, self.splits.whole if last else self.splits.queries, not last)
        right = (predictions == labels)[labels >= 0]
        return {"top1": 100 * float(right.mean()), "examples": len(right)} if len(right) else {}
