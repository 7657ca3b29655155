"""`ocl analyze soap`: the components that follow position, and what taking them out does."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from ocl.analysis import bootstrap
from ocl.analysis.positional import (
    Components,
    Matrix,
    Signs,
    StreamingPCA,
    Tokens,
    projection,
    scores_of,
    synthetic_image,
)
from ocl.analysis.sample import Sample
from ocl.analysis.subject import Subject, joined
from ocl.encoders.soap import as_file
from ocl.errors import InputError
from ocl.evaluate.knn import knn_predict
from ocl.evaluate.question import Question
from ocl.evaluate.segment import check_masks, iou, segment
from ocl.model.shape import ViTShape
from ocl.report.measures import Estimate, Result
from ocl.runs.console import with_progress

DIRECTIONS = ("positional", "random")
_REMOVED = (1, 2, 4, 8, 16, 32)
_MAPPED = 6
_BANK = 2**16  # patches: each projection searches them anew

Scorer = Callable[[np.ndarray], np.ndarray]


def check_removed(shape: ViTShape, removed: int | None) -> None:
    if removed is not None and removed >= shape.width:
        raise InputError(f"--remove must be below the encoder's width ({shape.width}), but is {removed}.")


def measure(subject: Subject, sample: Sample, removed: int | None, ignored_labels: tuple[int, ...]) -> list[Result]:
    """The projection is fitted on the training images, and its effect is measured on the others."""
    shape, result = subject.shape, subject.result()
    if sample.has_masks:
        check_masks(sample.train, sample.examples)
    tokens_of = subject.compiled(lambda weights, images: subject.encoder.features(weights, images, "none"))
    pca, known = StreamingPCA(shape.grid**2, shape.width), []
    for batch in subject.batches(sample.train, "components"):
        pca.add(tokens := tokens_of(batch.images))
        known.append((tokens.mean(axis=1), batch.labels))
    components = pca.components()
    real, synthetic = _signs(subject, sample, components, tokens_of)
    scores, count = scores_of(real, synthetic)
    removed = min(int(count.value), shape.width - 1) if removed is None else removed
    order = np.argsort(-scores.value, kind="stable")
    best = order[0]
    result.add("top_score", Estimate(scores.value[best], scores.low[best], scores.high[best], real.images))
    result.add("positional_components", count)
    result.add("score", scores, component=range(1, shape.width + 1))
    result.facts = {"scores": scores.value.tolist(), "removed": removed, **sample.learnt_from()}
    result.facts["held_out"] = sample.split != sample.train_split
    result.facts["explained_variance"] = (components.variances / (components.variances.sum() or 1)).tolist()
    result.files = {"projection": as_file(projection(components.vectors, scores.value, removed), subject.model)}

    counts = sorted({removed, *(count for count in _REMOVED if count <= shape.width // 2)} - {0})
    chance = np.linalg.qr(np.random.default_rng(sample.wanted.seed).standard_normal(components.vectors.shape))[0]
    matrices = [
        projection(vectors, scores.value, count) for vectors in (components.vectors, chance) for count in counts
    ]
    matrices = [np.eye(shape.width, dtype=np.float32), *matrices]
    effects = _effects(subject, sample, components, matrices, tokens_of, joined(known))
    if sample.has_masks:
        question = Question(sample.wanted.data, ("segment",), ignored_labels=ignored_labels)
        splits = {sample.train_split: sample.train, sample.split: sample.examples}
        found = segment(subject.encoder, splits, question, matrices, _BANK, is_sample=True)
        subject.note(found.skipped)
        effects["miou"] = found.counts, lambda sums: np.nanmean(iou(sums), axis=-1)
        result.facts |= {"bank_patches": found.bank_patches, "unscored_classes": found.unseen}
    for name, (sums, scorer) in effects.items():
        _add_effect(result, name, sums, scorer, counts)

    shown, top = subject.shown(sample.examples).images, order[:_MAPPED]
    maps = {"real": real.shares(), "synthetic": synthetic.shares(), "example": components.of(tokens_of(shown[:1]))[0]}
    result.pictures = {name: values[:, top].T.reshape(-1, shape.grid, shape.grid) for name, values in maps.items()}
    noise = subject.viewable(_synthetic(subject, sample, range(len(shown))))
    result.pictures |= {"components": top + 1, "images": subject.viewable(shown), "noise": noise}
    return [result]


def _synthetic(subject: Subject, sample: Sample, numbers: range) -> Float[np.ndarray, "batch size size channels"]:
    shape, pixels = subject.shape, subject.model.pixels
    generators = (np.random.default_rng([sample.wanted.seed, number]) for number in numbers)
    fields = np.stack([synthetic_image(shape.image_size, shape.channels, rng) for rng in generators])
    return (pixels.mean + fields * pixels.std).astype(np.float32)


def _signs(
    subject: Subject, sample: Sample, components: Components, tokens_of: Callable[[np.ndarray], Tokens]
) -> tuple[Signs, Signs]:
    """Of the real images, which are read again so that no token is kept, and of as many synthetic ones."""
    real, synthetic, size = Signs(components), Signs(components), subject.encoder.batch_size
    for batch in subject.batches(sample.train, "real images"):
        real.add(tokens_of(batch.images))
    parts = [range(real.images)[start : start + size] for start in range(0, real.images, size)]
    for numbers in with_progress(parts, real.images, f"{subject.label}: synthetic images", len):
        synthetic.add(tokens_of(_synthetic(subject, sample, numbers)))
    return real, synthetic


def _effects(
    subject: Subject,
    sample: Sample,
    components: Components,
    matrices: Sequence[Matrix],
    tokens_of: Callable[[np.ndarray], Tokens],
    known: tuple[np.ndarray, np.ndarray],
) -> dict[str, tuple[Float[np.ndarray, "images projections ..."], Scorer]]:
    """What each image adds to each score under each projection, and how the sums make that score."""
    centres, rows = [part.astype(np.float32) for part in (components.by_place, components.mean)], []
    for batch in subject.batches(sample.examples, "projections"):
        tokens = tokens_of(batch.images)
        offsets = np.stack([tokens - centre for centre in centres], axis=1).reshape(-1, tokens.shape[2])
        squares = [((offsets @ matrix.T) ** 2).reshape(len(tokens), 2, -1).sum(axis=2) for matrix in matrices]
        rows.append((np.stack(squares, axis=1), tokens.mean(axis=1), batch.labels))
    squares, means, labels = joined(rows)
    effects: dict[str, tuple[np.ndarray, Scorer]] = {
        "position_share": (squares, lambda sums: 100 * (1 - sums[..., 0] / sums[..., 1]))
    }
    if sample.classes:
        right = np.stack(
            [knn_predict(known[0] @ each.T, known[1], means @ each.T) == labels for each in matrices], axis=1
        )
        effects["knn_top1"] = (
            np.stack([right, np.ones_like(right)], axis=2),
            lambda sums: 100 * sums[..., 0] / sums[..., 1],
        )
    return effects


def _add_effect(result: Result, name: str, values: np.ndarray, scorer: Scorer, counts: Sequence[int]) -> None:
    """The first projection removes nothing."""

    def changes(sums: np.ndarray) -> np.ndarray:
        scores = scorer(sums)
        return (scores[:, 1:] - scores[:, :1]).reshape(len(sums), len(DIRECTIONS), -1)

    result.facts.setdefault("examples", len(values))
    result.add(name, bootstrap.of_sums(values[:, 0], scorer))
    result.add(f"{name}_change", bootstrap.of_sums(values, changes), directions=DIRECTIONS, removed=counts)
