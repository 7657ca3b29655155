"""Segmentation without training: each patch takes the class of its nearest training patches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
from ocl.runs.console import with_progress

MAX_BANK = 2**20  # patches
_QUERY_PATCHES = 2**16  # scored together, as each search sends the whole bank to the device
_MAX_LABEL = 2**16
_RESAMPLES = 1000
_VOID = -1

# An image's features, and the class of each pixel, both by patch.
Patches = tuple[Float[np.ndarray, "patches width"], Int[np.ndarray, "patches pixels"]]


class Segmented(NamedTuple):
    counts: Int[np.ndarray, "images projections 3 classes"]  # as `overlap` gives them
    classes: Int[np.ndarray, " classes"]
    bank_patches: int
    train_examples: int
    skipped: list[Damage]
    unseen: list[int]  # classes


def check_masks(*splits: Examples) -> None:
    for examples in splits:
        for position in range(len(examples)):
            find_mask(Path(examples.name(position)))


def score_segments(encoder: Encoder, question: Question) -> list[dict[str, Any]]:
    root = sources.locate(question.data)
    source = sources.open_source(str(images_folder(root)) if root else question.data)
    source, train, split = choose_splits(source, question, encoder.model, labelled=False)
    assert split is not None
    found = segment(encoder, {name: source.splits[name] for name in (train, split)}, question)
    capacity = {"features": "patches", "width": encoder.width, "parameters": 0, "bank_patches": found.bank_patches}
    voting = {"neighbours": min(question.neighbours, found.bank_patches), "temperature": TEMPERATURE}
    return [
        {
            "protocol": "segment",
            "split": split,
            **mean_iou(found.counts[:, 0], found.classes),
            "train_split": train,
            "train_examples": found.train_examples,
            "ignored_labels": list(question.ignored_labels),
            "capacity": capacity | voting,
            "skipped": [damage._asdict() for damage in found.skipped],
        }
    ]


def segment(
    encoder: Encoder,
    splits: Mapping[str, Examples],
    question: Question,
    projections: Sequence[Float[np.ndarray, "width width"] | None] = (None,),
    most: int = MAX_BANK,
    is_sample: bool = False,
) -> Segmented:
    """Learns from the first of two splits, of which it keeps at `most` so many patches, and segments the second.

    A sample of a split may lack a rare class, whose pixels then go unscored.
    """
    (train, known), (split, asked) = splits.items()
    check_masks(known, asked)
    skipped: list[Damage] = []
    unseen: set[int] = set()
    bank, labels, classes, images = _bank(encoder, known, question, most, skipped)
    counts, scored = [], _patches(encoder, asked, question, f"Segmenting {split}", skipped)
    while group := list(itertools.islice(scored, max(_QUERY_PATCHES // encoder.model.shape.grid**2, 1))):
        features, masks = map(np.stack, zip(*group, strict=True))
        unknown = np.setdiff1d(masks, [_VOID, *classes])
        if not is_sample:
            sources.check_known([str(label) for label in unknown], f"The split {split}", f"the split {train}")
        masks[np.isin(masks, unknown)] = _VOID
        unseen |= set(unknown.tolist())
        queries, votes = features.reshape(-1, encoder.width), []
        for matrix in with_progress(projections, len(projections), "Projections"):
            voters, asking = (part if matrix is None else part @ matrix.T for part in (bank, queries))
            votes.append(knn_predict(voters, labels, asking, question.neighbours).reshape(len(group), -1))
        counts += [[overlap(each[at], mask, classes) for each in votes] for at, mask in enumerate(masks)]
    if not np.any(counts):
        raise InputError(f"The split {split} has no pixel to score.")
    return Segmented(np.array(counts), classes, len(bank), images, skipped, sorted(unseen))


def overlap(
    predictions: Int[np.ndarray, " patches"],
    mask: Int[np.ndarray, "patches pixels"],
    classes: Int[np.ndarray, " classes"],
) -> Int[np.ndarray, "3 classes"]:
    """One image's pixels that are rightly predicted, predicted, and true, for each class."""
    predicted, true = np.broadcast_to(predictions[:, None], mask.shape)[mask != _VOID], mask[mask != _VOID]
    sets = true[predicted == true], predicted, true
    return np.array([np.bincount(np.searchsorted(classes, pixels), minlength=len(classes)) for pixels in sets])


def iou(counts: Float[np.ndarray, "*sets 3 classes"]) -> Float[np.ndarray, "*sets classes"]:
    """In percent, and NaN for a class that is neither present nor predicted."""
    right, predicted, true = np.moveaxis(counts, -2, 0)
    union = predicted + true - right
    return 100 * right / np.where(union > 0, union, np.nan)


def mean_iou(counts: Int[np.ndarray, "images 3 classes"], classes: Int[np.ndarray, " classes"]) -> dict[str, Any]:
    """The mean over the classes that are present or predicted. The interval is a bootstrap over images."""

    def by_class(times: np.ndarray) -> np.ndarray:
        return iou(np.tensordot(times, counts, 1))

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
    encoder: Encoder, examples: Examples, question: Question, most: int, skipped: list[Damage]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Training patches with the class of most of their pixels; every class seen; and the number of images."""
    share, rng = most / (len(examples) * encoder.model.shape.grid**2), np.random.default_rng(0)
    features, labels, seen = [], [], set()
    for values, mask in _patches(encoder, examples, question, "Embedding the training patches", skipped):
        present = np.unique(mask)
        usual = present[np.argmax([(mask == label).sum(axis=1) for label in present], axis=0)]
        kept = (usual != _VOID) & (rng.random(len(usual)) < share)
        features.append(values[kept])
        labels.append(usual[kept])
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
