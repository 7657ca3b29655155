"""WebDataset: tar files in which neighbours with one name before the first dot are one sample."""

import contextlib
import functools
import itertools
import json
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from ocl.data.folder import MAX_FILE_BYTES
from ocl.data.walk import SUFFIXES, is_clutter
from ocl.errors import InputError
from ocl.packing.shards import Shard
from ocl.packing.stream import Item, Pending, Stream, checked_label, digest, distinct, file_stamp
from ocl.runs.console import counted, log

_CLASS_NAMES = "classnames.txt"
_MEGABYTE = 10**6
_END = bytes(2 * tarfile.BLOCKSIZE)


class _Member(NamedTuple):
    path: str
    key: str
    field: str  # what follows the first dot
    contents: bytes
    lost: str | None


def open_tars(shards: Sequence[Shard], image_key: str | None, label_key: str | None) -> Stream:
    for shard in shards:
        _check_ending(shard)
    names = _class_names(shards[0]) if label_key != "none" else []
    return Stream([_Tar(shard, names, image_key, label_key) for shard in shards], names, unit="MB")


def _check_ending(shard: Shard) -> None:
    """Finds a download that was cut short before hours are spent on the others."""
    try:
        with shard.path.open("rb") as file:
            if shard.name.lower().endswith(".tar") and file.read(2) != b"\x1f\x8b":
                file.seek(max(file.seek(0, os.SEEK_END) - len(_END), 0))
                if file.read() != _END:
                    raise InputError(f"{shard.path} is cut short, or is not a tar file.")
    except OSError as error:
        raise InputError(f"Cannot read {shard.path}: {error.strerror}.") from error


def _class_names(shard: Shard) -> list[str] | None:
    """CLIP_benchmark's sets have them beside the splits' folders."""
    for folder in shard.path.absolute().parents[:2]:
        if (folder / _CLASS_NAMES).is_file():
            return distinct((folder / _CLASS_NAMES).read_text("utf-8", "replace").rstrip().splitlines())
    return None


@dataclass(frozen=True)
class _Tar:
    shard: Shard
    names: Sequence[str] | None
    image_key: str | None
    label_key: str | None

    @property
    def split(self) -> str:
        return self.shard.split

    @property
    def size(self) -> int:
        return self.shard.path.stat().st_size // _MEGABYTE

    def stamp(self) -> str:
        return digest([self.shard.name, file_stamp(self.shard.path), self.names])

    def __iter__(self) -> Iterator[Pending]:
        done = images = imageless = 0
        try:
            with self.shard.path.open("rb") as file:
                for _, members in itertools.groupby(self._members(file), lambda member: member.key):
                    if item := self._item(list(members)):
                        before, done, images = done, file.tell() // _MEGABYTE, images + 1
                        yield Pending(functools.partial(Item, *item), done - before)
                    else:
                        imageless += 1
        except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
            why = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(":.")
            raise InputError(f"Cannot read {self.shard.path} to its end: {why}.") from error
        if imageless and not images:
            raise InputError(f"{self.shard.path} has no {self.image_key or 'image'} files.")
        if imageless:
            log.warning("Left out %s of %s with no image.", counted(imageless, "sample"), self.shard.name)

    def _members(self, file: BinaryIO) -> Iterator[_Member]:
        tar: Any
        with tarfile.open(fileobj=file, encoding="utf-8") as tar:
            while entry := tar.next():
                tar.members.clear()  # tarfile would keep every header
                path = entry.name.removeprefix("./")
                if entry.isdir() or any(map(is_clutter, path.split("/"))):
                    continue
                field = path.rpartition("/")[2].partition(".")[2]
                lost = None if entry.isfile() else "it is a link or a device, and not a file"
                if entry.size > MAX_FILE_BYTES:
                    lost = f"its {entry.size:,} bytes are over the limit of {MAX_FILE_BYTES:,}"
                wanted = self._is_image(field) or field.lower() in ("cls", "json") or field == self.label_key
                contents = tar.extractfile(entry).read() if wanted and not lost else b""
                yield _Member(path, path.removesuffix(field), field, contents, lost)
            # tarfile takes a damaged or missing header for the end of the archive.
            rest = iter(functools.partial(tar.fileobj.read, _MEGABYTE), b"")
            if {not block.strip(b"\0") for block in rest} != {True}:
                raise tarfile.ReadError(f"it is cut short or damaged at byte {tar.offset:,}")

    def _is_image(self, field: str) -> bool:
        return field == self.image_key if self.image_key else f".{field.lower()}".endswith(SUFFIXES)

    def _item(self, members: Sequence[_Member]) -> Item | None:
        images = [member for member in members if self._is_image(member.field)]
        images = [member for member in images if not member.field.lower().endswith("npy")] or images  # or features
        if len(images) > 1:
            found = " and ".join(member.path for member in images[:2])
            raise InputError(f"{found} in {self.shard.path} are one sample. Choose with --image-key {images[0].field}.")
        if not images:
            return None
        where = f"{images[0].path} in {self.shard.path}"
        label = checked_label(
            self._label({member.field: member.contents for member in members}, where), self.names, where
        )
        return Item(images[0].path, images[0].contents, label, images[0].lost)

    def _label(self, fields: dict[str, bytes], where: str) -> int | None:
        """From a member of its own, or else from a key of the sample's JSON."""
        if self.label_key == "none":
            return None
        value: Any = None
        if (own := fields.get(self.label_key or "cls")) is not None:
            value = own.decode(errors="replace")
        elif "json" in fields:
            with contextlib.suppress(ValueError, AttributeError):
                value = json.loads(fields["json"]).get(self.label_key or "label")
            if not (self.label_key or isinstance(value, int)):
                return None
        try:
            return None if value is None else int(str(value))
        except ValueError:
            raise InputError(
                f"The label of {where} is {str(value)[:40]!r}, and not a number. --label-key none leaves labels out."
            ) from None
