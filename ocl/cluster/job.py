"""A submitted job, as files in the run folder's `job/`."""

import dataclasses
import functools
import shlex
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from ocl.cluster.placement import Placement
from ocl.errors import OclError
from ocl.runs.files import read_json, write_json
from ocl.runs.folder import RunFolder

_PORTS = range(20_000, 30_000)  # below the ports that the system hands out to clients


@dataclass(frozen=True)
class Job:
    """What was asked for. It does not change once submitted."""

    id: str
    workdir: str
    cwd: str
    command: list[str]
    placement: Placement
    join_seconds: float
    silence_seconds: float

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.workdir)

    @property
    def lock(self) -> Path:
        """A supervisor on the submitting machine holds this. For file systems without locks, it also touches it."""
        return self.run.job / "lock"

    @property
    def supervisor(self) -> list[str]:
        return [sys.executable, "-P", "-m", "ocl.cluster.supervisor", self.workdir]

    def port(self, restarts: int) -> int:
        """Each restart tries the next port, in case another program holds this one."""
        return self.placement.port or _PORTS[(zlib.crc32(bytes(self.run.path)) + restarts) % len(_PORTS)]

    def render(self, template: str, **values: Any) -> str:
        return _templates().get_template(template).render(job=self, run=self.run, **values)

    def write(self) -> None:
        write_json(self.run.job / "job.json", dataclasses.asdict(self))

    @classmethod
    def read(cls, run: RunFolder) -> "Job | None":
        saved = read_json(run.job / "job.json")
        return cls(**saved | {"placement": Placement(**saved["placement"])}) if saved else None


@dataclass
class Progress:
    """How the job has gone so far. Its supervisor keeps it."""

    starts: int = 0
    fruitless: int = 0  # attempts in a row that ended without a new checkpoint
    status: int | None = None  # the exit status, once the job is over
    error: str | None = None
    ended: float | None = None

    def write(self, run: RunFolder) -> None:
        write_json(run.job / "progress.json", vars(self))

    def end(self, run: RunFolder, ending: OclError | None) -> None:
        self.status, self.error = (ending.status, str(ending)) if ending else (0, None)
        self.ended = time.time()
        self.write(run)

    @classmethod
    def read(cls, run: RunFolder) -> "Progress":
        return cls(**read_json(run.job / "progress.json") or {})


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ocl.launch", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["sh"] = lambda value: shlex.quote(str(value))
    return environment
