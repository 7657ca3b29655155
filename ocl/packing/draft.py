"""A set that is being packed. Each whole shard has a note, and what has no note is written again."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ocl.data.packed import MANIFEST, PLAN, UNFINISHED
from ocl.errors import InputError
from ocl.runs.files import read_json, write_json

VERSION = "1.0.0"  # TFDS looks for a set in a folder that is named after its version
_HARMLESS = {".DS_Store", "lost+found"}


@dataclass(frozen=True)
class Note:
    part: int
    stamp: str
    split: str
    taken: int  # of the part's items, by this shard and those before it
    ends_part: bool
    examples: int
    bytes: int
    kinds: dict[str, int]  # how many images TFDS can decode as grey or as colour, and how many it cannot
    downsized: int


@dataclass(frozen=True)
class Contents:
    paths: list[str]
    labels: list[int]
    damaged: list[dict[str, str]]


class Draft:
    def __init__(self, out: Path) -> None:
        self.out, self.folder, self.finished = out, out / UNFINISHED, out / VERSION
        self.set = self.folder / "set"  # which becomes `finished` in one step
        self.notes: list[Note] = []

    def check_free(self) -> None:
        existing = next(path for path in (self.out, *self.out.parents) if path.exists())
        if not existing.is_dir():
            raise InputError(f"Cannot write {self.out}: {existing} is a file.")
        ours = {UNFINISHED, VERSION} if (self.finished / MANIFEST).is_file() else {UNFINISHED}
        names = {entry.name for entry in self.out.glob("*")} - _HARMLESS
        if (names and not names & ours) or VERSION in names - ours:
            found = ", ".join(sorted(names - ours)[:3])
            raise InputError(f"{self.out} holds something else ({found}). Choose a new or empty folder for --out.")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Bad input that stops the packing before its first shard leaves nothing behind."""
        existed = self.out.exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / "lock").open("ab")
        except OSError as error:
            raise InputError(f"Cannot write {self.out}: {error.strerror}.") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another `ocl data pack` is writing {self.out} now.") from None
            except OSError:
                pass  # some shared file systems have no locks
            self.set.mkdir(exist_ok=True)
            while note := read_json(self._note_file(len(self.notes))):
                self.notes.append(Note(**note))
            try:
                yield
            except InputError:
                if not self.notes:
                    self.remove()
                    with contextlib.suppress(OSError):
                        if not existed:
                            self.out.rmdir()
                raise

    @property
    def is_sealed(self) -> bool:
        """Once shards have their final names, which count them, no more can be added."""
        return any(self.set.iterdir())

    def plan(self) -> dict[str, Any]:
        return read_json(self.folder / PLAN)

    def write_plan(self, plan: dict[str, Any]) -> None:
        write_json(self.folder / PLAN, plan)

    def shard(self, number: int) -> Path:
        return self.folder / f"{number:05}.array_record"

    def contents(self, number: int) -> Contents:
        return Contents(**read_json(self._contents_file(number)))

    def add(self, note: Note, contents: Contents) -> None:
        number = len(self.notes)
        sync(self.shard(number))
        write_json(self._contents_file(number), vars(contents))
        write_json(self._note_file(number), vars(note))
        self.notes.append(note)

    def take_back(self, part: int) -> None:
        """Forgets the shards of `part` and later ones."""
        while self.notes and self.notes[-1].part >= part:
            self.notes.pop()
            self._note_file(len(self.notes)).unlink()

    def publish(self) -> None:
        for path in (*self.set.iterdir(), self.set):
            sync(path)
        self.set.rename(self.finished)
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)  # NFS keeps the open lock file for a moment

    def _note_file(self, number: int) -> Path:
        return self.folder / f"{number:05}.note.json"

    def _contents_file(self, number: int) -> Path:
        return self.folder / f"{number:05}.contents.json"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
