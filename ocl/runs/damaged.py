"""damaged.jsonl: the files that a run could not use, each named once."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence

from ocl.runs.console import log
from ocl.runs.files import append_row, read_rows, write_rows
from ocl.runs.folder import RunFolder

TRAINING, SCORING = "training", "scoring"
Note = Callable[[str, Iterable[Sequence[str]]], None]  # takes what the files were for, and each one's path and reason

_ALWAYS_BORNE = 3
_FAIR_SAMPLE = 2000  # a share of fewer reads than this would stop runs by bad luck
_WARNINGS = 5


def damaged_paths(run: RunFolder) -> set[str]:
    return {row["path"] for row in read_rows(run.damaged)}


class DamageLog:
    """Rank 0 keeps it, for all ranks."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._lock = run, threading.Lock()
        self._rows: dict[str, dict[str, str]] | None = None
        self.replaced: set[str] = set()  # in this attempt: the others may have been repaired

    def note(self, use: str, found: Iterable[Sequence[str]]) -> None:
        with self._lock:
            for path, reason in found:
                if use == TRAINING:
                    self.replaced.add(path)
                with contextlib.suppress(OSError):  # if the disk is full, the next checkpoint reports that
                    self._write({"path": path, "reason": reason, "use": use})

    def too_many(self, share: float, examples: int, read: int) -> bool:
        """Whether over `share` of the training images are damaged, judging by those `read` so far."""
        return len(self.replaced) > max(share * min(examples, max(read, _FAIR_SAMPLE)), _ALWAYS_BORNE if share else 0)

    def _write(self, row: dict[str, str]) -> None:
        if self._rows is None:
            earlier = read_rows(self._run.damaged)
            write_rows(self._run.damaged, earlier)  # without a row that a kill cut short
            self._rows = {row["path"]: row for row in earlier}
        if row["path"] not in self._rows:
            append_row(self._run.damaged, row)
            self._rows[row["path"]] = row
            if len(self._rows) <= _WARNINGS:
                fate = "Another image takes its place" if row["use"] == TRAINING else "Scores leave it out"
                log.warning(
                    "Cannot use %s: %s. %s; %s lists all such files.",
                    row["path"],
                    row["reason"],
                    fate,
                    self._run.damaged,
                )
