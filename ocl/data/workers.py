"""Sets up the worker processes that decode images, for training and for packing."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator

from PIL import AvifImagePlugin
from threadpoolctl import threadpool_limits

from ocl.runs.stopping import SIGNALS, blocking_signals

# Each library reads its variable when it is loaded or first used. Arrow follows OpenMP's.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "RAYON_NUM_THREADS",
    "TIFFFILE_NUM_THREADS",
)


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def starting_workers() -> Iterator[None]:
    """A process that is started in this block inherits single-threaded libraries and blocked stop signals."""
    before = {name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    try:
        with blocking_signals():  # so that Ctrl-C cannot interrupt its imports
            yield
    finally:
        for name in _THREAD_VARIABLES:
            del os.environ[name]
        os.environ.update(before)


def become_worker() -> None:
    """Hides the GPUs from this process, limits it to one thread, and makes it ignore stop signals.

    The process exits when its parent does.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # There is a worker for each core, so a library's own threads would only compete with the other workers.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    threadpool_limits(1)  # for the libraries that are loaded already, such as NumPy's BLAS
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
