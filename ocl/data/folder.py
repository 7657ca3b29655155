"""Folders of images: flat, by class, or with splits above the classes."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int

from ocl.data.examples import UNLABELLED, WHOLE, Example, Index, Source
from ocl.errors import InputError

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
TRAIN_NAMES = ("train", "training")
HELD_OUT_NAMES = ("val", "validation", "valid", "test", "testing")
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


@dataclass(frozen=True)
class Files:
    """The names are one block of bytes, so that millions of them cost a worker little."""

    root: Path
    names: bytes
    bounds: Int[np.ndarray, "examples 2"]
    targets: Int[np.ndarray, " examples"]

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, position: int) -> Example:
        path = Path(self.name(position))
        try:
            return Example(path.read_bytes(), int(self.targets[position]))
        except (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError) as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    def name(self, position: int) -> str:
        start, end = self.bounds[position]
        return str(self.root / os.fsdecode(self.names[start:end]))

    def labels(self) -> Int[np.ndarray, " examples"]:
        return self.targets


def open_folder(root: Path, index: Index | None) -> Source:
    index = index or _list(root)
    names, ends = index["names"].tobytes(), index["ends"]
    bounds = np.stack([np.concatenate([[0], ends[:-1]]), ends], axis=1)
    members = {str(name): index["split"] == number for number, name in enumerate(index["splits"])}
    splits = {name: Files(root, names, bounds[rows], index["label"][rows]) for name, rows in members.items()}
    return Source(splits, index["classes"].tolist(), index)


def _list(root: Path) -> Index:
    try:
        folders = [(parts, files) for parts, files in _walk(root, (), frozenset()) if files]
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error
    if not folders and (info := next(root.glob("*/*/dataset_info.json"), None)):
        raise InputError(f"The source {root} holds TFDS sets. Name one of them, such as {info.parents[1]}.")
    if not folders:
        raise InputError(f"The source {root} is empty: it has no file that ends in {', '.join(SUFFIXES)}.")
    class_level = int(_has_splits(root, [parts for parts, _ in folders]))
    split_of = [parts[0].lower() if class_level else WHOLE for parts, _ in folders]
    class_of = [parts[class_level] if len(parts) > class_level else "" for parts, _ in folders]
    class_of = _without_false_classes(split_of, class_of)
    splits, classes = sorted(set(split_of)), sorted(set(class_of) - {""})
    numbers = {"": UNLABELLED} | {name: number for number, name in enumerate(classes)}
    counts = [len(files) for _, files in folders]
    names = [os.fsencode("/".join((*parts, file))) for parts, files in folders for file in files]
    return {
        "names": np.frombuffer(b"".join(names), np.uint8),
        "ends": np.fromiter(itertools.accumulate(map(len, names)), np.int64),
        "split": np.repeat(np.array([splits.index(name) for name in split_of], np.int32), counts),
        "label": np.repeat(np.array([numbers[name] for name in class_of], np.int32), counts),
        "splits": np.array(splits),
        "classes": np.array(classes, str),
    }


def _without_false_classes(split_of: list[str], class_of: list[str]) -> list[str]:
    """A held-out split that shares no class with training has no labels: Tiny ImageNet's is `val/images`."""
    pairs = list(zip(split_of, class_of, strict=True))
    trained = {name for split, name in pairs if split in TRAIN_NAMES and name}
    labelled = {split for split, name in pairs if split not in HELD_OUT_NAMES or not trained or name in trained}
    return [name if split in labelled else "" for split, name in pairs]


def _walk(folder: Path, parts: tuple[str, ...], above: frozenset[Path]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """Each folder with its images, sorted so that every file system gives the same order."""
    real = folder.resolve()
    if real in above:  # a link back up the tree
        return
    with os.scandir(folder) as scan:
        entries = {entry.name: entry.is_dir() for entry in scan if entry.name[0] != "." and entry.name not in _CLUTTER}
    names = sorted(entries, key=os.fsencode)
    yield parts, [name for name in names if not entries[name] and name.lower().endswith(SUFFIXES)]
    for name in filter(entries.get, names):
        yield from _walk(folder / name, (*parts, name), above | {real})


def _has_splits(root: Path, folders: Sequence[tuple[str, ...]]) -> bool:
    """Whether the top-level folders are splits. `train` is also a class, in CIFAR-100 for one."""
    top = {parts[0].lower() if parts else "." for parts in folders}
    train, held_out = top.intersection(TRAIN_NAMES), top.intersection(HELD_OUT_NAMES)
    if top == train | held_out or (train and held_out and "." not in top):
        return True
    train_has_classes = any(len(parts) > 1 and parts[0].lower() in train for parts in folders)
    if train_has_classes or (train and held_out):
        others = ", ".join("loose images" if name == "." else name for name in sorted(top - train - held_out)[:5])
        raise InputError(
            f"The layout of {root} is ambiguous: {', '.join(sorted(train | held_out))} looks like a split, but "
            f"beside it there are also {others}. Move those away, or name the split's own folder as the source."
        )
    return False
