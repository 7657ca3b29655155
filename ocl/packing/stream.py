"""Images that are read once and in order, wherever they come from."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ocl.data.examples import UNLABELLED
from ocl.data.reading import in_threads
from ocl.errors import InputError

Result = TypeVar("Result")

MAX_CLASSES = 1_000_000


class Item(NamedTuple):
    path: str
    image: bytes | np.ndarray
    label: int
    lost: str | None = None  # why there is no image at all


class Pending(NamedTuple):
    read: Callable[[], Item]  # may be called on any thread
    progress: int = 1


class Part(Protocol):
    """A split of an ordinary source, or one tar or Parquet file."""

    @property
    def split(self) -> str: ...

    @property
    def size(self) -> int:
        """The sum of its items' `progress`, or a little more."""

    def stamp(self) -> str:
        """Changes when the part does."""

    def __iter__(self) -> Iterator[Pending]: ...


@dataclass(frozen=True)
class Stream:
    parts: Sequence[Part]
    names: Sequence[str] | None  # of the classes. None where they are only numbered.
    unit: str = "images"  # of progress

    def classes(self, highest_label: int) -> list[str]:
        return [str(label) for label in range(highest_label + 1)] if self.names is None else list(self.names)


def checked_label(label: int | None, names: Sequence[str] | None, where: str) -> int:
    if label is None:
        return UNLABELLED
    count = MAX_CLASSES if names is None else len(names)
    if not UNLABELLED <= label < count:
        raise InputError(f"{where} has the label {label}. Labels are from 0 to {count - 1:,}, or -1 for none.")
    return label


def distinct(names: Iterable[str]) -> list[str]:
    """Classes are matched by name, and ImageNet has two each of `crane` and `maillot`."""
    found: dict[str, None] = {}
    for number, name in enumerate(names):
        while name in found:
            name = f"{name} ({number})"
        found[name] = None
    return list(found)


def file_stamp(path: str | Path) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def digest(values: Iterable[object]) -> str:
    running = hashlib.sha256()
    for value in values:
        running.update(ascii(value).encode())
    return running.hexdigest()[:32]


def worked_on(work: Callable[[Item], Result], pending: Iterable[Pending]) -> Iterator[tuple[Result, int]]:
    """Each result, in order, with its progress. All cores work, and a few images for each are in memory."""
    ahead = min(4 * (os.cpu_count() or 1), 64)
    return in_threads(lambda waiting: (work(waiting.read()), waiting.progress), pending, ahead)
