"""`ocl analyze subspaces`: how far apart the classes lie in each layer."""

import itertools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from threadpoolctl import threadpool_limits

from ocl.analysis import bootstrap
from ocl.analysis.angles import Subspaces, smallest_angles
from ocl.analysis.encoder import AnalyzedEncoder
from ocl.analysis.sample import Sample
from ocl.errors import InputError
from ocl.evaluation.inference import concatenate
from ocl.evaluation.knn import knn_predict
from ocl.model.backbone import Images, Weights
from ocl.model.config import ViTConfig
from ocl.report.measures import Result

MAX_CLASSES = 100
_KS = (1, 2, 4, 8, 16)
_MAX_K = 32  # The memory for each resample grows with the square of k.
_GROUPS = 10  # A class's images are resampled in groups, because each group needs a Gram matrix for every layer.
_MAPPED_IMAGES, _MAPPED_LAYERS = 300, 4
_WHOLE, _HALVES = slice(None), (slice(0, None, 2), slice(1, None, 2))

ByLayer = Float[np.ndarray, "images layers width"]
ByClass = list[list[Subspaces]]  # The inner lists are by layer.
Tokens = Iterator[tuple[int, Float[np.ndarray, "layers patches width"]]]  # Each image's label and tokens.


def dimensions(config: ViTConfig, requested: Sequence[int]) -> list[int]:
    """Returns the values of k.

    Two subspaces of more than half the width always intersect, and one image spans only as many dimensions as it has
    patches.
    """
    limit = min(config.width // 2, config.grid**2, _MAX_K)
    if max(requested, default=0) > limit:
        reason = f"the least of half the width, an image's patches and {_MAX_K}"
        raise InputError(f"--k must be at most {limit}, {reason}, but is {max(requested)}.")
    return sorted(set(requested or (k for k in _KS if k <= limit)))


def measure(encoder: AnalyzedEncoder, sample: Sample, pool: str, ks: Sequence[int]) -> list[Result]:
    """Measures the angles between the classes' subspaces and the kNN accuracy, in every layer."""
    ks, result, layers = dimensions(encoder.config, ks), encoder.result(), range(1, encoder.config.depth + 1)

    @encoder.batched
    def forward(weights: Weights, images: Images) -> tuple[Array, Array]:
        traced = encoder.backbone.trace(weights, images)
        pooled = [layer.normed[:, 0] if pool == "cls" else layer.normed[:, 1:].mean(axis=1) for layer in traced]
        return jnp.stack(pooled, axis=1), jnp.stack([layer.tokens[:, 1:] for layer in traced], axis=1)

    def tokens_by_class() -> Tokens:
        for batch in encoder.batches(sample.by_class, "class subspaces"):
            pooled, tokens = forward(batch.images)
            pooled_batches.append((pooled, batch.labels))
            yield from zip(batch.labels.tolist(), tokens, strict=True)

    pooled_batches: list[tuple[ByLayer, np.ndarray]] = []
    whole, halves = _class_subspaces(tokens_by_class(), encoder.config, max(ks))
    features, labels = concatenate(pooled_batches)
    if len(whole) < 2:
        raise InputError(f"Only one class of the split {sample.split} has an image that can be read.")
    with threadpool_limits(1):
        # With one image in each class, all resamples are the same, so there is no interval.
        _add_angles(result, whole, halves, ks, len(labels) if len(labels) > len(whole) else 1)
    bank, bank_labels = encoder.collect(lambda batch: forward(batch.images)[0], sample.train, "neighbours")
    right = [knn_predict(bank[:, layer - 1], bank_labels, features[:, layer - 1]) == labels for layer in layers]
    result.add("layer_knn_top1", bootstrap.mean(100 * np.stack(right, axis=1)), layer=layers)
    result.add("knn_top1", bootstrap.mean(100 * right[-1]))
    result.facts = {"examples": len(labels), **sample.training_facts(), "pool": pool, "ks": ks}
    shown = encoder.shown(sample.examples)
    result.pictures = {"images": encoder.viewable(shown.images), "names": [sample.classes[at] for at in shown.labels]}
    result.pictures |= _maps(features, labels, sample)
    return [result]


def _class_subspaces(images: Tokens, config: ViTConfig, k: int) -> tuple[ByClass, tuple[ByClass, ByClass]]:
    """Returns the subspaces of each class, and of the two halves of each class that has at least four images."""
    whole: ByClass = []
    halves: tuple[ByClass, ByClass] = [], []
    grams = np.empty((config.depth, _GROUPS, config.width, config.width), np.float32)
    for label, members in itertools.groupby(images, lambda image: image[0]):
        grams[:], count = 0, 0
        for count, (_, tokens) in enumerate(members, 1):
            grams[:, (count - 1) % _GROUPS] += tokens.swapaxes(1, 2) @ tokens
        parts = zip((whole, *halves), (_WHOLE, *_HALVES) if count >= 4 else (_WHOLE,), strict=False)
        with threadpool_limits(1):  # In many small problems, BLAS threads only wait for each other.
            for number, (sets, groups) in enumerate(parts):
                sets.append([Subspaces.of(layer[:count][groups], k, 3 * label + number) for layer in grams])
    return whole, halves


def _add_angles(result: Result, whole: ByClass, halves: tuple[ByClass, ByClass], ks: list[int], images: int) -> None:
    """Adds the mean angles.

    Any two small samples differ by an angle, so the angle between the halves of one class is the baseline.
    """

    def mean_angles(first: ByClass, second: ByClass, pairs: np.ndarray) -> Float[np.ndarray, "1+resamples layers ks"]:
        by_layer = zip(zip(*first, strict=True), zip(*second, strict=True), strict=True)
        return np.stack([smallest_angles(a, b, pairs, ks).mean(axis=2) for a, b in by_layer], axis=1)

    angles, layers = mean_angles(whole, whole, np.array(np.triu_indices(len(whole), 1))), range(1, len(whole[0]) + 1)
    result.add("angle", bootstrap.around(angles, images, (0, 90)), layer=layers, k=ks)
    result.add("angle_growth", bootstrap.around(angles[:, -1] - angles[:, 0], images, (-90, 90)), k=ks)
    if (count := len(halves[0])) > 1:
        same = mean_angles(*halves, np.array(np.diag_indices(count)))
        other = mean_angles(*halves, np.array(np.nonzero(~np.eye(count, dtype=bool))))
        result.add("angle_within_class", bootstrap.around(same, images, (0, 90)), layer=layers, k=ks)
        result.add("angle_excess", bootstrap.around(other - same, images, (-90, 90)), layer=layers, k=ks)


def _maps(features: ByLayer, labels: Int[np.ndarray, " images"], sample: Sample) -> dict[str, object]:
    """Returns t-SNE maps of some of the images, in a few layers."""
    from sklearn.manifold import TSNE

    kept = np.random.default_rng(0).permutation(len(labels))[:_MAPPED_IMAGES]
    layers = np.unique(np.linspace(0, features.shape[1] - 1, _MAPPED_LAYERS).round().astype(int))
    tsne = TSNE(perplexity=min(30, (len(kept) - 1) / 3), metric="cosine", init="random", max_iter=500, random_state=0)
    with threadpool_limits(1):
        places = {int(layer) + 1: tsne.fit_transform(features[kept, layer]) for layer in layers}
    return {"maps": places, "labels": labels[kept], "classes": sample.classes}
