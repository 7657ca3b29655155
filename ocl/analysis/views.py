"""`ocl analyze views`: do two views of an image show the same thing?"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from ocl.analysis import bootstrap
from ocl.analysis.coverage import add_coverage, coverage, patches_on_object
from ocl.analysis.pairs import CHANGES, Masking, changed, colour_statistics, side_by_side
from ocl.analysis.sample import Sample
from ocl.analysis.subject import SHOWN, Batch, Subject, joined
from ocl.data.display import only
from ocl.data.objects import Objects
from ocl.evaluate.features import extract
from ocl.evaluate.linear import linear_classifier
from ocl.model.backbone import Images, Weights
from ocl.objectives.tsp import unit
from ocl.objectives.views import example_keys
from ocl.report.measures import Result

_CANDIDATES = 100  # the most images that a view is matched among
_TIE = 1e-6  # of a cosine in float32
_PAIRS = ("random split", "one on each", "unrelated")
_AXES: dict[str, dict[str, Sequence[str]]] = {
    "matched": {"cue": ("encoder", "colour"), "change": CHANGES},
    "matching_fall": {"cue": ("encoder", "colour"), "change": CHANGES[1:]},
    "two_objects_cosine": {"pair": _PAIRS},
    "two_objects_same_class": {"pair": _PAIRS},
}

Predict = Callable[[np.ndarray], np.ndarray]
ByImage = dict[str, np.ndarray]


def matched(a: Float[np.ndarray, "images width"], b: Float[np.ndarray, "images width"]) -> Float[np.ndarray, " images"]:
    """Whether each of the unit vectors `a` is nearest to its own row of `b`. A tie is shared out."""
    cosines = a.astype(float) @ b.T
    is_nearest = cosines >= cosines.max(axis=1, keepdims=True) - _TIE
    return np.diagonal(is_nearest) / is_nearest.sum(axis=1)


def _mean_where(table: Shaped[np.ndarray, "images images"], counts: Bool[np.ndarray, "images images"]) -> np.ndarray:
    """By row, and NaN where nothing counts."""
    return (table * counts).sum(axis=1) / np.where(counts.any(axis=1), counts.sum(axis=1), np.nan)


def _kinds(batch: Batch, labelled: bool) -> Int[np.ndarray, " images"]:
    """Without classes, each image is a kind of its own."""
    return batch.labels if labelled else batch.positions


class _Trial:
    """One encoder's views under one masking."""

    def __init__(self, subject: Subject, masking: Masking, seed: int, pool: str) -> None:
        self._subject, self._masking, self._seed, self._pool = subject, masking, seed, pool
        self.pair, self.two_objects = subject.compiled(self._pair), subject.compiled(self._two_objects)
        self.one_view = subject.compiled(self._one_view)

    def _features(self, weights: Weights, images: Images, views: Array) -> Array:
        return self._subject.encoder.features(weights, images, self._pool, views)

    def _one_view(self, weights: Weights, images: Images, positions: Array) -> Array:
        views = self._masking.views(example_keys(self._seed, 0, positions), self._subject.shape)
        return self._features(weights, images, views[:, :1])[:, 0]

    def _pair(self, weights: Weights, images: Images, positions: Array, draw: Array) -> dict[str, Array]:
        """View A, then view B under each of the changes."""
        shape, pixels = self._subject.shape, self._subject.model.pixels
        keys = example_keys(self._seed, draw, positions)
        views = self._masking.views(keys, shape)
        pictures = jax.lax.collapse(changed(images, keys, pixels)[:, np.array([0, 0, 1, 2])], 0, 2)
        patches = jax.lax.collapse(views[:, np.array([0, 1, 1, 1])], 0, 2)
        features = self._features(weights, pictures, patches[:, None]).reshape(len(images), 4, -1)
        colours = colour_statistics(pictures, patches, shape.patch_size, pixels).reshape(len(images), 4, -1)
        return {"views": views, "features": features, "encoder": unit(features), "colour": unit(colours)}

    def _two_objects(self, weights: Weights, images: Images, positions: Array, draw: Array) -> tuple[Array, ...]:
        views = self._masking.of_two_objects(example_keys(self._seed, draw, positions), self._subject.shape)
        features = self._features(weights, images, views)
        return features, unit(features)

    def draw(self, group: Batch, draw: int, predict: Predict | None) -> tuple[ByImage, np.ndarray]:
        found = self.pair(group.images, group.positions, draw=draw)
        cues = [found[cue].swapaxes(0, 1) for cue in ("encoder", "colour")]
        hits = 100 * np.array([[matched(a, b) for b in others] for a, *others in cues]).transpose(2, 0, 1)
        rows = {"matched": hits, "matching_fall": hits[..., :1] - hits[..., 1:]}
        if predict:
            a, b = predict(found["features"][:, :2]).T
            shares = {
                "same_class": a == b,
                "same_class_unrelated": _mean_where(a[:, None] == b, ~np.eye(len(a), dtype=bool)),
                "both_right": (a == group.labels) & (b == group.labels),
                "view_top1": np.mean([a == group.labels, b == group.labels], axis=0),
            }
            rows |= {name: 100.0 * share for name, share in shares.items()}
        return rows | self._hard_case(group, draw, predict), found["views"]

    def _hard_case(self, group: Batch, draw: int, predict: Predict | None) -> ByImage:
        kinds = _kinds(group, predict is not None)
        images, joins = side_by_side(group.images, kinds, self._subject.shape)
        if not len(images):
            return {}
        features, units = self.two_objects(images, group.positions[joins[:, 0]], draw=draw)
        unrelated = (kinds[joins][:, None, :, None] != kinds[joins][:, None]).all(axis=(2, 3))

        def three_pairs(random: np.ndarray, apart: np.ndarray) -> Float[np.ndarray, "images 3"]:
            """From every picture's view A against every picture's view B."""
            return np.stack([np.diagonal(random), np.diagonal(apart), _mean_where(random, unrelated)], axis=1)

        rows = {"two_objects_cosine": three_pairs(units[:, 0] @ units[:, 1].T, units[:, 2] @ units[:, 3].T)}
        if predict:
            named = predict(features).T
            rows["two_objects_same_class"] = 100 * three_pairs(
                named[0, :, None] == named[1], named[2, :, None] == named[3]
            )
        return rows


def measure(
    subject: Subject, sample: Sample, maskings: Sequence[Masking], draws: int, pool: str, objects: Objects | None
) -> list[Result]:
    whole = _whole_images_right(subject, sample, pool) if sample.classes else None
    results, count = [], len(sample.examples)
    for masking in maskings:
        result = subject.result(mask_ratio=masking.ratio, mask=masking.kind)
        trial, predict = _Trial(subject, masking, sample.wanted.seed, pool), None
        if whole is not None:
            batches = subject.batches(sample.train, "training views")
            predict = linear_classifier(*joined([(trial.one_view(b.images, b.positions), b.labels) for b in batches]))
            result.add("whole_top1", bootstrap.mean(100.0 * whole))
            result.facts |= sample.learnt_from()
        rows, covered, sizes = [], [], []
        size = math.ceil(count / math.ceil(count / _CANDIDATES))
        for group in subject.batches(sample.examples, f"views at {masking.ratio:g}", size):
            drawn, views = zip(*(trial.draw(group, draw, predict) for draw in range(draws)), strict=True)
            rows.append({name: np.mean([each[name] for each in drawn], axis=0) for name in drawn[0]})
            sizes.append(len(group.images))
            if objects:
                on_object, has_one = patches_on_object(subject, objects, group.positions)
                covered.append(coverage(on_object, np.stack(views, axis=1)[has_one]))
        for name in dict.fromkeys(name for row in rows for name in row):
            values = np.concatenate([row[name] for row in rows if name in row])
            result.add(name, bootstrap.mean(values), None, **_AXES.get(name, {}))
        result.facts |= {
            "examples": sum(sizes),
            "draws": draws,
            "pool": pool,
            "view_patches": masking.length(subject.shape),
        }
        result.facts |= {
            "patches": subject.shape.grid**2,
            "candidates": max(sizes),
            "matched_by_chance": 100 * len(sizes) / sum(sizes),
        }
        if objects:
            add_coverage(result, joined(covered))
        result.pictures = {} if subject.is_control else _pictures(subject, sample, masking, objects)
        results.append(result)
    return results


def _whole_images_right(subject: Subject, sample: Sample, pool: str) -> Bool[np.ndarray, " images"]:
    doing = f"{subject.label}: whole images"
    known, asked = (extract(subject.encoder, examples, pool, doing) for examples in (sample.train, sample.examples))
    return linear_classifier(known.values, known.labels)(asked.values) == asked.labels


def _pictures(subject: Subject, sample: Sample, masking: Masking, objects: Objects | None) -> dict[str, np.ndarray]:
    """The first draw, by the titles of its rows."""
    shape, shown = subject.shape, subject.shown(sample.examples, 3 * SHOWN)
    images, positions = shown.images, shown.positions
    doubles = side_by_side(images, _kinds(shown, bool(sample.classes)), shape)[0][:SHOWN]

    @jax.jit
    def drawn(images: Images, positions: Int[Array, " batch"]) -> tuple[Array, ...]:
        keys = example_keys(sample.wanted.seed, 0, positions)
        return (
            changed(images, keys, subject.model.pixels),
            masking.views(keys, shape),
            masking.of_two_objects(keys, shape),
        )

    three, views, apart = map(np.asarray, drawn(images[:SHOWN], positions[:SHOWN]))

    def view(pictures: np.ndarray, patches: np.ndarray) -> np.ndarray:
        return only(subject.viewable(pictures), patches[: len(pictures)], shape.patch_size)

    rows = {"image": subject.viewable(three[:, 0])}
    if objects:
        on_object, has_one = patches_on_object(subject, objects, positions[:SHOWN])
        patches = np.full((len(three), shape.grid**2), -1)
        patches[has_one] = np.where(on_object, np.arange(shape.grid**2), -1)
        rows["object"] = view(three[:, 0], patches)
    rows |= {"view A": view(three[:, 0], views[:, 0]), "view B": view(three[:, 0], views[:, 1])}
    rows |= {"B recoloured": view(three[:, 1], views[:, 1]), "B cropped apart": view(three[:, 2], views[:, 1])}
    if len(doubles):
        rows |= {"two objects": subject.viewable(doubles), "one on each: A": view(doubles, apart[:, 2])}
    return rows
