"""The layout of a study's folder, and its study.json."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ocl.errors import InputError
from ocl.runs.files import read_json, write_json
from ocl.runs.folder import RunFolder, foreign_entries

FORMAT_VERSION = 1  # of study.json, and of an audit's audit.json


@dataclass(frozen=True)
class Cell:
    """One combination of levels, with all that follows from it. It is run once for each seed."""

    name: str
    levels: dict[str, str]
    updates: int
    epochs: float
    images_seen: int
    learning_rate: float  # at its peak
    tokens_per_view: int
    negatives: int
    flops: int  # nominal
    data: dict[str, Any]  # what it trains and is scored on


@dataclass(frozen=True)
class Study:
    recipe: str
    settings: dict[str, Any]  # before any factor changes them
    factors: dict[str, list[str]]
    seeds: list[int]
    hold: str
    rate_rule: str
    finetune: list[str] | None  # the settings of the fine-tunes, if there are any
    cells: list[Cell]
    data: dict[str, dict[str, Any]]  # each cell's, by the levels that choose it, and with those of dropped cells

    @property
    def varied(self) -> dict[str, list[str]]:
        return {key: levels for key, levels in self.factors.items() if len(levels) > 1}

    def short(self, key: str) -> str:
        """A factor's name without its group, unless another has the same."""
        leaves = [name.rpartition(".")[2] for name in self.factors]
        if key == "objective.name":
            return "objective"
        return leaf if leaves.count(leaf := key.rpartition(".")[2]) == 1 else key

    def title(self, cell: Cell) -> str:
        return ", ".join(f"{self.short(key)} {cell.levels[key]}" for key in self.varied or self.factors)


class StudyFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = RunFolder(path).path
        self.file = self.path / "study.json"
        self.lock = self.path / ".ocl-sweep-lock"
        self.stop_request = self.path / "stop-request"
        self.compiled = self.path / "compiled"
        self.audit, self.audit_images = self.path / "audit.json", self.path / "images"

    def __str__(self) -> str:
        return str(self.path)

    def run(self, cell: Cell, seed: int, stage: str = "runs") -> RunFolder:
        return RunFolder(self.path / stage / f"{cell.name}_seed-{seed}")

    def all_runs(self) -> list[RunFolder]:
        """With those of levels that the study no longer has: they were paid for too."""
        places: list[Path] = sorted([*self.path.glob("runs/*"), *self.path.glob("finetunes/*")])
        return [run for run in map(RunFolder, places) if run.is_run()]

    def read(self) -> Study | None:
        if (saved := self._read(self.file)) is None:
            return None
        cells = [Cell(**cell) for cell in saved.pop("cells")]
        return Study(**saved, cells=cells)

    def write(self, study: Study) -> None:
        write_json(self.file, {"format_version": FORMAT_VERSION, **dataclasses.asdict(study)})

    def read_audit(self) -> dict[str, dict[str, Any]] | None:
        """Each cell's limits by its name, if the study is an audit."""
        return saved["cells"] if (saved := self._read(self.audit)) else None

    def write_audit(self, cells: dict[str, dict[str, Any]]) -> None:
        write_json(self.audit, {"format_version": FORMAT_VERSION, "cells": cells})

    def _read(self, file: Path) -> dict[str, Any] | None:
        saved = read_json(file)
        if not (isinstance(saved, dict) and {"format_version", "cells"} <= set(saved)):
            return None
        if (version := saved.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"{self} has format {version}, from a newer ocl. Upgrade to open it.")
        return saved

    def check_unused(self, kind: str = "study") -> None:
        if self.path.is_file():
            raise InputError(f"The workdir {self} is a file.")
        own = [self.lock, *[self.audit, self.audit_images] * (self.read_audit() is not None)]
        if found := [name for name in foreign_entries(self.path) if self.path / name not in own]:
            raise InputError(
                f"The workdir {self} holds something else ({', '.join(found[:3])}) and no {kind}. "
                "Choose a new or empty folder."
            )
