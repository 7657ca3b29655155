"""Opening a SOURCE, and choosing its splits."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool

from ocl.data.digits import open_digits
from ocl.data.examples import UNLABELLED, WHOLE, Examples, Index, Source, Subset, spread
from ocl.data.folder import HELD_OUT_NAMES, TRAIN_NAMES, open_folder
from ocl.data.order import epoch_order
from ocl.data.tfds import find_prepared, newest_version, open_tfds
from ocl.errors import InputError

HOLDOUT = "holdout"


def locate(name: str) -> Path | None:
    """The folder that a source's name stands for. `digits` has none."""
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
    return newest_version(folder) or folder


def open_source(name: str, index: Index | None = None) -> Source:
    """Opens a source. With the `index` of an earlier opening, it has the same examples as it had then."""
    folder = locate(name)
    if folder is None:
        return open_digits()
    if index and "names" in index:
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
    return any(sample[position].label != UNLABELLED for position in range(len(sample)))


def with_holdout(source: Source, split: str, share: float, index: Index | None = None) -> Source:
    """Moves a share of each class of `split` to a split named `holdout`. The source's index keeps the choice."""
    examples = source.splits[split]
    held = (index or {}).get(HOLDOUT)
    if held is None or len(held) != len(examples):
        held = _stratified(examples, share)
    parts = {split: Subset(examples, np.flatnonzero(~held)), HOLDOUT: Subset(examples, np.flatnonzero(held))}
    return Source({**source.splits, **parts}, source.classes, {**source.index, HOLDOUT: held})


def _stratified(examples: Examples, share: float) -> Bool[np.ndarray, " examples"]:
    """The choice ignores the run's seed, so that runs with different seeds are scored on the same images."""
    shuffled = epoch_order(0, 0, len(examples))
    labels = examples.labels()[shuffled]
    by_class = np.split(shuffled[np.argsort(labels, kind="stable")], np.cumsum(np.unique_counts(labels).counts)[:-1])
    held = np.zeros(len(examples), bool)
    for members in by_class:
        held[members[: min(round(share * len(members)), len(members) - 1)]] = True
    if not held.any():
        raise InputError(f"A holdout of {share} is empty: the classes of the source are too small for it.")
    return held
