"""Image folders: flat, with a folder for each class, or with splits above the classes."""

import contextlib
import errno
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int

from ocl.data.examples import UNLABELLED, WHOLE, Example, Examples, Index, Source
from ocl.data.sources.walk import IMAGES, SUFFIXES, Parts, canonical, image_folders
from ocl.errors import DamagedError, InputError, MissingError

TRAIN_NAMES = ("train", "training")
HELD_OUT_NAMES = ("val", "validation", "valid", "test", "testing")
MAX_FILE_BYTES = 4 * 2**30
_ONE_FILE_ERRORS = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EACCES, errno.EPERM}


@dataclass(frozen=True, eq=False)
class Files(Examples):
    """The image files of one split.

    Each folder's name is stored once, and the file names are stored as one block of bytes. That keeps a worker's memory
    small when there are millions of files.
    """

    root: Path
    folders: Sequence[str]
    folder_ends: Int[np.ndarray, " folders"]  # the position after each folder's last example
    folder_labels: Int[np.ndarray, " folders"]
    names: bytes
    name_bounds: Int[np.ndarray, " examples+1"]

    def __len__(self) -> int:
        return len(self.name_bounds) - 1

    def __getitem__(self, position: int) -> Example:
        try:
            with Path(self.name(position)).open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
                    raise DamagedError(f"its {size:,} bytes are over the limit of {MAX_FILE_BYTES:,}")
                return Example(file.read(), self.label(position))
        except OSError as error:
            if error.errno in _ONE_FILE_ERRORS and self._is_mounted():
                raise MissingError(f"it cannot be opened ({error.strerror})") from error
            raise

    def path(self, position: int) -> str:
        start, end = self.name_bounds[position : position + 2]
        return self.folders[self._folder(position)] + os.fsdecode(self.names[start:end])

    def name(self, position: int) -> str:
        return f"{self.root}/{self.path(position)}"

    def label(self, position: int) -> int:
        return int(self.folder_labels[self._folder(position)])

    def labels(self) -> Int[np.ndarray, " examples"]:
        return np.repeat(self.folder_labels, np.diff(self.folder_ends, prepend=0))

    def _folder(self, position: int) -> int:
        return int(self.folder_ends.searchsorted(position, side="right"))

    def _is_mounted(self) -> bool:
        """Returns whether the split's folder is still there.

        If a mount drops, its files are missing but not damaged.
        """
        with contextlib.suppress(OSError), os.scandir(self.root / os.path.commonpath(self.folders)) as scan:
            return any(scan)
        return False


def open_folder(root: Path, index: Index | None) -> Source:
    """Opens an image folder. The folder is listed only if there is no `index` from an earlier opening."""
    if index and not any((root / folder).is_dir() for folder in _names_in(index["folders"])) and any(root.iterdir()):
        raise InputError(f"{root} has none of the folders that were listed, such as {_names_in(index['folders'])[0]}.")
    index = index or _build_index(root)
    splits = {}
    for number, name in enumerate(index["splits"].tolist()):
        own = index["split"] == number
        names = index[f"names.{number}"]
        bounds = np.concatenate([[0], np.flatnonzero(names == 0) - np.arange(index["count"][own].sum())])
        folders = [folder for folder, kept in zip(_names_in(index["folders"]), own, strict=True) if kept]
        ends, block = np.cumsum(index["count"][own]), names.tobytes().replace(b"\0", b"")
        splits[name] = Files(root, folders, ends, index["label"][own], block, bounds)
    return Source(splits, _names_in(index["classes"]), index)


def _build_index(root: Path) -> Index:
    folders = image_folders(root)
    if not folders:
        raise InputError(_why_empty(root))
    as_split = _plain_split_names({parts[0] for parts in folders if parts})
    renamed = [(as_split[parts[0]], *parts[1:]) if parts else () for parts in folders]
    class_level = int(_has_splits(root, renamed, folders.get((), [""])[0]))
    split_of = [parts[0].lower() if class_level else WHOLE for parts in renamed]
    class_of = [canonical(parts[class_level]) if len(parts) > class_level else "" for parts in folders]
    class_of = _without_false_classes(split_of, class_of)
    splits, classes = sorted(set(split_of)), sorted(set(class_of) - {""})
    numbers = {"": UNLABELLED} | {name: number for number, name in enumerate(classes)}
    index = {
        "folders": _join_names(["".join(f"{part}/" for part in parts) for parts in folders]),
        "count": np.array([len(files) for files in folders.values()]),
        "split": np.searchsorted(splits, split_of),
        "label": np.array([numbers[name] for name in class_of], np.int32),
        "splits": np.array(splits),
        "classes": _join_names(classes),
    }
    for number, split in enumerate(splits):
        own = (files for files, name in zip(folders.values(), split_of, strict=True) if name == split)
        index[f"names.{number}"] = np.concatenate([_join_names(files) for files in own])
    return index


def _join_names(names: Sequence[str]) -> np.ndarray:
    return np.frombuffer(os.fsencode("".join(f"{name}\0" for name in names)), np.uint8)


def _names_in(block: np.ndarray) -> list[str]:
    return os.fsdecode(block.tobytes()).split("\0")[:-1]


def _why_empty(root: Path) -> str:
    if info := next(root.glob("*/*/dataset_info.json"), None):
        return f"The source {root} holds TFDS sets. Name one of them, such as {info.parents[1]}."
    shards = (path for pattern in ("*.tar", "*/*.tar", "*.parquet", "*/*.parquet") for path in root.glob(pattern))
    if shard := next(shards, None):
        return f"The source {root} holds shards, such as {shard.name}. `ocl data pack` makes them a set to train on."
    return f"The source {root} is empty: it has no file that ends in {', '.join(sorted(SUFFIXES))}."


def _plain_split_names(names: set[str]) -> dict[str, str]:
    """Maps top-level folder names to split names, dropping any prefix or suffix that the splits share.

    `seg_train` beside `seg_test` are splits, and so are `train2017` beside `val2017`. `bullet_train` alone is a class.
    """
    for name in sorted(names):
        if found := re.fullmatch(r"(.*[^a-z]|)train(?:ing)?([^a-z].*|set|)", name.lower()):
            pattern = f"{re.escape(found[1])}([a-z]+){re.escape(found[2])}"
            cores = {other: core[1] for other in names if (core := re.fullmatch(pattern, other.lower()))}
            if set(cores.values()) & set(HELD_OUT_NAMES) and not set(cores.values()) & (names - set(cores)):
                return {other: cores.get(other, other) for other in names}
    return {name: name for name in names}


def _without_false_classes(split_of: list[str], class_of: list[str]) -> list[str]:
    """Removes the labels of a split whose only folders are not classes.

    Examples are `images` in segmentation sets, and `test/test` on Kaggle.
    """
    pairs = list(zip(split_of, class_of, strict=True))
    labelled = {split for split, name in pairs if name.lower() not in ("", IMAGES, "unknown", *HELD_OUT_NAMES)}
    return [name if split in labelled else "" for split, name in pairs]


def _has_splits(root: Path, folders: Sequence[Parts], a_loose_file: str) -> bool:
    """Returns whether the top-level folders are splits. `train` can also be a class, as it is in CIFAR-100."""
    top = {parts[0].lower() if parts else "." for parts in folders}
    train, held_out = top.intersection(TRAIN_NAMES), top.intersection(HELD_OUT_NAMES)
    if top == train | held_out or (train and held_out and "." not in top):
        return True
    train_has_classes = any(len(parts) > 1 and parts[0].lower() in train for parts in folders)
    if train_has_classes or (train and held_out):
        loose = f"loose images such as {a_loose_file}"
        others = ", ".join(loose if name == "." else name for name in sorted(top - train - held_out)[:5])
        raise InputError(
            f"The layout of {root} is ambiguous: {', '.join(sorted(train | held_out))} looks like a split, but "
            f"beside it there are also {others}. Move those away, or name the split's own folder as the source."
        )
    _check_no_splits_below(root, folders)
    return False


def _check_no_splits_below(root: Path, folders: Sequence[Parts]) -> None:
    """Refuses a folder with splits further down, because its held-out images would be trained on."""
    trained = {parts[:at] for parts in folders for at in range(1, len(parts)) if parts[at].lower() in TRAIN_NAMES}
    for parts in folders:
        for at in range(1, len(parts)):
            if parts[at].lower() in HELD_OUT_NAMES and parts[:at] in trained:
                raise InputError(
                    f"The layout of {root} is ambiguous: its folder {'/'.join(parts[:at])} has a training split and "
                    f"{parts[at]}. Name that folder as the source, or put the splits above the classes."
                )
