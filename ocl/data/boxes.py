"""Objects' boxes, from a CSV file or from COCO's JSON."""

import collections
import csv
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ocl.errors import InputError, suggestion
from ocl.runs.files import read_json

_COLUMNS = {
    "image": ("image", "filename", "file", "path"),
    "left": ("left", "xmin", "x1"),
    "top": ("top", "ymin", "y1"),
    "right": ("right", "xmax", "x2"),
    "bottom": ("bottom", "ymax", "y2"),
    "class": ("class", "label"),
}


class Box(NamedTuple):
    image: str
    kind: str | None
    edges: tuple[float, ...]  # left, top, right and bottom, in the upright image's pixels


def read_boxes(file: Path, wanted: str | None) -> dict[str, list[tuple[float, ...]]]:
    """By the image's name as the file has it. With a `wanted` class, in any case, others' boxes are left out."""
    if not file.is_file():
        raise InputError(f"--boxes must name a .csv or a COCO .json file, but {file} is no file.")
    boxes = list(_from_coco(file) if file.suffix.lower() == ".json" else _from_csv(file))
    if not boxes:
        raise InputError(f"{file} has no boxes.")
    if max(max(box.edges) for box in boxes) <= 1:
        raise InputError(f"The boxes in {file} must be in pixels, but none reaches past 1.")
    kinds = sorted({box.kind for box in boxes if box.kind is not None})
    chosen = {kind for kind in kinds if kind.casefold() == (wanted or "").casefold()}
    if wanted is not None and not chosen:
        why = suggestion(wanted, kinds) if kinds else " It gives no classes: a CSV file needs a column named class."
        raise InputError(f"No box in {file} has the class {wanted!r}.{why}")
    found: dict[str, list[tuple[float, ...]]] = collections.defaultdict(list)
    for box in boxes:
        found[box.image] += [box.edges] * (wanted is None or box.kind in chosen)
    return dict(found)


def _from_coco(file: Path) -> Iterator[Box]:
    coco = read_json(file)
    try:
        images = {image["id"]: image["file_name"] for image in coco["images"]}
        kinds = {kind["id"]: str(kind["name"]) for kind in coco.get("categories", ())}
        for each in coco["annotations"]:
            left, top, width, height = map(float, each["bbox"])
            edges = _checked((left, top, left + width, top + height), f"A box in {file}")
            yield Box(str(images[each["image_id"]]), kinds.get(each.get("category_id")), edges)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{file} is not in COCO's format, of images and annotations with a bbox ({error!r})."
        ) from None


def _from_csv(file: Path) -> Iterator[Box]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            delimiter = max(",;\t", key=next(filter(str.strip, text), "").count)
            text.seek(0)
            lines = enumerate(csv.reader(text, delimiter=delimiter, skipinitialspace=True), 1)
            rows = [(number, [cell.strip() for cell in row]) for number, row in lines if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file} is not CSV in UTF-8 ({error}). Save it as that.") from None
    header = [name.lower() for name in rows[0][1]] if rows else []
    places = {key: header.index(name) for key, names in _COLUMNS.items() for name in names[::-1] if name in header}
    if not set(_COLUMNS) - {"class"} <= set(places):
        raise InputError(f"{file} must begin with the columns image,left,top,right,bottom, but has {header}.")
    for number, row in rows[1:]:
        try:
            if any(row[len(header) :]):
                raise ValueError
            cells = {key: row[place] for key, place in places.items()}
            edges = tuple(float(cells[key]) for key in ("left", "top", "right", "bottom"))
        except (IndexError, ValueError):
            raise InputError(
                f"Row {number} of {file} must have a cell for each column, and edges like 12.5: {row}."
            ) from None
        yield Box(cells["image"], cells.get("class"), _checked(edges, f"The box in row {number} of {file}"))


def _checked(edges: tuple[float, ...], what: str) -> tuple[float, ...]:
    left, top, right, bottom = edges
    if not (left <= right and top <= bottom and all(map(math.isfinite, edges))):
        raise InputError(f"{what} must go from its left and top to its right and bottom, but is {edges}.")
    return edges
