"""Finding the image files under a folder, in an order that is the same on every file system."""

import heapq
import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from ocl.errors import InputError
from ocl.runs.console import counted, log

_TILES = (".npy", ".tif", ".tiff")
SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".webp", *_TILES)
_UNSUPPORTED = (".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".nef")
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
IMAGES = "images"
# Beside a folder named `images`, these hold no photographs.
MASKS = ("masks", "mask", "annotations", "annotation", "labels", "label")

Parts = tuple[str, ...]


def canonical(name: str) -> str:
    """macOS stores an accented letter as two characters, and most other systems as one."""
    return unicodedata.normalize("NFC", name)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def image_folders(root: Path) -> dict[Parts, list[str]]:
    """Each folder that has images, with their names."""
    walk = _Walk(root)
    try:
        walk.run()
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error
    for why, (count, example) in walk.left_out.items():
        log.warning("Left out %s %s, such as %s.", counted(count, "file"), why, example)
    folders = _without_stray_arrays(walk.folders)
    return {parts: folders[parts] for parts in sorted(folders, key=_sort_key) if folders[parts]}


def _sort_key(parts: Parts) -> list[str]:
    return [canonical(part) for part in parts]


@dataclass
class _Walk:
    """Links wait until the real folders are done, and no folder is listed twice. So a link adds only what is new."""

    root: Path
    folders: dict[Parts, list[str]] = field(default_factory=dict)
    left_out: dict[str, tuple[int, str]] = field(default_factory=dict)

    def run(self) -> None:
        root = self.root.resolve()
        seen = {str(parent) for parent in root.parents}
        waiting: list[tuple[int, Parts, str]] = [(0, (), str(root))]  # links followed, name, real path
        while waiting:
            links, parts, real = heapq.heappop(waiting)
            if real in seen and not root.joinpath(*parts[:-1]).resolve().is_relative_to(real):  # a loop hides nothing
                self._leave_out("linking to a folder that is listed under another name", str(root.joinpath(*parts)))
            if real not in seen:
                seen.add(real)
                for entry in self._scan(parts, real):
                    linked = entry.is_symlink()
                    target = os.path.realpath(entry.path) if linked else entry.path
                    heapq.heappush(waiting, (links + linked, (*parts, entry.name), target))

    def _scan(self, parts: Parts, real: str) -> list[os.DirEntry[str]]:
        """Notes the folder's images, and returns its folders."""
        files, folders = [], []
        with os.scandir(real) as scan:
            for entry in scan:
                name = entry.name.lower()
                if is_clutter(entry.name):
                    continue
                if entry.is_symlink() and not Path(entry.path).exists():
                    self._leave_out("whose link leads nowhere", entry.path)
                elif entry.is_dir():
                    folders.append(entry)
                elif name.endswith(SUFFIXES) and entry.is_file():
                    files.append(entry.name)
                elif name.endswith(_UNSUPPORTED):
                    self._leave_out("in a format that ocl cannot read", entry.path)
        self.folders[parts] = sorted(sorted(files), key=canonical)
        has_images = any(entry.name.lower() == IMAGES for entry in folders)
        return [entry for entry in folders if not (has_images and entry.name.lower() in MASKS)]

    def _leave_out(self, why: str, path: str) -> None:
        count, example = self.left_out.get(why, (0, path))
        self.left_out[why] = count + 1, min(example, path)


def _without_stray_arrays(folders: dict[Parts, list[str]]) -> dict[Parts, list[str]]:
    """Among photographs, an .npy file holds labels or features, and is no tile."""
    tiles = sum(name.lower().endswith(_TILES) for names in folders.values() for name in names)
    if not tiles or 2 * tiles > sum(map(len, folders.values())):
        return folders
    return {parts: [name for name in names if not name.lower().endswith(".npy")] for parts, names in folders.items()}
