"""Reads bounding boxes from a CSV file or from COCO JSON."""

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

Edges = tuple[float, ...]  # left, top, right and bottom, in the pixels of the upright image


class _Box(NamedTuple):
    image: str
    class_name: str | None
    edges: Edges
    where: str  # names the box in messages


def read_boxes(file: Path, wanted: str | None) -> dict[str, list[Edges]]:
    """Returns the boxes of each image, by the name that the file gives the image.

    If `wanted` names a class, in any letter case, the boxes of other classes are left out.
    """
    if not file.is_file():
        raise InputError(f"--boxes must name a .csv or a COCO .json file, but {file} is not a file.")
    boxes = list(_from_coco(file) if file.suffix.lower() == ".json" else _from_csv(file))
    if not boxes:
        raise InputError(f"{file} has no boxes.")
    for box in boxes:
        left, top, right, bottom = box.edges
        if not (left <= right and top <= bottom and all(map(math.isfinite, box.edges))):
            raise InputError(f"{box.where} must go from its left and top to its right and bottom, but is {box.edges}.")
    if max(max(box.edges) for box in boxes) <= 1:
        raise InputError(f"The boxes in {file} must be in pixels, but none reaches past 1.")
    classes = sorted({box.class_name for box in boxes if box.class_name is not None})
    chosen = {name for name in classes if name.casefold() == (wanted or "").casefold()}
    if wanted is not None and not chosen:
        why = suggestion(wanted, classes) if classes else " A CSV file needs a column named class for that."
        raise InputError(f"No box in {file} has the class {wanted!r}.{why}")
    found: dict[str, list[Edges]] = {box.image: [] for box in boxes}
    for box in boxes:
        if wanted is None or box.class_name in chosen:
            found[box.image].append(box.edges)
    return found


def _from_coco(file: Path) -> Iterator[_Box]:
    coco = read_json(file)
    try:
        images = {image["id"]: image["file_name"] for image in coco["images"]}
        classes = {category["id"]: str(category["name"]) for category in coco.get("categories", ())}
        for each in coco["annotations"]:
            left, top, width, height = map(float, each["bbox"])
            edges = left, top, left + width, top + height
            yield _Box(str(images[each["image_id"]]), classes.get(each.get("category_id")), edges, f"A box in {file}")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} is not COCO JSON, with images and annotations with a bbox ({error!r}).") from None


def _from_csv(file: Path) -> Iterator[_Box]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            delimiter = max(",;\t", key=next(filter(str.strip, text), "").count)
            text.seek(0)
            lines = enumerate(csv.reader(text, delimiter=delimiter, skipinitialspace=True), 1)
            rows = [(number, [cell.strip() for cell in row]) for number, row in lines if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{file} is not CSV in UTF-8 ({error}). Save it in that format.") from None
    header = [name.lower() for name in rows[0][1]] if rows else []
    columns = {key: header.index(name) for key, names in _COLUMNS.items() for name in names[::-1] if name in header}
    if not set(_COLUMNS) - {"class"} <= set(columns):
        raise InputError(f"{file} must begin with the columns image,left,top,right,bottom, but has {header}.")
    for number, row in rows[1:]:
        try:
            if any(row[len(header) :]):
                raise ValueError
            cells = {key: row[column] for key, column in columns.items()}
            edges = tuple(float(cells[key]) for key in ("left", "top", "right", "bottom"))
        except (IndexError, ValueError):
            raise InputError(
                f"Row {number} of {file} must have a cell for each column, and edges like 12.5: {row}."
            ) from None
        yield _Box(cells["image"], cells.get("class"), edges, f"The box in row {number} of {file}")
