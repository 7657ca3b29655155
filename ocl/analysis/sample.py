"""The images that an analysis looks at, and those that it learns from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Int

from ocl.data import sources
from ocl.data.examples import Examples, Source, Subset
from ocl.data.folder import HELD_OUT_NAMES
from ocl.data.masks import has_mask, images_folder
from ocl.data.order import epoch_order
from ocl.data.reading import in_threads
from ocl.data.walk import MASKS
from ocl.encoders.model import Model
from ocl.errors import InputError
from ocl.evaluate.question import Question, check_labelled, choose_splits
from ocl.runs.console import log

Needs = Literal["classes", "classes if any", "classes or masks if any", "nothing"]

_IMAGE_ORDER, _CLASS_ORDER = 4, 5
_POOL = 64  # where reading a label means reading its image, this many are read for each that is wanted


@dataclass(frozen=True)
class Wanted:
    data: str
    split: str | None = None
    train_split: str | None = None
    holdout: float | None = None
    images: int = 1000
    train_images: int | None = None  # None is twice `images`
    classes: int = 20
    seed: int = 0


@dataclass(frozen=True)
class Sample:
    wanted: Wanted
    split: str
    examples: Subset  # in random order
    train_split: str
    train: Subset
    classes: dict[int, str]  # by label. Without any, labels are not used.
    by_class: Subset  # the examples again
    has_masks: bool = False

    def learnt_from(self) -> dict[str, Any]:
        return {"train_split": self.train_split, "train_examples": len(self.train)}


def choose(wanted: Wanted, model: Model, needs: Needs) -> Sample:
    """Whatever learns from labels or masks is measured on a held-out split, as in `ocl eval`."""
    root = sources.locate(wanted.data)
    beside_masks = root and any((root / name).is_dir() for name in MASKS)
    source = sources.open_source(str(images_folder(root)) if root and beside_masks else wanted.data)
    question = Question(wanted.data, ("knn",), wanted.split, wanted.train_split, wanted.holdout)
    is_alone = needs == "nothing" and not wanted.holdout and wanted.split not in (None, sources.HOLDOUT)
    train = sources.training_split(
        source, *((wanted.split, "--split") if is_alone else (wanted.train_split, "--train-split"))
    )
    usual = next((name for name in HELD_OUT_NAMES if len(source.splits.get(name, ())) and name != train), train)
    masked = needs == "classes or masks if any" and has_mask(Path(source.splits[train].name(0)))
    if needs == "classes":
        check_labelled(source, train, wanted.data)
    labelled = needs == "classes" or (needs != "nothing" and not masked and _can_teach(source, train, question))
    if labelled or masked or wanted.holdout or wanted.split == sources.HOLDOUT:
        source, train, held_out = choose_splits(source, question, model, labelled)
        split = held_out or usual
    else:
        split = sources.named_split(source, wanted.split or usual, "--split")
    if needs == "classes":
        check_labelled(source, split, wanted.data)
    counts = wanted.train_images or 2 * wanted.images, wanted.images
    parts = [source.splits[train], source.splits[split]]
    if not (labelled and sources.has_labels(parts[1])):
        learnt, looked = (_shuffled(part, count, wanted.seed) for part, count in zip(parts, counts, strict=True))
        return Sample(wanted, split, looked, train, learnt, {}, looked, masked)
    if not source.labels_are_listed:
        parts = [_shuffled(part, _POOL * count, wanted.seed) for part, count in zip(parts, counts, strict=True)]
        labels = [np.fromiter(in_threads(part.label, range(len(part))), np.int64) for part in parts]
    else:
        labels = [part.labels() for part in parts]
        unknown = [source.classes[label] for label in np.setdiff1d(labels[1], labels[0]) if label >= 0]
        sources.check_known(unknown, f"The split {split}", f"the split {train}")
    classes = _classes(np.intersect1d(labels[0], labels[1]), wanted, min(counts))
    learnt, looked = (_even(*each, classes, wanted.seed) for each in zip(parts, labels, counts, strict=True))
    names = {int(label): source.classes[label] for label in classes}
    by_class = Subset(looked, np.argsort(labels[1][looked.positions], kind="stable"))
    return Sample(wanted, split, looked, train, learnt, names, by_class)


def _can_teach(source: Source, train: str, question: Question) -> bool:
    """Whether there are classes, and images to spare for scoring them."""
    if len(source.classes) < 2 or not sources.has_labels(source.splits[train]):
        return False
    if question.split and question.split.lower() == train.lower():
        log.warning("Labels are not used, because %s is the split that a probe would learn from.", train)
        return False
    if question.split or sources.held_out_split(source, train) or not source.labels_are_listed:
        return True
    labels = source.splits[train].labels()
    spared = np.round((question.holdout or sources.USUAL_HOLDOUT) * np.bincount(labels[labels >= 0]))
    if not (enough := np.count_nonzero(spared) > 1):
        log.warning("Labels are not used, because the classes are too small to hold any images out.")
    return bool(enough)


def _classes(shared: Int[np.ndarray, " labels"], wanted: Wanted, images: int) -> Int[np.ndarray, " classes"]:
    """No more than leave two images to each."""
    shared = shared[shared >= 0]
    if len(shared) < 2:
        raise InputError(f"There is nothing to tell apart: the splits of {wanted.data} share fewer than two classes.")
    most = min(wanted.classes, max(images // 2, 2))
    if len(shared) > most:
        log.info("Taking %d of the %d classes.", most, len(shared))
    return np.sort(shared[epoch_order(wanted.seed, _CLASS_ORDER, len(shared))[:most]])


def _shuffled(examples: Examples, count: int, seed: int) -> Subset:
    return Subset(examples, epoch_order(seed, _IMAGE_ORDER, len(examples))[:count].copy())


def _even(
    examples: Examples,
    labels: Int[np.ndarray, " examples"],
    count: int,
    classes: Int[np.ndarray, " classes"],
    seed: int,
) -> Subset:
    """As equally many from each class as it has."""
    members = [each for each in sources.by_class(labels, seed, _IMAGE_ORDER) if labels[each[0]] in classes]
    turns = np.concatenate([np.arange(len(each)) for each in members])
    chosen = np.concatenate(members)[np.argsort(turns, kind="stable")[:count]]
    return Subset(examples, chosen[epoch_order(seed, _IMAGE_ORDER, len(chosen))])
