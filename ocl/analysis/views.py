"""`ocl analyze views`: do two views of an image show the same thing?"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from ocl.analysis import bootstrap
from ocl.analysis.coverage import BINS, coverage, coverage_facts, patches_on_object
from ocl.analysis.encoder import SHOWN, AnalyzedEncoder
from ocl.analysis.pairs import CHANGES, Masking, changed, colour_statistics, side_by_side
from ocl.analysis.sample import Sample
from ocl.data.display import show_patches
from ocl.data.objects import Objects
from ocl.encoders.load import Batch
from ocl.evaluation.inference import concatenate
from ocl.evaluation.knn import Features
from ocl.evaluation.linear import fit_probe
from ocl.model.backbone import Images, Weights
from ocl.objectives.tsp import l2_normalize
from ocl.objectives.views import example_keys
from ocl.report.measures import Result
from ocl.study.grouping import grouped

_CANDIDATES = 100  # A view is matched among at most this many images.
_TIE = 1e-6  # Cosines in float32 that differ by less than this are equal.
_PAIRS = ("random split", "one on each", "unrelated")
_AXES: dict[str, dict[str, Sequence]] = {
    "matched": {"cue": ("encoder", "colour"), "change": CHANGES},
    "matching_fall": {"cue": ("encoder", "colour"), "change": CHANGES[1:]},
    "two_objects_cosine": {"pair": _PAIRS},
    "two_objects_same_class": {"pair": _PAIRS},
    "view_coverage": {"view": ("A", "B")},
    "min_coverage_distribution": {"from": [number / BINS for number in range(BINS)]},
}

Predict = Callable[[np.ndarray], np.ndarray]
ByImage = dict[str, np.ndarray]


def matched(a: Features, b: Features) -> Float[np.ndarray, " images"]:
    """Returns whether each unit vector in `a` is nearest to the same row of `b`. Ties share the credit."""
    cosines = a.astype(float) @ b.T
    is_nearest = cosines >= cosines.max(axis=1, keepdims=True) - _TIE
    return np.diagonal(is_nearest) / is_nearest.sum(axis=1)


def _mean_where(table: Shaped[np.ndarray, "images images"], counts: Bool[np.ndarray, "images images"]) -> np.ndarray:
    """Returns each row's mean over the entries that count, or NaN if none counts."""
    return (table * counts).sum(axis=1) / np.where(counts.any(axis=1), counts.sum(axis=1), np.nan)


def _kinds(batch: Batch, labelled: bool) -> Int[np.ndarray, " images"]:
    """Returns each image's class. Without labels, every image is its own class."""
    return batch.labels if labelled else batch.positions


class _ViewPairs:
    """Draws pairs of views under one masking, and compares their features."""

    def __init__(self, encoder: AnalyzedEncoder, masking: Masking, seed: int, pool: str) -> None:
        self._encoder, self._masking, self._seed, self._pool = encoder, masking, seed, pool
        self.pair, self.two_objects = encoder.batched(self._pair), encoder.batched(self._two_objects)
        self.one_view = encoder.batched(self._one_view)

    def first_view(self, batch: Batch) -> Features:
        """Returns the features of view A in the first draw."""
        return self.one_view(batch.images, batch.positions)

    def _one_view(self, weights: Weights, images: Images, positions: Array) -> Array:
        views = self._masking.views(example_keys(self._seed, 0, positions), self._encoder.config)
        return self._encoder.features(weights, images, self._pool, views[:, :1])[:, 0]

    def _pair(self, weights: Weights, images: Images, positions: Array, draw: Array) -> dict[str, Array]:
        """Returns the features of view A, and then of view B under each of the `CHANGES`."""
        config, pixels = self._encoder.config, self._encoder.model.pixels
        keys = example_keys(self._seed, draw, positions)
        views = self._masking.views(keys, config)
        pictures = jax.lax.collapse(changed(images, keys, pixels)[:, np.array([0, 0, 1, 2])], 0, 2)
        patches = jax.lax.collapse(views[:, np.array([0, 1, 1, 1])], 0, 2)
        features = self._encoder.features(weights, pictures, self._pool, patches[:, None]).reshape(len(images), 4, -1)
        colours = colour_statistics(pictures, patches, config.patch_size, pixels).reshape(len(images), 4, -1)
        return {
            "views": views,
            "features": features,
            "encoder": l2_normalize(features),
            "colour": l2_normalize(colours),
        }

    def _two_objects(self, weights: Weights, images: Images, positions: Array, draw: Array) -> tuple[Array, ...]:
        views = self._masking.of_two_objects(example_keys(self._seed, draw, positions), self._encoder.config)
        features = self._encoder.features(weights, images, self._pool, views)
        return features, l2_normalize(features)

    def draw(self, group: Batch, draw: int, predict: Predict | None) -> tuple[ByImage, np.ndarray]:
        """Returns each image's measures in one draw, and the patches of its two views."""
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
        return rows | self._two_object_scores(group, draw, predict), found["views"]

    def _two_object_scores(self, group: Batch, draw: int, predict: Predict | None) -> ByImage:
        """Returns the measures of pictures that join two images of different classes."""
        kinds = _kinds(group, predict is not None)
        images, joins = side_by_side(group.images, kinds, self._encoder.config)
        if not len(images):
            return {}
        features, units = self.two_objects(images, group.positions[joins[:, 0]], draw=draw)
        unrelated = (kinds[joins][:, None, :, None] != kinds[joins][:, None]).all(axis=(2, 3))

        def three_pairs(random: np.ndarray, apart: np.ndarray) -> Float[np.ndarray, "images 3"]:
            """Reads the three kinds of pair from tables of every picture's view A against every view B."""
            return np.stack([np.diagonal(random), np.diagonal(apart), _mean_where(random, unrelated)], axis=1)

        rows = {"two_objects_cosine": three_pairs(units[:, 0] @ units[:, 1].T, units[:, 2] @ units[:, 3].T)}
        if predict:
            a, b, left, right = predict(features).T
            rows["two_objects_same_class"] = 100 * three_pairs(a[:, None] == b, left[:, None] == right)
        return rows


def measure(
    encoder: AnalyzedEncoder,
    sample: Sample,
    maskings: Sequence[Masking],
    draws: int,
    pool: str,
    objects: Objects | None,
) -> list[Result]:
    """Returns a result for each masking, from `draws` pairs of views of each image."""
    results, count = [], len(sample.examples)
    if sample.classes:
        bank, (queries, labels) = (
            encoder.collect(lambda batch: encoder.embed(batch.images, pool), examples, "whole images")
            for examples in (sample.train, sample.examples)
        )
        whole_top1 = bootstrap.mean(100.0 * (fit_probe(*bank).predict(queries) == labels))
    for masking in maskings:
        result = encoder.result(mask_ratio=masking.ratio, mask=masking.kind)
        pairs, predict = _ViewPairs(encoder, masking, sample.wanted.seed, pool), None
        if sample.classes:
            predict = fit_probe(*encoder.collect(pairs.first_view, sample.train, "training views")).predict
            result.add("whole_top1", whole_top1)
            result.facts |= sample.training_facts()
        rows, covered, size = [], [], math.ceil(count / math.ceil(count / _CANDIDATES))
        for group in encoder.batches(sample.examples, f"views at {masking.ratio:g}", size):
            drawn, views = zip(*(pairs.draw(group, draw, predict) for draw in range(draws)), strict=True)
            rows.append({name: np.mean([each[name] for each in drawn], axis=0) for name in drawn[0]})
            if objects:
                on_object, has_object = patches_on_object(encoder, objects, group.positions)
                covered.append(coverage(on_object, np.stack(views, axis=1)[has_object]))
        sizes = [len(row["matched"]) for row in rows]
        patches = {"view_patches": masking.length(encoder.config), "patches": encoder.config.grid**2}
        matching = {"candidates": max(sizes), "matched_by_chance": 100 * len(sizes) / sum(sizes)}
        result.facts |= {"examples": sum(sizes), "draws": draws, "pool": pool, **patches, **matching}
        result.facts |= coverage_facts(concatenate(covered)["object_share"]) if objects else {}
        for name, values in grouped(pair for row in rows + covered for pair in row.items()).items():
            result.add(name, bootstrap.mean(np.concatenate(values)), None, **_AXES.get(name, {}))
        result.pictures = {} if encoder.is_control else _pictures(encoder, sample, masking, objects)
        results.append(result)
    return results


def _pictures(
    encoder: AnalyzedEncoder, sample: Sample, masking: Masking, objects: Objects | None
) -> dict[str, np.ndarray]:
    """Returns rows of pictures that show the first draw, by their titles."""
    config, pixels, shown = encoder.config, encoder.model.pixels, encoder.shown(sample.examples, 3 * SHOWN)
    images, positions = shown.images, shown.positions
    doubles = side_by_side(images, _kinds(shown, bool(sample.classes)), config)[0][:SHOWN]

    @jax.jit
    def drawn(images: Images, positions: Int[Array, " batch"]) -> tuple[Array, ...]:
        keys = example_keys(sample.wanted.seed, 0, positions)
        return changed(images, keys, pixels), masking.views(keys, config), masking.of_two_objects(keys, config)

    three, views, apart = map(np.asarray, drawn(images[:SHOWN], positions[:SHOWN]))

    def view(pictures: np.ndarray, patches: np.ndarray) -> np.ndarray:
        return show_patches(encoder.viewable(pictures), patches[: len(pictures)], config.patch_size)

    rows = {"image": encoder.viewable(three[:, 0])}
    if objects:
        on_object, has_object = patches_on_object(encoder, objects, positions[:SHOWN])
        patches = np.full((len(three), config.grid**2), -1)
        patches[has_object] = np.where(on_object, np.arange(config.grid**2), -1)
        rows["object"] = view(three[:, 0], patches)
    rows |= {"view A": view(three[:, 0], views[:, 0]), "view B": view(three[:, 0], views[:, 1])}
    rows |= {"B recoloured": view(three[:, 1], views[:, 1]), "B cropped apart": view(three[:, 2], views[:, 1])}
    if len(doubles):
        rows |= {"two objects": encoder.viewable(doubles), "one on each: A": view(doubles, apart[:, 2])}
    return rows
