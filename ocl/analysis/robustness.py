"""`ocl analyze robustness`: what blur and occlusion do to a probe's answers, and to the features under them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from ocl.analysis import bootstrap
from ocl.analysis.attention import rollout
from ocl.analysis.perturb import CONDITIONS, Ranking, perturbed
from ocl.analysis.sample import Sample
from ocl.analysis.subject import Batch, Subject, joined
from ocl.errors import InputError
from ocl.evaluate.linear import linear_classifier
from ocl.model.backbone import Images, Weights
from ocl.model.patches import unit_scale
from ocl.model.shape import ViTShape
from ocl.objectives.tsp import unit
from ocl.report.measures import Estimate, Result

_COMMON = 60  # percent of a class's images
_RESAMPLES = 100
_MOST_K = 255  # a rank is kept in a byte


class _Seen(NamedTuple):
    features: Float[np.ndarray, "batch width"]
    direction: Float[np.ndarray, "batch width"]  # of the patches' mean
    heads: Float[np.ndarray, "batch layers heads features"]  # averaged over the patches
    rollout: Ranking


class _Fate(NamedTuple):
    """One image's. The first condition is the clean image."""

    label: int
    right: Bool[np.ndarray, " conditions"]
    alignment: Float[np.ndarray, " conditions"]
    ranks: UInt8[np.ndarray, "conditions features"]
    direction: Float[np.ndarray, " width"]


def top_counts(shape: ViTShape, asked: Sequence[int]) -> list[int]:
    """The values of k. By default a sixteenth, an eighth and a quarter of a head's features."""
    size = shape.width // shape.heads
    if (most := min(size, _MOST_K)) < max(asked, default=0):
        raise InputError(f"--k must be at most {most}, as a head has {size} features, but is {max(asked)}.")
    return sorted(set(asked or (min(max(size // part, 1), most) for part in (16, 8, 4))))


def ranks_of(heads: Float[np.ndarray, "batch layers heads features"]) -> UInt8[np.ndarray, "batch features"]:
    """Each feature's place within its head, from 0 for the largest magnitude."""
    ranks = np.argsort(np.argsort(-np.abs(heads), axis=-1, kind="stable"), axis=-1)
    return ranks.clip(max=_MOST_K).astype(np.uint8).reshape(len(heads), -1)


def common_counts(
    ranks: UInt8[np.ndarray, "images conditions features"], k: int, times: Float[np.ndarray, "resamples images"]
) -> Int[np.ndarray, "resamples conditions"]:
    """For one class: how many of the features that are common when clean are common in each condition."""

    def common(chosen: Bool[np.ndarray, "images features"]) -> Bool[np.ndarray, "resamples features"]:
        return times.astype(np.float32) @ chosen >= -(-_COMMON * len(ranks) // 100)

    clean = common(ranks[:, 0] < k)
    used = np.flatnonzero(clean.any(axis=0))
    return np.stack([(clean[:, used] & common(each[:, used] < k)).sum(axis=1) for each in ranks.swapaxes(0, 1)], axis=1)


def measure(subject: Subject, sample: Sample, pool: str, ks: Sequence[int]) -> list[Result]:
    ks, result = top_counts(subject.shape, ks), subject.result()

    @subject.compiled
    def look(weights: Weights, images: Images) -> tuple[Array, ...]:
        layers = subject.backbone.trace(weights, images)
        tokens, heads = layers[-1].normed, jnp.stack([layer.heads[:, 1:].mean(axis=1) for layer in layers], axis=1)
        mean = tokens[:, 1:].mean(axis=1)
        return tokens[:, 0] if pool == "cls" else mean, unit(mean), heads, rollout([each.attention for each in layers])

    def see(images: np.ndarray) -> _Seen:
        return _Seen(*look(unit_scale(images)))

    known = [(see(batch.images).features, batch.labels) for batch in subject.batches(sample.train, "training images")]
    predict, rows = linear_classifier(*joined(known)), []
    counts = np.zeros((1 + _RESAMPLES, len(ks), 1 + len(CONDITIONS)))
    for label, members in itertools.groupby(_fates(subject, sample, see, predict), lambda fate: fate.label):
        fates = list(members)
        ranks, times = np.stack([fate.ranks for fate in fates]), bootstrap.resamples(len(fates), _RESAMPLES, label)
        counts += np.stack([common_counts(ranks, k, times) for k in ks], axis=1)
        rows += [(fate.right, fate.alignment, fate.direction) for fate in fates]
    right, alignment, directions = map(np.stack, zip(*rows, strict=True))
    _add_measures(result, right, alignment, directions)
    _add_retention(result, counts, ks, len(right))
    result.facts = {"examples": len(right), **sample.learnt_from(), "pool": pool, "ks": ks}
    shown = subject.shown(sample.examples)
    changed = _perturbed(subject, sample, shown, see(shown.images).rollout)
    result.pictures = {"images": subject.viewable(shown.images)}
    result.pictures |= {"changed": dict(zip(CONDITIONS, map(subject.viewable, changed), strict=True))}
    return [result]


def _perturbed(subject: Subject, sample: Sample, batch: Batch, guide: Ranking) -> Iterator[np.ndarray]:
    chance = np.stack(
        [np.random.default_rng([sample.wanted.seed, at]).random(guide.shape[1]) for at in batch.positions]
    )
    return perturbed(unit_scale(batch.images), guide, chance, subject.model.pixels.mean)


def _fates(
    subject: Subject, sample: Sample, see: Callable[[np.ndarray], _Seen], predict: Callable[[np.ndarray], np.ndarray]
) -> Iterator[_Fate]:
    """Class by class, so that only one class's ranks are ever held."""
    for batch in subject.batches(sample.by_class, "blur and occlusion"):
        clean = see(batch.images)
        found = [
            (
                predict(seen.features) == batch.labels,
                (seen.direction * clean.direction).sum(axis=1),
                ranks_of(seen.heads),
            )
            for seen in itertools.chain([clean], map(see, _perturbed(subject, sample, batch, clean.rollout)))
        ]
        by_image = (np.stack(parts, axis=1) for parts in zip(*found, strict=True))
        yield from map(_Fate, batch.labels.tolist(), *by_image, clean.direction)


def _by_condition(result: Result, name: str, estimate: Estimate, **at: int) -> None:
    parts = np.broadcast_arrays(*estimate)
    for (perturbation, level), *each in zip(CONDITIONS, *parts, strict=True):
        result.add(name, Estimate(*each), {"perturbation": perturbation, "level": level, **at})


def _add_measures(
    result: Result,
    right: Bool[np.ndarray, "images conditions"],
    alignment: Float[np.ndarray, "images conditions"],
    directions: Float[np.ndarray, "images width"],
) -> None:
    top1, right, alignment = 100.0 * right, right[:, 1:], alignment[:, 1:]
    result.add("top1", bootstrap.mean(top1[:, 0]))
    # All of an encoder's features share a direction, so this, and not zero, is what no alignment looks like.
    others = (directions @ directions.sum(axis=0, dtype=float) - 1) / max(len(directions) - 1, 1)
    result.add("alignment_unrelated", bootstrap.mean(others))
    for name, values in {
        "perturbed_top1": top1[:, 1:],
        "top1_change": top1[:, 1:] - top1[:, :1],
        "alignment": alignment,
        "alignment_when_right": np.where(right, alignment, np.nan),
        "alignment_when_wrong": np.where(right, np.nan, alignment),
    }.items():
        _by_condition(result, name, bootstrap.mean(values))
    guided, random = (top1[:, 1:][:, [kind == each for each, _ in CONDITIONS]] for kind in ("guided", "random"))
    result.add("guided_against_random", bootstrap.mean((guided - random).mean(axis=1)))


def _add_retention(
    result: Result, counts: Float[np.ndarray, "resamples ks conditions"], ks: Sequence[int], images: int
) -> None:
    result.add("common_features", bootstrap.around(counts[:, :, 0], images, (0, np.inf)), k=ks)
    shares = 100 * counts[:, :, 1:] / np.where(counts[:, :, :1] > 0, counts[:, :, :1], np.nan)
    for at, k in enumerate(ks):
        _by_condition(result, "retention", bootstrap.around(shares[:, at], images, (0, 100)), k=k)
