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

STALE_SECONDS = 15.0  # without a heartbeat
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextlib.contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """Holds the folder, creating it if need be. The system frees it the moment this process dies."""
    with acquire(run, run.lock):
        if _beats_unseen(run):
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
    while _is_refused(file, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            file.close()
            raise in_use(run)
        time.sleep(0.05)
    return file


def is_held(path: Path) -> bool | None:
    """None on a file system that has no locks."""
    try:
        with path.open("rb") as file:
            return _is_refused(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def in_use(run: RunFolder) -> InputError:
    return InputError(f"The workdir {run} is in use by a live job. `ocl status` shows it, and `ocl cancel` stops it.")


def shows_in_lock(run: RunFolder, attempt: ledger.Attempt) -> bool:
    """Some shared file systems lock within a host only, and some not at all. There only a heartbeat shows life."""
    return attempt.hosts[0] == socket.gethostname() and is_held(run.lock) is not None


def _is_refused(file: IO[bytes], kind: int) -> bool | None:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise
    return False


def _beats_unseen(run: RunFolder) -> bool:
    attempts = ledger.read(run)
    if not attempts or attempts[-1].outcome or shows_in_lock(run, attempts[-1]):
        return False
    time.sleep(3 * ledger.BEAT_SECONDS)
    return ledger.read(run) != attempts
