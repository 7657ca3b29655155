"""Hugging Face's image Parquet: a column of {bytes, path}, with the class names in the file's metadata."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ocl.errors import InputError
from ocl.packing.shards import Shard
from ocl.packing.stream import MAX_CLASSES, Item, Pending, Stream, checked_label, digest, distinct, file_stamp

_USUAL_IMAGES, _USUAL_LABELS = ("image", "img"), ("label", "labels", "fine_label")
_ROWS_AT_ONCE = 16


def open_parquet(shards: Sequence[Shard], image_key: str | None, label_key: str | None) -> Stream:
    tables = [_Table.open(shard, image_key, label_key) for shard in shards]
    if label_key not in (None, "none") and not any(table.label for table in tables):
        raise InputError(f"--label-key is {label_key}, but {shards[0].path} has no such column.")
    named = [table for table in tables if table.names]
    if other := next((table for table in named if table.names != named[0].names), None):
        raise InputError(
            f"{named[0].shard.path} and {other.shard.path} name different classes. Pack one set at a time."
        )
    names = named[0].names if named else sorted({word for table in tables for word in table.words()}) or None
    if names and len(names) > MAX_CLASSES:
        raise InputError(f"The labels name {len(names):,} classes, which is over the limit of {MAX_CLASSES:,}.")
    return Stream([dataclasses.replace(table, names=names) for table in tables], names)


@contextlib.contextmanager
def _reading(shard: Shard) -> Iterator[pq.ParquetFile]:
    try:
        # Without a buffer, pyarrow reads a whole row group at once, which may be the whole file.
        with shard.path.open("rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {shard.path} as Parquet: {' '.join(str(error).split()).rstrip('.')}.") from error


@dataclass(frozen=True)
class _Table:
    shard: Shard
    size: int
    image: str
    label: str | None
    names: Sequence[str] | None

    @classmethod
    def open(cls, shard: Shard, image_key: str | None, label_key: str | None) -> "_Table":
        with _reading(shard) as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
        names = _class_names(schema)
        label = _label_column(shard, schema, label_key, list(names))
        return cls(shard, rows, _image_column(shard, schema, image_key), label, names.get(label or ""))

    @property
    def split(self) -> str:
        return self.shard.split

    def stamp(self) -> str:
        return digest([self.shard.name, file_stamp(self.shard.path), self.names])

    def words(self) -> list[str]:
        """The distinct labels, if they are text."""
        with _reading(self.shard) as file:
            if not (self.label and _is_text(file.schema_arrow.field(self.label).type)):
                return []
            return pc.unique(file.read([self.label]).column(0)).drop_null().to_pylist()

    def __iter__(self) -> Iterator[Pending]:
        numbers = {name: number for number, name in enumerate(self.names or ())}
        columns = [self.image, *filter(None, [self.label])]
        with _reading(self.shard) as file:
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                image, label = row[self.image], row.get(self.label)
                contents, path = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
                label = numbers.get(label, -2) if isinstance(label, str) else label
                label = checked_label(label, self.names, f"Row {number} of {self.shard.path}")
                lost = "its row holds no image" if contents is None else None
                yield Pending(
                    functools.partial(Item, path or f"{self.shard.name}#{number}", contents or b"", label, lost)
                )


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """For each ClassLabel column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {key: kind for key, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        return {key: distinct(map(str, kind["names"])) for key, kind in labels.items()}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _image_column(shard: Shard, schema: pa.Schema, wanted: str | None) -> str:
    images = [field.name for field in schema if _holds_bytes(field.type)]
    if chosen := [name for name in ([wanted] if wanted else _USUAL_IMAGES) if name in images]:
        return chosen[0]
    if len(images) == 1 and not wanted:
        return images[0]
    if images:
        raise InputError(f"Choose the image column of {shard.path} with --image-key: {', '.join(images)}.")
    raise InputError(f"No column of {shard.path} holds images. It has: {', '.join(schema.names)}.")


def _label_column(shard: Shard, schema: pa.Schema, wanted: str | None, class_columns: Sequence[str]) -> str | None:
    usable = [field.name for field in schema if pa.types.is_integer(field.type) or _is_text(field.type)]
    if wanted in schema.names and wanted not in usable:
        raise InputError(f"The column {wanted} of {shard.path} holds {schema.field(wanted).type}, which is no label.")
    if wanted:
        return wanted if wanted in usable else None
    found = [name for name in _USUAL_LABELS if name in usable][:1] or [name for name in class_columns if name in usable]
    if len(found) > 1:
        raise InputError(f"Choose the label column of {shard.path} with --label-key: {', '.join(found)} or none.")
    return found[0] if found else None


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_text(kind: Any) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())
