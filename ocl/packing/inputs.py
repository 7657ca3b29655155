"""Opening what is to be checked or packed: any source, or WebDataset or Parquet shards."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ocl.data.examples import Examples, Source
from ocl.data.folder import Files
from ocl.data.masks import find_mask
from ocl.data.reading import fetch
from ocl.data.sources import locate, open_source
from ocl.errors import DamagedError, InputError
from ocl.packing import shards
from ocl.packing.stream import Item, Pending, Stream, digest, file_stamp
from ocl.runs.console import log, with_progress


def open_stream(name: str, image_key: str | None = None, label_key: str | None = None) -> Stream:
    if found := shards.find(name):
        if found[0].path.name.lower().endswith(shards.PARQUET):
            from ocl.packing.parquet import open_parquet

            return open_parquet(found, image_key, label_key)
        from ocl.packing.webdataset import open_tars

        return open_tars(found, image_key, label_key)
    source = open_source(name)
    if image_key or label_key:
        raise InputError(f"--image-key and --label-key are for tar and Parquet shards, and {name} is neither.")
    _mention_masks(source)
    stamp = functools.cache(lambda: digest(_state(source, locate(name))))
    return Stream([_Split(split, examples, stamp) for split, examples in source.splits.items()], source.classes)


@dataclass(frozen=True)
class _Split:
    split: str
    examples: Examples
    stamp: Callable[[], str]  # of the whole source

    @property
    def size(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[Pending]:
        return (Pending(functools.partial(self._read, position)) for position in range(self.size))

    def _read(self, position: int) -> Item:
        path = self.examples.path(position)
        try:
            return Item(path, *fetch(self.examples, position))
        except DamagedError as error:
            return Item(path, b"", self.examples.label(position), str(error))


def _state(source: Source, folder: Path | None) -> Iterator[object]:
    """The name, size and time of each file that the source is made of."""
    yield list(source.splits), list(source.classes)
    if folders := [split for split in source.splits.values() if isinstance(split, Files)]:
        paths = ((files.root, files.path(position)) for files in folders for position in range(len(files)))
        for root, path in with_progress(paths, sum(map(len, folders)), "Noting sizes and times"):
            yield path, file_stamp(f"{root}/{path}")
    elif folder:
        yield [(path.name, file_stamp(path)) for path in sorted(folder.iterdir())]


def _mention_masks(source: Source) -> None:
    first = next(iter(source.splits.values()), None)
    if isinstance(first, Files):
        with contextlib.suppress(InputError):
            log.warning("Segmentation masks, such as %s, are left out.", find_mask(Path(first.name(0))))
