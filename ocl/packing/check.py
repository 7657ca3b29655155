"""`ocl data check`: reads every image once, and keeps a few numbers and a digest of each."""

import array
import collections
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from PIL import Image

from ocl.data.decode import decode
from ocl.data.examples import UNLABELLED
from ocl.data.packed import Paths
from ocl.data.pixels import Picture, describe, size_of
from ocl.data.survey import Moments
from ocl.errors import DamagedError
from ocl.packing.encode import format_of
from ocl.packing.inputs import open_stream
from ocl.packing.stream import Item, worked_on
from ocl.runs.console import with_progress

_DIGEST_BYTES = 16
_LEVELS = np.arange(256) / 255


class _Facts(NamedTuple):
    format: str
    kind: str
    width: int
    height: int
    digest: bytes
    moments: Moments


class _Seen(NamedTuple):
    path: str
    label: int
    bytes: int
    facts: _Facts | str  # or why it cannot be read


def check(
    source: str, nodata: float | None = None, image_key: str | None = None, label_key: str | None = None
) -> dict[str, Any]:
    stream = open_stream(source, image_key, label_key)
    tally, look = _Tally([part.split for part in stream.parts]), functools.partial(_look, nodata=nodata)
    found = ((part.split, *pair) for part in stream.parts for pair in worked_on(look, part))
    total = sum(part.size for part in stream.parts)
    for split, seen, _ in with_progress(found, total, f"Checking ({stream.unit})", size=lambda each: each[2]):
        tally.add(split, seen)
    highest = max((label for counts in tally.counts.values() for label in counts), default=UNLABELLED)
    return {"source": source, **tally.report(stream.classes(highest))}


def _look(item: Item, nodata: float | None) -> _Seen:
    size = item.image.nbytes if isinstance(item.image, np.ndarray) else len(item.image)
    try:
        facts = item.lost or _facts(item.image, nodata)
    except DamagedError as error:
        facts = str(error)
    return _Seen(item.path, item.label, size, facts)


def _facts(image: bytes | np.ndarray, nodata: float | None) -> _Facts:
    picture = decode(image)
    kind, sides = describe(picture), size_of(picture)
    digest = hashlib.sha256(f"{kind} {sides}".encode())
    digest.update(picture.tobytes())
    return _Facts(format_of(image), kind, *sides, digest.digest()[:_DIGEST_BYTES], _moments(picture, nodata))


def _moments(picture: Picture, nodata: float | None) -> Moments:
    """On the scale that `data.mean` takes: 0 to 1 for a picture, and the file's own for bands."""
    if not isinstance(picture, Image.Image):
        return Moments.of(picture, nodata)
    counts = np.array(picture.histogram(), float).reshape(-1, 256)  # [channels, levels]
    total, present = counts.sum(axis=1), counts > 0
    mean = counts @ _LEVELS / total
    squares = (counts * (_LEVELS - mean[:, None]) ** 2).sum(axis=1)
    return Moments(
        total, mean, squares, _LEVELS[present.argmax(axis=1)], _LEVELS[::-1][present[:, ::-1].argmax(axis=1)]
    )


class _Tally:
    def __init__(self, splits: Sequence[str]) -> None:
        self.counts = {split: collections.Counter[int]() for split in splits}
        self._numbers = {split: number for number, split in enumerate(self.counts)}
        self._bytes, self._formats, self._kinds = (collections.Counter[str]() for _ in range(3))
        self._moments: dict[str, Moments] = collections.defaultdict(Moments)
        self._unreadable: list[dict[str, str]] = []
        # For each readable image:
        self._paths, self._digests = Paths(), bytearray()
        self._splits, self._labels, self._widths, self._heights = (array.array("i") for _ in range(4))

    def add(self, split: str, seen: _Seen) -> None:
        self.counts[split][seen.label] += 1
        self._bytes[split] += seen.bytes
        if isinstance(facts := seen.facts, str):
            self._unreadable.append({"split": split, "path": seen.path, "reason": facts})
            return
        self._formats[facts.format] += 1
        self._kinds[facts.kind] += 1
        self._moments[facts.kind] += facts.moments
        self._paths.append(seen.path)
        self._digests += facts.digest
        self._splits.append(self._numbers[split])
        self._labels.append(seen.label)
        self._widths.append(facts.width)
        self._heights.append(facts.height)

    def report(self, classes: Sequence[str]) -> dict[str, Any]:
        unreadable = collections.Counter(file["split"] for file in self._unreadable)
        splits = {
            split: {
                "images": counts.total(),
                "unreadable": unreadable[split],
                "unlabelled": counts[UNLABELLED],
                "bytes": self._bytes[split],
                "classes": {name: counts[label] for label, name in enumerate(classes)},
            }
            for split, counts in self.counts.items()
        }
        sides = {"width": self._widths, "height": self._heights, "short_side": np.minimum(self._widths, self._heights)}
        return {
            "images": sum(split["images"] for split in splits.values()),
            "classes": list(classes),
            "splits": splits,
            "formats": dict(self._formats.most_common()),
            "sizes": {name: _range(np.asarray(values)) for name, values in sides.items()} if self._widths else None,
            "channels": [
                {"kind": kind, "images": count, **_statistics(self._moments[kind])}
                for kind, count in self._kinds.most_common()
            ],
            "unreadable": self._unreadable,
            "duplicates": [self._group(members, classes) for members in self._same_pixels()],
        }

    def _same_pixels(self) -> Iterator[Int[np.ndarray, " members"]]:
        """In the order of each group's first image."""
        digests = np.frombuffer(self._digests, f"V{_DIGEST_BYTES}")
        _, firsts, groups, sizes = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
        copies = np.flatnonzero(sizes[groups] > 1)
        leaders = firsts[groups[copies]]
        order = np.argsort(leaders, kind="stable")
        yield from filter(len, np.split(copies[order], np.flatnonzero(np.diff(leaders[order])) + 1))

    def _group(self, members: Int[np.ndarray, " members"], classes: Sequence[str]) -> dict[str, Any]:
        splits = list(self.counts)
        images = [
            {
                "split": splits[self._splits[member]],
                "path": self._paths[member],
                "class": None if self._labels[member] == UNLABELLED else classes[self._labels[member]],
            }
            for member in members.tolist()
        ]
        return {
            "across_splits": len({image["split"] for image in images}) > 1,
            "classes_differ": len({image["class"] for image in images} - {None}) > 1,
            "images": images,
        }


def _range(values: Int[np.ndarray, " images"]) -> dict[str, int]:
    return {"min": int(values.min()), "median": int(np.median(values)), "max": int(values.max())}


def _statistics(moments: Moments) -> dict[str, list[float | None]]:
    """None for a band without one measurement."""
    columns = {"mean": moments.mean, "std": moments.std, "min": moments.low, "max": moments.high}
    return {
        name: [float(f"{value:.7g}") if count else None for value, count in zip(values, moments.count, strict=True)]
        for name, values in columns.items()
    }
