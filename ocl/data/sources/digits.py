"""The 8 x 8 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI repository)."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int, UInt8

from ocl.data.examples import Example, Examples, Source

TRAIN_IMAGES = 1300
_WHITE = 16


@dataclass(frozen=True, eq=False)
class Digits(Examples):
    """One split of the digits, held in memory."""

    split: str
    images: UInt8[np.ndarray, "examples 8 8"]
    targets: Int[np.ndarray, " examples"]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, position: int) -> Example:
        return Example(self.images[position], self.label(position))

    def path(self, position: int) -> str:
        return f"{self.split}/{position}"

    def name(self, position: int) -> str:
        return f"digits/{self.path(position)}"

    def labels(self) -> Int[np.ndarray, " examples"]:
        return self.targets


def open_digits() -> Source:
    """Opens the digits. The first 1,300 are the split `train`, and the other 497 are `test`."""
    # Reading the file directly avoids the slow import of scikit-learn and SciPy in every process.
    package = importlib.util.find_spec("sklearn")
    assert package is not None and package.origin is not None
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    images = np.rint(table[:, :-1] * 255 / _WHITE).astype(np.uint8).reshape(-1, 8, 8)
    targets = table[:, -1].astype(np.int64)
    parts = {"train": slice(TRAIN_IMAGES), "test": slice(TRAIN_IMAGES, None)}
    splits = {name: Digits(name, images[part], targets[part]) for name, part in parts.items()}
    return Source(splits, list("0123456789"))
