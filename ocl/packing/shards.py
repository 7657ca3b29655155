"""Finding WebDataset and Parquet files, and the split that each one's name gives it."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ocl.data.examples import WHOLE
from ocl.data.folder import HELD_OUT_NAMES, TRAIN_NAMES
from ocl.data.tfds import newest_version
from ocl.data.walk import image_folders, is_clutter
from ocl.errors import InputError
from ocl.runs.console import log

TAR, PARQUET = (".tar", ".tar.gz", ".tgz"), (".parquet",)
_SPLITS = (*TRAIN_NAMES, *HELD_OUT_NAMES)
_WILDCARD = re.compile(r"[*?[]")
_HUB_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # as in train-00000-of-00004.parquet


@dataclass(frozen=True)
class Shard:
    path: Path
    name: str  # relative to the source
    split: str


def find(source: str) -> list[Shard]:
    """The shards that a file, folder or pattern names. There are none if it is an ordinary source."""
    if source == "digits" or source.startswith("tfds:") or "://" in source:
        return []
    root, paths = _candidates(Path(source).expanduser())
    names = sorted((path.relative_to(root).as_posix() for path in paths), key=_in_counting_order)
    splits = _splits(names, root)
    return sorted(map(Shard, [root / name for name in names], names, splits), key=lambda shard: shard.split)


def _candidates(source: Path) -> tuple[Path, list[Path]]:
    if source.is_file():
        if not source.name.lower().endswith(TAR + PARQUET):
            raise InputError(f"The source {source} is a file, and its name ends in none of {', '.join(TAR + PARQUET)}.")
        return source.parent, [source]
    if source.is_dir():
        paths = [] if newest_version(source) else _of_one_kind(_shards_under(source))
        if paths and image_folders(source):
            pattern = source / f"**/*{paths[0].suffix}"
            log.warning("Reading the images, and not shards such as %s. For those, name '%s'.", paths[0], pattern)
            return source, []
        return source, paths
    if not _WILDCARD.search(str(source)):
        return source, []
    root = next(parent for parent in source.parents if not _WILDCARD.search(str(parent)))
    with contextlib.suppress(ValueError):  # a misplaced **
        if paths := _of_one_kind(path for path in root.glob(str(source.relative_to(root))) if _is_shard(path.name)):
            return root, paths
    raise InputError(f"No tar or Parquet file matches {source}.")


def _shards_under(root: Path) -> Iterator[Path]:
    seen = {str(parent) for parent in root.resolve().parents}
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        yield from (Path(folder, name) for name in files if _is_shard(name))


def _is_shard(name: str) -> bool:
    return name.lower().endswith(TAR + PARQUET) and not is_clutter(name)


def _of_one_kind(paths: Iterable[Path]) -> list[Path]:
    """Beside tar files, Parquet files hold their captions and addresses, as img2dataset leaves them."""
    found = sorted(paths)
    return [path for path in found if path.name.lower().endswith(TAR)] or found


def _in_counting_order(name: str) -> list[tuple[int, str]]:
    """2.tar comes before 10.tar."""
    return [(int(piece) if piece.isdecimal() else -1, piece) for piece in re.split(r"(\d+)", name)]


def _splits(names: Sequence[str], root: Path) -> list[str]:
    """Hugging Face's file names give any split. Otherwise a usual name must be a word of the file's or a folder's."""
    on_hub = [match[1].lower() if (match := _HUB_NAME.match(Path(name).name)) else None for name in names]
    if not set(on_hub) & set(_SPLITS):
        on_hub = [None] * len(names)
    seen: dict[str, str] = {}
    for name, split in zip(names, on_hub, strict=True):
        if split and Path(first := seen.setdefault(split, name)).parent != Path(name).parent:
            raise InputError(f"{root} holds several sets, with {first} and {name}. Name the folder of one.")
    splits = [split or _usual_split(name) for name, split in zip(names, on_hub, strict=True)]
    if WHOLE in splits and (named := next((split for split in splits if split != WHOLE), None)):
        raise InputError(
            f"The layout of {root} is ambiguous: the name of {names[splits.index(named)]} gives a split, and that of "
            f"{names[splits.index(WHOLE)]} gives none. Rename it, or give a pattern that leaves it out."
        )
    return splits


def _usual_split(name: str) -> str:
    return next((word for word in reversed(re.findall(r"[a-z]+", name.lower())) if word in _SPLITS), WHOLE)
