"""Segmentation without training: each patch takes the class of its nearest training patches."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ocl.data import sources
from ocl.data.examples import Examples
from ocl.data.masks import find_mask, images_folder, read_mask
from ocl.data.reading import Damage, in_threads
from ocl.encoders.load import Encoder
from ocl.errors import DamagedError, InputError
from ocl.evaluate.features import in_batches
from ocl.evaluate.knn import TEMPERATURE, knn_predict
from ocl.evaluate.question import Question, choose_splits

MAX_BANK = 2**20  # patches
_QUERY_PATCHES = 2**16  # scored together, as each search sends the whole bank to the device
_MAX_LABEL = 2**16
_RESAMPLES = 1000
_VOID = -1

# An image's features, and the class of each pixel, both by patch.
Patches = tuple[Float[np.ndarray, "patches width"], Int[np.ndarray, "patches pixels"]]


def score_segments(encoder: Encoder, question: Question) -> list[dict[str, Any]]:
    root = sources.locate(question.data)
    source = sources.open_source(str(images_folder(root)) if root else question.data)
    source, train, split = choose_splits(source, question, encoder.model, labelled=False)
    assert split is not None
    for name in (train, split):
        for position in range(len(source.splits[name])):
            find_mask(Path(source.splits[name].name(position)))
    skipped: list[Damage] = []
    bank, labels, classes, images = _bank(encoder, source.splits[train], question, skipped)
    counts = []
    scored = _patches(encoder, source.splits[split], question, f"Segmenting {split}", skipped)
    while group := list(itertools.islice(scored, max(_QUERY_PATCHES // encoder.model.shape.grid**2, 1))):
        features, masks = map(np.stack, zip(*group, strict=True))
        unknown = np.setdiff1d(masks, [_VOID, *classes])
        sources.check_known([str(label) for label in unknown], f"The split {split}", f"the split {train}")
        predictions = knn_predict(bank, labels, features.reshape(-1, encoder.width), question.neighbours)
        counts += [overlap(*pair, classes) for pair in zip(predictions.reshape(len(group), -1), masks, strict=True)]
    if not np.any(counts):
        raise InputError(f"The split {split} has no pixel to score.")
    capacity = {"features": "patches", "width": encoder.width, "parameters": 0, "bank_patches": len(bank)}
    return [
        {
            "protocol": "segment",
            "split": split,
            **mean_iou(np.array(counts), classes),
            "train_split": train,
            "train_examples": images,
            "ignored_labels": list(question.ignored_labels),
            "capacity": capacity | {"neighbours": min(question.neighbours, len(bank)), "temperature": TEMPERATURE},
            "skipped": [damage._asdict() for damage in skipped],
        }
    ]


def overlap(
    predictions: Int[np.ndarray, " patches"],
    mask: Int[np.ndarray, "patches pixels"],
    classes: Int[np.ndarray, " classes"],
) -> Int[np.ndarray, "3 classes"]:
    """One image's pixels that are rightly predicted, predicted, and true, for each class."""
    predicted, true = np.broadcast_to(predictions[:, None], mask.shape)[mask != _VOID], mask[mask != _VOID]
    sets = true[predicted == true], predicted, true
    return np.array([np.bincount(np.searchsorted(classes, pixels), minlength=len(classes)) for pixels in sets])


def mean_iou(counts: Int[np.ndarray, "images 3 classes"], classes: Int[np.ndarray, " classes"]) -> dict[str, Any]:
    """The mean over the classes that are present or predicted. The interval is a bootstrap over images."""

    def by_class(times: np.ndarray) -> np.ndarray:
        right, predicted, true = np.tensordot(times, counts, 1)
        union = predicted + true - right
        return 100 * right / np.where(union > 0, union, np.nan)

    rng, images = np.random.default_rng(0), len(counts)
    draws = [by_class(np.bincount(rng.integers(images, size=images), minlength=images)) for _ in range(_RESAMPLES)]
    scores, (right, _, true) = by_class(np.ones(images)), counts.sum(axis=0)
    return {
        "miou": float(np.nanmean(scores)),
        "interval": np.percentile(
            [np.nanmean(draw) for draw in draws if np.isfinite(draw).any()], [2.5, 97.5]
        ).tolist(),
        "examples": images,
        "classes": int(np.isfinite(scores).sum()),
        "pixel_accuracy": float(100 * right.sum() / true.sum()),
        "iou": {str(label): float(score) for label, score in zip(classes, scores, strict=True) if np.isfinite(score)},
    }


def _bank(
    encoder: Encoder, examples: Examples, question: Question, skipped: list[Damage]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Training patches with the class of most of their pixels; every class seen; and the number of images."""
    share, rng = MAX_BANK / (len(examples) * encoder.model.shape.grid**2), np.random.default_rng(0)
    features, labels, seen = [], [], set()
    for values, mask in _patches(encoder, examples, question, "Embedding the training patches", skipped):
        present = np.unique(mask)
        most = present[np.argmax([(mask == label).sum(axis=1) for label in present], axis=0)]
        kept = (most != _VOID) & (rng.random(len(most)) < share)
        features.append(values[kept])
        labels.append(most[kept])
        seen |= set(present.tolist())
    classes = np.array(sorted(seen - {_VOID}))
    if len(classes) < 2 or not sum(map(len, labels)):
        raise InputError(
            f"The training masks have fewer than two classes once {', '.join(map(str, question.ignored_labels))} is "
            "ignored. If that is a class, add --ignore-label none."
        )
    return np.concatenate(features), np.concatenate(labels), classes, len(features)


def _patches(
    encoder: Encoder, examples: Examples, question: Question, doing: str, skipped: list[Damage]
) -> Iterator[Patches]:
    grid, size = encoder.model.shape.grid, encoder.model.shape.patch_size

    def read(position: int) -> np.ndarray | Damage:
        try:
            mask = read_mask(Path(examples.name(position)), encoder.model.crop)
        except DamagedError as error:
            return Damage(examples.path(position), str(error))
        mask = np.where(np.isin(mask, question.ignored_labels), _VOID, mask)
        if mask.min() < _VOID or mask.max() >= _MAX_LABEL:
            raise InputError(f"The mask of {examples.name(position)} has classes outside 0 to {_MAX_LABEL - 1:,}.")
        return mask.reshape(grid, size, grid, size).swapaxes(1, 2).reshape(grid**2, -1)

    for batch in in_batches(encoder, examples, "none", doing):
        skipped += batch.skipped
        for values, mask in zip(batch.values, in_threads(read, batch.positions.tolist()), strict=True):
            if isinstance(mask, Damage):
                skipped.append(mask)
            else:
                yield values, mask
