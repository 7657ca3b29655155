"""One job at a time in a run folder."""

import contextlib
import errno
import fcntl
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ocl.errors import InputError
from ocl.runs import ledger
from ocl.runs.folder import RunFolder

_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextlib.contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """Holds the folder, creating it if need be. The system frees it the moment this process dies."""
    with acquire(run, run.lock):
        if _beats_elsewhere(run):
            raise in_use(run)
        yield


def acquire(run: RunFolder, path: Path) -> IO[bytes]:
    """The lock file, held until every process that has it open closes it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise InputError(f"Cannot write to the workdir {run}: {error.strerror}.") from error
    deadline = time.monotonic() + 1  # `is_held` takes the lock for an instant
    while not _take(file, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            file.close()
            raise in_use(run)
        time.sleep(0.05)
    return file


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _take(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def in_use(run: RunFolder) -> InputError:
    return InputError(f"The workdir {run} is in use by a live job. `ocl status` shows it, and `ocl cancel` stops it.")


def _take(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True


def _beats_elsewhere(run: RunFolder) -> bool:
    """Some shared file systems lock within a host only. There a live job shows by its heartbeat."""
    attempts = ledger.read(run)
    if not attempts or attempts[-1].outcome or attempts[-1].hosts[0] == socket.gethostname():
        return False
    time.sleep(3 * ledger.BEAT_SECONDS)
    return ledger.read(run) != attempts
