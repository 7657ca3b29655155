"""What every source offers: named splits of examples that can be read in any order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

UNLABELLED = -1
WHOLE = "all"  # the only split of a source that has none

Index = Mapping[str, np.ndarray]


class Example(NamedTuple):
    image: bytes | np.ndarray  # a file's contents, or its pixels as [height, width] or [height, width, bands]
    label: int


class Examples(Protocol):
    """One split. It is sent to worker processes, so it must pickle."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int, /) -> Example:
        """Raises `DamagedError` if this one example is at fault, and `OSError` if trying again may help."""

    def path(self, position: int, /) -> str:
        """What the example is called within its source, wherever that is."""

    def name(self, position: int, /) -> str:
        """Where the example lives, for messages."""

    def label(self, position: int, /) -> int: ...

    def labels(self) -> Int[np.ndarray, " examples"]: ...


@dataclass(frozen=True)
class Source:
    splits: Mapping[str, Examples]
    classes: Sequence[str]
    # What was slow to find out. Opening the source with it again gives the same examples without a search.
    index: Index = field(default_factory=dict)
    labels_are_listed: bool = True  # or else `labels()` has to read every example


@dataclass(frozen=True)
class Subset:
    parent: Examples
    positions: Int[np.ndarray, " examples"]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, position: int) -> Example:
        return self.parent[int(self.positions[position])]

    def path(self, position: int) -> str:
        return self.parent.path(int(self.positions[position]))

    def name(self, position: int) -> str:
        return self.parent.name(int(self.positions[position]))

    def label(self, position: int) -> int:
        return self.parent.label(int(self.positions[position]))

    def labels(self) -> Int[np.ndarray, " examples"]:
        return self.parent.labels()[self.positions]


def spread(examples: Examples, count: int) -> Subset:
    """At most `count` examples, evenly spaced from the first to the last."""
    return Subset(examples, np.linspace(0, len(examples) - 1, min(count, len(examples))).round().astype(np.int64))
