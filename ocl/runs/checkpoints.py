"""The checkpoints of a run as folders: which exist, which are whole, and which to keep."""

import contextlib
import errno
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ocl.errors import InputError
from ocl.runs.console import log
from ocl.runs.files import read_json, write_json

_MANIFEST = "manifest.json"


class Checkpoints:
    """`STEP/state` is Orbax's. `STEP/manifest.json` has a checksum of each of its files, and the cost so far."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def latest(self) -> int | None:
        return max(self.steps(), default=None)

    def state(self, step: int) -> Path:
        return self.folder / str(step) / "state"

    def manifest(self, step: int) -> dict[str, Any]:
        return read_json(self.folder / str(step) / _MANIFEST) or {}

    @contextlib.contextmanager
    def writing(self, step: int, milestone: bool, cost: dict[str, float]) -> Iterator[Path]:
        """Yields the path to write the state to. The checkpoint gets its name only once it is complete."""
        draft = self.folder / f".partial-{step}"
        draft.mkdir(parents=True)
        try:
            yield draft / "state"
            files = {str(path.relative_to(draft)): _checksum(path) for path in draft.rglob("*") if path.is_file()}
            write_json(draft / _MANIFEST, {"step": step, "milestone": milestone, "cost": cost, "files": files})
            draft.rename(self.folder / str(step))
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Removes all but the newest `keep` checkpoints and the milestones."""
        for step in self.steps()[:-keep]:
            # An unreadable manifest may be a milestone's, and NFS cannot remove a file that a reader has open.
            with contextlib.suppress(InputError, OSError):
                if not self.manifest(step).get("milestone"):
                    shutil.rmtree((self.folder / str(step)).rename(self.folder / f".partial-{step}"))

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything."""
        try:
            files = self.manifest(step).get("files")
            if not files:
                return f"{_MANIFEST} is missing"
            changed = (name for name, crc in files.items() if _checksum(self.folder / str(step) / name) != crc)
            return next((f"{name} is not as it was written" for name in changed), None)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return "the disk cannot read it"
        except InputError:
            return f"{_MANIFEST} is unreadable"

    def newest_whole(self) -> int | None:
        """The step to resume from, with a warning for each newer checkpoint. None starts from the beginning."""
        steps = self.steps()
        for step in reversed(steps):
            damage = self.damage(step)
            if damage is None:
                return step
            log.warning("The checkpoint at step %d is damaged (%s): going back to the one before.", step, damage)
        if len(steps) > 1:
            raise InputError(f"Every checkpoint in {self.folder} is damaged. To start again, move that folder away.")
        return None

    def clear_after(self, step: int | None) -> None:
        """Makes room for the steps that will be done again. Damaged checkpoints are set aside, not deleted."""
        for draft in self.folder.glob(".partial-*"):
            log.warning("Removing %s, which the last attempt left unfinished.", draft)
            shutil.rmtree(draft, ignore_errors=True)
        for damaged in self.steps():
            if step is None or damaged > step:
                (self.folder / str(damaged)).rename(tempfile.mkdtemp(prefix=f"damaged-{damaged}-", dir=self.folder))


def _checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc
