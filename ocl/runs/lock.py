"""The lock that allows only one job at a time in a run folder."""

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

STALE_SECONDS = 15.0  # an attempt with no heartbeat for this long counts as dead
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}


@contextlib.contextmanager
def claim(run: RunFolder) -> Iterator[None]:
    """Locks the run folder, creating it if needed. The operating system releases the lock if this process dies."""
    with acquire(run, run.lock):
        attempts = ledger.read(run)
        if attempts and not attempts[-1].outcome and not lock_is_reliable(run, attempts[-1]):
            # The lock cannot tell whether the last attempt is alive. A live attempt keeps rewriting the ledger.
            time.sleep(3 * ledger.BEAT_SECONDS)
            if ledger.read(run) != attempts:
                raise in_use(run)
        yield


def acquire(run: RunFolder, path: Path) -> IO[bytes]:
    """Opens and locks the file `path`. The lock is held until every process that has the file open closes it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise InputError(f"Cannot write to the workdir {run}: {error.strerror}.") from error
    deadline = time.monotonic() + 1  # `is_held` takes the lock for an instant
    while is_refused(file, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            file.close()
            raise in_use(run)
        time.sleep(0.05)
    return file


def is_held(path: Path) -> bool | None:
    """Returns whether any process holds the lock, or None on a file system without locks."""
    try:
        with path.open("rb") as file:
            return is_refused(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def in_use(run: RunFolder) -> InputError:
    """Returns the error for a run folder that a live job is using."""
    return InputError(f"The workdir {run} is in use by a live job. `ocl status` shows it, and `ocl cancel` stops it.")


def lock_is_reliable(run: RunFolder, attempt: ledger.Attempt) -> bool:
    """Returns whether this host can tell from the lock if the attempt is alive.

    Some shared file systems lock only within a host, and some have no locks. There, only the heartbeat shows that an
    attempt is alive.
    """
    return attempt.hosts[0] == socket.gethostname() and is_held(run.lock) is not None


def is_refused(file: IO[bytes], kind: int) -> bool | None:
    """Tries to lock an open file. Returns whether another holder prevents that, or None if there are no locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise
    return False
