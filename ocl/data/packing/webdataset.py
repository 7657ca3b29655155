"""Reads WebDataset tar files. Consecutive members whose names agree up to the first dot form one sample."""

import contextlib
import functools
import itertools
import json
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from ocl.data.packing.stream import ImageStream, RawImage, Shard, checked_label, distinct
from ocl.data.sources.folder import MAX_FILE_BYTES
from ocl.data.sources.walk import SUFFIXES, is_clutter
from ocl.errors import InputError
from ocl.runs.console import counted, log

_CLASS_NAMES = "classnames.txt"
_MEGABYTE = 10**6
_END = bytes(2 * tarfile.BLOCKSIZE)


class _Member(NamedTuple):
    path: str
    key: str  # the name of the sample
    field: str  # the part of the file name after its first dot
    contents: bytes
    error: str | None


def open_tars(shards: Sequence[Shard], image_key: str | None, label_key: str | None) -> ImageStream:
    """Opens tar files as one stream, whose progress is counted in megabytes."""
    sizes = {shard: _checked_size(shard) // _MEGABYTE for shard in shards}
    names = _class_names(shards[0]) if label_key != "none" else []
    tars = [_Tar(shard, names, image_key, label_key) for shard in shards]
    return ImageStream([tar.shard.partition(sizes[tar.shard], names, tar.images()) for tar in tars], names, unit="MB")


def _checked_size(shard: Shard) -> int:
    """Returns the file's size in bytes, after checking that an uncompressed tar file has its end marker.

    This finds a truncated download before hours are spent on the other files.
    """
    try:
        with shard.path.open("rb") as file:
            if shard.name.lower().endswith(".tar") and file.read(2) != b"\x1f\x8b":
                file.seek(max(file.seek(0, os.SEEK_END) - len(_END), 0))
                if file.read() != _END:
                    raise InputError(f"{shard.path} is cut short, or is not a tar file.")
            return file.seek(0, os.SEEK_END)
    except OSError as error:
        raise InputError(f"Cannot read {shard.path}: {error.strerror}.") from error


def _class_names(shard: Shard) -> list[str] | None:
    """Reads classnames.txt, which CLIP_benchmark's sets keep beside the folders of the splits."""
    for folder in shard.path.absolute().parents[:2]:
        if (folder / _CLASS_NAMES).is_file():
            return distinct((folder / _CLASS_NAMES).read_text("utf-8", "replace").rstrip().splitlines())
    return None


class _Tar(NamedTuple):
    shard: Shard
    names: Sequence[str] | None
    image_key: str | None
    label_key: str | None

    def images(self) -> Iterator[RawImage]:
        done = images = imageless = 0
        try:
            with self.shard.path.open("rb") as file:
                for _, members in itertools.groupby(self._members(file), lambda member: member.key):
                    if image := self._image(list(members)):
                        before, done, images = done, file.tell() // _MEGABYTE, images + 1
                        yield image._replace(progress=done - before)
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
                error = None if entry.isfile() else "it is a link or a device, and not a file"
                if entry.size > MAX_FILE_BYTES:
                    error = f"its {entry.size:,} bytes are over the limit of {MAX_FILE_BYTES:,}"
                wanted = self._is_image(field) or field.lower() in ("cls", "json") or field == self.label_key
                contents = tar.extractfile(entry).read() if wanted and not error else b""
                yield _Member(path, path.removesuffix(field), field, contents, error)
            # tarfile takes a damaged or missing header for the end of the archive.
            rest = iter(functools.partial(tar.fileobj.read, _MEGABYTE), b"")
            if {not block.strip(b"\0") for block in rest} != {True}:
                raise tarfile.ReadError(f"it is cut short or damaged at byte {tar.offset:,}")

    def _is_image(self, field: str) -> bool:
        return field == self.image_key if self.image_key else f".{field.lower()}".endswith(SUFFIXES)

    def _image(self, members: Sequence[_Member]) -> RawImage | None:
        images = [member for member in members if self._is_image(member.field)]
        # Beside an image file, an .npy file holds features.
        images = [member for member in images if not member.field.lower().endswith("npy")] or images
        if len(images) > 1:
            found = " and ".join(member.path for member in images[:2])
            raise InputError(f"{found} in {self.shard.path} are one sample. Choose with --image-key {images[0].field}.")
        if not images:
            return None
        where = f"{images[0].path} in {self.shard.path}"
        label = self._label({member.field: member.contents for member in members}, where)
        return RawImage(images[0].path, images[0].contents, checked_label(label, self.names, where), images[0].error)

    def _label(self, fields: dict[str, bytes], where: str) -> int | None:
        """Reads the label from its own member of the sample, or else from a key of the sample's JSON."""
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
