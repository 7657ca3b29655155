"""Opening a SOURCE, and choosing its splits."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from ocl.data.digits import open_digits
from ocl.data.examples import UNLABELLED, WHOLE, Examples, Index, Source, Subset, spread
from ocl.data.folder import HELD_OUT_NAMES, TRAIN_NAMES, open_folder
from ocl.data.order import epoch_order
from ocl.data.packed import check_finished
from ocl.data.tfds import find_prepared, newest_version, open_tfds
from ocl.errors import InputError

HOLDOUT = "holdout"
USUAL_HOLDOUT = 0.2  # of a source that must be scored, and has no held-out split
_LABELLED = "labelled"
_FEW_LABELS_ORDER = 2


def locate(name: str) -> Path | None:
    """The folder that a source's name stands for. `digits` has none."""
    if not name.strip():  # as an unset shell variable leaves it
        raise InputError("The source is empty text. Give `digits`, an image folder, a TFDS folder or tfds:NAME.")
    if name == "digits":
        return None
    if name.startswith("tfds:"):
        return find_prepared(name.removeprefix("tfds:")).resolve()
    if "://" in name:
        raise InputError(f"The source {name} is remote. Mount it or copy it, and give its path.")
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        state = "is a file" if folder.exists() else "does not exist"
        raise InputError(f"The source {name} {state}. Give `digits`, an image folder, a TFDS folder or tfds:NAME.")
    if prepared := newest_version(folder):
        return prepared
    check_finished(folder)
    return folder


def open_source(name: str, index: Index | None = None) -> Source:
    """Opens a source. With the `index` of an earlier opening, it has the same examples as it had then."""
    folder = locate(name)
    if folder is None:
        return open_digits()
    if index and "folders" in index:
        return open_folder(folder, index)
    if index and "layout" in index:
        return open_tfds(folder, index)
    return open_tfds(folder, None) if newest_version(folder) else open_folder(folder, None)


def training_split(source: Source, wanted: str | None, setting: str) -> str:
    if wanted is None:
        usual = [name for name in (*TRAIN_NAMES, WHOLE) if name in source.splits]
        if not usual and len(source.splits) != 1:
            raise InputError(f"The source of {setting} has no `train` split, only {', '.join(source.splits)}.")
        wanted = (usual or list(source.splits))[0]
    return named_split(source, wanted, setting)


def named_split(source: Source, name: str, setting: str) -> str:
    name = name if name in source.splits or name.lower() not in source.splits else name.lower()
    if name not in source.splits:
        raise InputError(f"{setting} is {name}, but the source's splits are: {', '.join(source.splits)}.")
    if not len(source.splits[name]):
        raise InputError(f"The split {name} of the source is empty.")
    return name


def held_out_split(source: Source, besides: str) -> str | None:
    """The usual split to score on, if the source has one with labels."""
    names = (name for name in (HOLDOUT, *HELD_OUT_NAMES) if name in source.splits and name != besides)
    return next((name for name in names if has_labels(source.splits[name])), None)


def has_labels(examples: Examples) -> bool:
    sample = spread(examples, 8)
    return any(sample.label(position) != UNLABELLED for position in range(len(sample)))


def check_can_teach(source: Source, split: str, name: str) -> None:
    """A classifier can be trained on `split` only if that has every class of the source."""
    if not has_labels(source.splits[split]):
        raise InputError(f"The split {split} of {name} has no labels. Put its images in a folder for each class.")
    if source.labels_are_listed:
        missing = np.setdiff1d(np.arange(len(source.classes)), source.splits[split].labels())
        check_known([source.classes[label] for label in missing], name, f"its split {split}")
    if len(source.classes) < 2:
        raise InputError(f"{name} has one class, {source.classes[0]}: there is nothing to tell apart.")


def check_known(unknown: Sequence[str], where: str, teacher: str, known: Sequence[str] = ()) -> None:
    if unknown:
        names = ", ".join(map(repr, unknown[:5])) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
        example = f", and its first is {known[0]!r}" if known else ""
        raise InputError(f"{where} has classes that {teacher} lacks: {names}. Classes are matched by name{example}.")


def with_holdout(source: Source, split: str, share: float, index: Index | None = None) -> Source:
    """Moves a share of each class of `split` to a split named `holdout`. The source's index keeps the choice."""
    examples = source.splits[split]
    held = (index or {}).get(HOLDOUT)
    if held is None or len(held) != len(examples):
        held = _stratified(examples, share)
    parts = {split: Subset(examples, np.flatnonzero(~held)), HOLDOUT: Subset(examples, np.flatnonzero(held))}
    return dataclasses.replace(source, splits={**source.splits, **parts}, index={**source.index, HOLDOUT: held})


def with_few_labels(source: Source, split: str, per_class: int | None, seed: int, index: Index | None = None) -> Source:
    """Cuts `split` down to its labelled examples, and to a seeded choice of at most `per_class` from each class."""
    examples, kept = source.splits[split], (index or {}).get(_LABELLED)
    if kept is None or kept[-1] >= len(examples):
        labels = examples.labels()
        kept = np.sort(np.concatenate([members[:per_class] for members in by_class(labels, seed, _FEW_LABELS_ORDER)]))
        kept = kept[labels[kept] != UNLABELLED]
        if not len(kept):
            raise InputError(f"A few labels per class were asked for, but the split {split} has no labels.")
    splits = {**source.splits, split: Subset(examples, kept)}
    return dataclasses.replace(source, splits=splits, index={**source.index, _LABELLED: kept})


def by_class(labels: Int[np.ndarray, " examples"], seed: int, order: int) -> list[Int[np.ndarray, " members"]]:
    """Each class's examples, in a random order."""
    shuffled = epoch_order(seed, order, len(labels))
    ends = np.cumsum(np.unique(labels, return_counts=True)[1])
    return np.split(shuffled[np.argsort(labels[shuffled], kind="stable")], ends[:-1])


def _stratified(examples: Examples, share: float) -> Bool[np.ndarray, " examples"]:
    """The choice ignores the run's seed, so that runs with different seeds are scored on the same images."""
    held = np.zeros(len(examples), bool)
    for members in by_class(examples.labels(), 0, 0):
        held[members[: min(round(share * len(members)), len(members) - 1)]] = True
    if not held.any():
        raise InputError(f"A holdout of {share} is empty: the classes of the source are too small for it.")
    return held
