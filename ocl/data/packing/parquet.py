"""Reads Hugging Face's image Parquet files.

The images are a column of {bytes, path}, and the class names are in the file's metadata.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ocl.data.packing.stream import MAX_CLASSES, ImageStream, RawImage, Shard, checked_label, distinct
from ocl.errors import InputError

_USUAL_IMAGES, _USUAL_LABELS = ("image", "img"), ("label", "labels", "fine_label")
_ROWS_AT_ONCE = 16


def open_parquet(shards: Sequence[Shard], image_key: str | None, label_key: str | None) -> ImageStream:
    """Opens Parquet files as one stream. Raises if their class names differ."""
    tables = [_open_table(shard, image_key, label_key) for shard in shards]
    if label_key not in (None, "none") and not any(table.label for table in tables):
        raise InputError(f"--label-key is {label_key}, but {shards[0].path} has no such column.")
    named = [table for table in tables if table.names]
    if other := next((table for table in named if table.names != named[0].names), None):
        raise InputError(
            f"{named[0].shard.path} and {other.shard.path} name different classes. Pack one set at a time."
        )
    names = named[0].names if named else sorted({name for table in tables for name in _text_labels(table)}) or None
    if names and len(names) > MAX_CLASSES:
        raise InputError(f"The labels name {len(names):,} classes, which is over the limit of {MAX_CLASSES:,}.")
    return ImageStream([table.shard.partition(table.rows, names, _images(table, names)) for table in tables], names)


@contextlib.contextmanager
def _reading(shard: Shard) -> Iterator[pq.ParquetFile]:
    try:
        # Without a buffer, pyarrow reads a whole row group at once, which may be the whole file.
        with shard.path.open("rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {shard.path} as Parquet: {' '.join(str(error).split()).rstrip('.')}.") from error


class _Table(NamedTuple):
    shard: Shard
    rows: int
    image: str  # the name of the image column
    label: str | None  # the name of the label column
    names: Sequence[str] | None  # the class names in the file's metadata


def _open_table(shard: Shard, image_key: str | None, label_key: str | None) -> _Table:
    with _reading(shard) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
    names = _class_names(schema)
    label = _label_column(shard, schema, label_key, list(names))
    return _Table(shard, rows, _image_column(shard, schema, image_key), label, names.get(label or ""))


def _text_labels(table: _Table) -> list[str]:
    """Returns the distinct labels if they are text, and otherwise an empty list."""
    with _reading(table.shard) as file:
        if not (table.label and _is_text(file.schema_arrow.field(table.label).type)):
            return []
        return pc.unique(file.read([table.label]).column(0)).drop_null().to_pylist()


def _images(table: _Table, names: Sequence[str] | None) -> Iterator[RawImage]:
    numbers = {name: number for number, name in enumerate(names or ())}
    columns = [table.image, table.label] if table.label else [table.image]
    with _reading(table.shard) as file:
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image, label = row[table.image], row.get(table.label)
            contents, path = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
            label = numbers.get(label, -2) if isinstance(label, str) else label  # -2 is refused as out of range
            label = checked_label(label, names, f"Row {number} of {table.shard.path}")
            error = "its row holds no image" if contents is None else None
            yield RawImage(path or f"{table.shard.name}#{number}", contents or b"", label, error)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Returns the class names of each ClassLabel column."""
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
