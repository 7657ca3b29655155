"""Where each image's object lies: from a folder of masks, from class masks, or from boxes."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from jaxtyping import Bool

from ocl.data import masks
from ocl.data.boxes import read_boxes
from ocl.data.examples import Examples
from ocl.data.pixels import size_of
from ocl.data.reading import Damage, Reader
from ocl.data.transforms import EvalCrop
from ocl.data.walk import IMAGES, MASKS, SUFFIXES, canonical
from ocl.errors import DamagedError, InputError

Region = Bool[np.ndarray, "height width"]

_OVERHANG = 1.1  # labelling tools let a box pass the edge a little
_LOSSY = (".jpg", ".jpeg", ".JPG", ".JPEG")


class Objects:
    def __init__(self, examples: Examples, folder: Path | None, boxes: Path | None, wanted: str | None) -> None:
        """Finds every image's mask or boxes, and reads none yet. With neither, the masks lie beside the images."""
        self._examples, self._wanted, self._file = examples, wanted, boxes
        if folder and boxes:
            raise InputError("Give --masks or --boxes, and not both.")
        if boxes:
            self._boxes = _boxes_of(examples, boxes, wanted)
            return
        if wanted is not None and not wanted.isdecimal():
            raise InputError(f"With masks, --object-class must be the number that its pixels have, but is {wanted!r}.")
        images = [Path(examples.name(position)) for position in range(len(examples))]
        self._masks = _masks_in(folder, examples) if folder else list(map(masks.find_mask, images))

    def region(self, position: int, reader: Reader, crop: EvalCrop) -> Region | Damage | None:
        """The object within the evaluation crop. None if the image has no box, or shows none of the chosen class."""
        found = reader.read(self._examples, position)
        if isinstance(found, Damage):
            return found
        sides = size_of(found[0])
        if self._file:
            boxes = self._boxes[position]
            if any(right > _OVERHANG * sides[0] or bottom > _OVERHANG * sides[1] for *_, right, bottom in boxes):
                raise InputError(
                    f"A box in {self._file} reaches far outside {self._examples.name(position)}, which is "
                    f"{sides[0]} x {sides[1]}. Were the boxes drawn at another size?"
                )
            return masks.cropped(_filled(boxes, *sides), sides, crop, self._file) > 0 if boxes else None
        path = self._masks[position]
        try:
            values, opaque = masks.open_mask(path)
        except DamagedError as error:
            return Damage(self._examples.path(position), str(error))
        if self._wanted is None:
            # JPEG leaves faint values around every edge.
            floor = values.max() / 2 if path.suffix in _LOSSY else 0
            marked = (np.abs(values) > floor).any(axis=2)
            if not opaque.all():  # a cut-out, which may be of any colour
                marked = opaque
            return masks.cropped(marked, sides, crop, path) > 0
        if path.suffix in _LOSSY:
            raise InputError(f"{path} is a JPEG, which does not keep class numbers exact. Use the masks as PNG.")
        region = masks.cropped(masks.classes_in(values, path), sides, crop, path) == int(self._wanted)
        return region if region.any() else None


def _masks_in(folder: Path, examples: Examples) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"--masks must name a folder, but {folder} is none.")
    owners: dict[Path, str] = {}
    for position in range(len(examples)):
        mask, image = _mask_in(folder, examples, position), examples.name(position)
        if mask in owners:
            raise InputError(f"{mask} could be the mask of {owners[mask]} or of {image}. Give the masks those folders.")
        owners[mask] = image
    return list(owners)


def _mask_in(folder: Path, examples: Examples, position: int) -> Path:
    """It may lie under all, some or none of the folders that the image has within its source."""
    path, image = PurePosixPath(examples.path(position)), Path(examples.name(position))
    above = [MASKS[0] if part.lower() == IMAGES else part for part in path.parts[:-1]]
    places = (
        folder.joinpath(*parts) for count in range(len(above), -1, -1) for parts in itertools.combinations(above, count)
    )
    names = [f"{stem}{suffix}" for stem in (_stem(path.name), path.name) for suffix in (*masks.SUFFIXES, *_LOSSY)]
    for mask in (place / name for place in places if place.is_dir() for name in names):
        if mask.is_file() and mask.resolve() != image.resolve():
            return mask
    raise InputError(f"{image} has no mask: it should be {folder.joinpath(*above, names[0])}.")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _parts(name: str) -> tuple[str, ...]:
    """A path's, from the file's stem upwards."""
    *folders, file = canonical(name).replace("\\", "/").split("/")
    return _stem(file), *(folder for folder in reversed(folders) if folder not in ("", "."))


def _boxes_of(examples: Examples, file: Path, wanted: str | None) -> list[list[tuple[float, ...]]]:
    """The file may name an image by any end of its path, with or without its suffix.

    If it was made on another machine, and so has none of them, the folders above the source are disregarded.
    """
    listed, by_stem = read_boxes(file, wanted), collections.defaultdict(list)
    for name in listed:
        by_stem[_parts(name)[0]].append(name)
    images = [examples.name(position) for position in range(len(examples))]
    for paths in (images, map(examples.path, range(len(examples)))):
        matches = [[name for name in by_stem[own[0]] if _ends_alike(_parts(name), own)] for own in map(_parts, paths)]
        if any(matches):
            break
    else:
        raise InputError(
            f"{file} names none of the images, such as {examples.path(0)}. Its first is {next(iter(listed))}."
        )
    owners: dict[str, str] = {}
    for image, names in zip(images, matches, strict=True):
        if not all(_ends_alike(_parts(a), _parts(b)) for a, b in itertools.combinations(names, 2)):
            raise InputError(f"{' and '.join(names[:3])} in {file} could each be {image}. Keep the rows of one.")
        for name in names:
            if owners.setdefault(name, image) != image:
                raise InputError(f"{name} in {file} could be {owners[name]} or {image}. Give it its folders.")
    return [[edges for name in names for edges in listed[name]] for names in matches]


def _ends_alike(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return all(a == b for a, b in zip(first, second, strict=False))


def _filled(boxes: Sequence[tuple[float, ...]], width: int, height: int) -> Region:
    region = np.zeros((height, width), bool)
    for edges in boxes:
        left, top, right, bottom = (max(round(edge), 0) for edge in edges)
        region[top:bottom, left:right] = True
    return region
