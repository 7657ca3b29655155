"""`ocl analyze subspaces`: how far apart the classes lie in each layer."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from threadpoolctl import threadpool_limits

from ocl.analysis import bootstrap
from ocl.analysis.angles import Subspaces, smallest_angles
from ocl.analysis.sample import Sample
from ocl.analysis.subject import Subject, joined
from ocl.errors import InputError
from ocl.evaluate.knn import knn_predict
from ocl.model.backbone import Images, Weights
from ocl.model.shape import ViTShape
from ocl.report.measures import Result

MAX_CLASSES = 100
_KS = (1, 2, 4, 8, 16)
_MOST_K = 32  # what is kept of each resample grows with its square
_GROUPS = 10  # a class's images are resampled in this many groups, as each has a Gram matrix for every layer
_MAPPED_IMAGES, _MAPPED_LAYERS = 300, 4
_WHOLE, _HALVES = slice(None), (slice(0, None, 2), slice(1, None, 2))

ByLayer = Float[np.ndarray, "images layers width"]
Sets = list[list[Subspaces]]  # by class, then by layer


def dimensions(shape: ViTShape, asked: Sequence[int]) -> list[int]:
    """The values of k. Two subspaces of over half the width always meet, and one image spans only its patches."""
    most = min(shape.width // 2, shape.grid**2, _MOST_K)
    if max(asked, default=0) > most:
        raise InputError(
            f"--k must be at most {most}, the least of half the width, an image's patches and {_MOST_K}, but is "
            f"{max(asked)}."
        )
    return sorted(set(asked or (k for k in _KS if k <= most)))


def measure(subject: Subject, sample: Sample, pool: str, ks: Sequence[int]) -> list[Result]:
    ks, result, layers = dimensions(subject.shape, ks), subject.result(), range(1, subject.shape.depth + 1)

    @subject.compiled
    def look(weights: Weights, images: Images) -> tuple[Array, Array]:
        traced = subject.backbone.trace(weights, images)
        pooled = [layer.normed[:, 0] if pool == "cls" else layer.normed[:, 1:].mean(axis=1) for layer in traced]
        return jnp.stack(pooled, axis=1), jnp.stack([layer.tokens[:, 1:] for layer in traced], axis=1)

    seen: list[tuple[ByLayer, np.ndarray]] = []
    whole, halves = _class_subspaces(_tokens(subject, sample, look, seen), subject.shape, max(ks))
    features, labels = joined(seen)
    if len(whole) < 2:
        raise InputError(f"Only one class of the split {sample.split} has an image that can be read.")
    with threadpool_limits(1):  # with one image in each class, no resample differs, so there is no interval
        _add_angles(result, whole, halves, ks, len(labels) if len(labels) > len(whole) else 1)
    bank, taught = joined([(look(each.images)[0], each.labels) for each in subject.batches(sample.train, "neighbours")])
    right = [knn_predict(bank[:, layer - 1], taught, features[:, layer - 1]) == labels for layer in layers]
    result.add("layer_knn_top1", bootstrap.mean(100 * np.stack(right, axis=1)), layer=layers)
    result.add("knn_top1", bootstrap.mean(100 * right[-1]))
    result.facts = {"examples": len(labels), **sample.learnt_from(), "pool": pool, "ks": ks}
    shown = subject.shown(sample.examples)
    result.pictures = {"images": subject.viewable(shown.images), "names": [sample.classes[at] for at in shown.labels]}
    result.pictures |= _maps(features, labels, sample)
    return [result]


def _tokens(
    subject: Subject, sample: Sample, look: Callable[..., tuple[ByLayer, np.ndarray]], seen: list
) -> Iterator[tuple[int, Float[np.ndarray, "layers patches width"]]]:
    """Each image's label and tokens, class by class. Its pooled features go into `seen`."""
    for batch in subject.batches(sample.by_class, "class subspaces"):
        pooled, tokens = look(batch.images)
        seen.append((pooled, batch.labels))
        yield from zip(batch.labels.tolist(), tokens, strict=True)


def _class_subspaces(
    images: Iterator[tuple[int, Float[np.ndarray, "layers patches width"]]], shape: ViTShape, k: int
) -> tuple[Sets, tuple[Sets, Sets]]:
    """Each class's, and those of two halves of each class that has two images for each."""
    whole: Sets = []
    halves: tuple[Sets, Sets] = [], []
    grams = np.empty((shape.depth, _GROUPS, shape.width, shape.width), np.float32)
    for label, members in itertools.groupby(images, lambda image: image[0]):
        grams[:], count = 0, 0
        for count, (_, tokens) in enumerate(members, 1):
            grams[:, (count - 1) % _GROUPS] += tokens.swapaxes(1, 2) @ tokens
        parts = zip((whole, *halves), (_WHOLE, *_HALVES[: 2 * (count >= 4)]), strict=False)
        with threadpool_limits(1):  # in so many small problems, BLAS's threads only wait for each other
            for number, (sets, groups) in enumerate(parts):
                sets.append([Subspaces.of(layer[:count][groups], k, 3 * label + number) for layer in grams])
    return whole, halves


def _add_angles(result: Result, whole: Sets, halves: tuple[Sets, Sets], ks: list[int], images: int) -> None:
    """Few images give any two subspaces an angle, so halves of one class stand beside halves of two."""

    def mean_angles(first: Sets, second: Sets, pairs: np.ndarray) -> Float[np.ndarray, "1+resamples layers ks"]:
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
    """t-SNE of some of the images, in a few layers."""
    from sklearn.manifold import TSNE

    kept = np.random.default_rng(0).permutation(len(labels))[:_MAPPED_IMAGES]
    layers = np.unique(np.linspace(0, features.shape[1] - 1, _MAPPED_LAYERS).round().astype(int))
    tsne = TSNE(perplexity=min(30, (len(kept) - 1) / 3), metric="cosine", init="random", max_iter=500, random_state=0)
    with threadpool_limits(1):
        places = {int(layer) + 1: tsne.fit_transform(features[kept, layer]) for layer in layers}
    return {"maps": places, "labels": labels[kept], "classes": sample.classes}
