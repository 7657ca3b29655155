"""From an image to a record, and from records to an ArrayRecord shard."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ocl.data import packed
from ocl.data.decode import decode
from ocl.data.pixels import size_of
from ocl.data.tfds import example_type
from ocl.errors import DamagedError, InputError, OclError
from ocl.packing.draft import Contents
from ocl.packing.encode import ARRAY, NPY, downsized, encoded, format_of
from ocl.packing.stream import Item

GREY, COLOUR, TILE = "grey", "colour", "tile"  # TFDS can decode the first two
MAX_IMAGE_BYTES = 2 * 10**9  # protobuf stops at 2 GiB
_SHARD_BYTES = 2**28
_ARRAY_RECORD = "group_size:1,zstd:1"  # a group is read whole, so random access needs groups of one


@dataclass(frozen=True)
class Options:
    short_side: int | None = None
    quality: int = 95
    nodata: float | None = None
    drop_damaged: bool = False
    image_key: str | None = None
    label_key: str | None = None
    shard_images: int = 10_000


class Record(NamedTuple):
    path: str
    label: int
    data: bytes | None  # None if it is dropped
    kind: str | None
    downsized: bool
    damage: str | None


def to_record(item: Item, options: Options) -> Record:
    """A damaged file keeps its bytes and its place, so that training replaces it as it would have in the source."""
    image, kind, shrink, damage = item.image, None, False, item.lost
    try:
        picture = None if damage else decode(image)
    except DamagedError as error:
        picture, damage = None, str(error)
    if picture is not None:
        original = format_of(image)
        if options.short_side and (shrink := min(size_of(picture)) > options.short_side):
            picture = downsized(picture, options.short_side, options.nodata)
        if shrink or original == ARRAY:
            image = encoded(picture, original, options.quality)
        is_ordinary = isinstance(picture, Image.Image) and (shrink or original != NPY)
        kind = TILE if not is_ordinary else GREY if getattr(picture, "mode", "") == "L" else COLOUR
    elif options.drop_damaged:
        return Record(item.path, item.label, None, None, False, damage)
    if len(image) > MAX_IMAGE_BYTES:
        raise InputError(
            f"{item.path} has {len(image):,} bytes, which is over a record's limit of {MAX_IMAGE_BYTES:,}. "
            "Remove it, or pack with --short-side."
        )
    example = example_type()()
    features = example.features.feature
    features[packed.IMAGE].bytes_list.value.append(image)
    features[packed.LABEL].int64_list.value.append(item.label)
    features[packed.PATH].bytes_list.value.append(packed.as_bytes(item.path))
    return Record(item.path, item.label, example.SerializeToString(deterministic=True), kind, shrink, damage)


class ShardWriter:
    def __init__(self, path: Path, options: Options) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        self._path, self._most, self._bytes = path, options.shard_images, 0
        self.contents, self.kinds, self.downsized = Contents([], [], []), collections.Counter[str](), 0
        self.taken = 0
        with self._explained():
            self._file = ArrayRecordWriter(str(path), _ARRAY_RECORD)

    @property
    def is_full(self) -> bool:
        return self.taken >= self._most or self._bytes >= _SHARD_BYTES

    def add(self, record: Record) -> None:
        self.taken += 1
        if record.damage:
            self.contents.damaged.append({"path": record.path, "reason": record.damage})
        if record.data is None:
            return
        with self._explained():
            self._file.write(record.data)
        self._bytes += len(record.data)
        self.contents.paths.append(record.path)
        self.contents.labels.append(record.label)
        self.kinds.update(filter(None, [record.kind]))
        self.downsized += record.downsized

    def close(self) -> None:
        with self._explained():
            self._file.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # ArrayRecord's only kind, also for a full disk
            raise OclError(f"Cannot write {self._path}: {error}. The same command continues the packing.") from error
