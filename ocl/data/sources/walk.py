"""Finds the image files under a folder, in an order that is the same on every file system."""

import collections
import heapq
import os
import unicodedata
from pathlib import Path

from ocl.errors import InputError
from ocl.runs.console import counted, log

_TILES = (".npy", ".tif", ".tiff")
SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".webp", *_TILES)
_UNSUPPORTED = (".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jp2", ".jxl", ".nef")
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
IMAGES = "images"
# Beside a folder named `images`, folders with these names hold masks and are not listed.
MASKS = ("masks", "mask", "annotations", "annotation", "labels", "label")

Parts = tuple[str, ...]  # a folder's path below the source


def canonical(name: str) -> str:
    """Returns a name in Unicode's composed form. macOS stores an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)


def is_clutter(name: str) -> bool:
    """Returns whether a file or folder is hidden, or belongs to an operating system or a tool."""
    return name.startswith(".") or name in _CLUTTER


def image_folders(root: Path) -> dict[Parts, list[str]]:
    """Returns each folder under `root` that has images, with the images' names. Warns of files that are left out."""
    left_out: dict[str, list[str]] = collections.defaultdict(list)
    try:
        folders = _without_stray_arrays(_walk(root, left_out))
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error
    for why, paths in left_out.items():
        log.warning("Left out %s %s, such as %s.", counted(len(paths), "file"), why, min(paths))
    in_order = sorted(folders, key=lambda parts: list(map(canonical, parts)))
    return {parts: folders[parts] for parts in in_order if folders[parts]}


def _walk(root: Path, left_out: dict[str, list[str]]) -> dict[Parts, list[str]]:
    """Lists every folder once. Links are followed after the real folders, so a link adds only folders that are new."""
    root, folders = root.resolve(), {}
    seen = {str(parent) for parent in root.parents}
    waiting: list[tuple[int, Parts, str]] = [(0, (), str(root))]  # links followed, name, real path
    while waiting:
        links, parts, real = heapq.heappop(waiting)
        if real not in seen:
            seen.add(real)
            folders[parts], children = _scan(real, left_out)
            for entry in children:
                target = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                heapq.heappush(waiting, (links + entry.is_symlink(), (*parts, entry.name), target))
        elif not root.joinpath(*parts[:-1]).resolve().is_relative_to(real):  # a loop needs no warning
            left_out["linking to a folder that is listed under another name"].append(str(root.joinpath(*parts)))
    return folders


def _scan(folder: str, left_out: dict[str, list[str]]) -> tuple[list[str], list[os.DirEntry[str]]]:
    """Returns the sorted names of a folder's images, and its subfolders."""
    files, folders = [], []
    with os.scandir(folder) as scan:
        for entry in scan:
            name = entry.name.lower()
            if is_clutter(entry.name):
                continue
            if entry.is_symlink() and not Path(entry.path).exists():
                left_out["whose link leads nowhere"].append(entry.path)
            elif entry.is_dir():
                folders.append(entry)
            elif name.endswith(SUFFIXES) and entry.is_file():
                files.append(entry.name)
            elif name.endswith(_UNSUPPORTED):
                left_out["in a format that ocl cannot read"].append(entry.path)
    if any(entry.name.lower() == IMAGES for entry in folders):
        folders = [entry for entry in folders if entry.name.lower() not in MASKS]
    return sorted(sorted(files), key=canonical), folders


def _without_stray_arrays(folders: dict[Parts, list[str]]) -> dict[Parts, list[str]]:
    """Drops .npy files if most files are ordinary pictures, because they then hold labels or features."""
    tiles = sum(name.lower().endswith(_TILES) for names in folders.values() for name in names)
    if not tiles or 2 * tiles > sum(map(len, folders.values())):
        return folders
    return {parts: [name for name in names if not name.lower().endswith(".npy")] for parts, names in folders.items()}
