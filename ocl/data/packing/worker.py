"""A worker process for checking and packing, which applies one function to the tasks that it is sent.

`ProcessPoolExecutor` is unsuitable here. Its workers share one pipe for their results, so it waits for ever if a worker
is killed while writing. It also ends its workers with SIGTERM, which these workers must ignore.
"""

import contextlib
import multiprocessing
import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from ocl.data.decoding.decode import share_large_image_lock
from ocl.data.workers import become_worker
from ocl.errors import OclError

SPAWN = multiprocessing.get_context("spawn")  # a fork would copy other threads' locks and the output folder's lock
BACKLOG = 4  # tasks queued for each worker, which keep it busy while the caller does its own share


class Worker:
    """A worker process, and the thread that exchanges messages with it. `function` is pickled."""

    def __init__(self, function: bytes, large_image_lock: Any, on_death: Callable[[], None]) -> None:
        self._connection, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=_serve, args=(theirs, large_image_lock), daemon=True)
        with theirs:
            self.process.start()
        self._thread, self._on_death = ThreadPoolExecutor(1), on_death
        # Starting counts as a full backlog, so that the worker gets no task until it is ready.
        self._unfinished = [self._thread.submit(self._exchange, function)] * BACKLOG

    def backlog(self) -> int:
        """Returns the number of unfinished tasks."""
        self._unfinished = [future for future in self._unfinished if not future.done()]
        return len(self._unfinished)

    def submit(self, task: object) -> Future[Any]:
        """Queues a task. The future holds the function's result, or the exception that it raised."""
        self._unfinished.append(self._thread.submit(self._exchange, pickle.dumps(task)))
        return self._unfinished[-1]

    def close(self, wait: bool) -> None:
        """Frees the worker's resources after its process has been killed. It returns at once unless `wait` is set."""
        self._thread.submit(self.process.join)
        self._thread.submit(self._connection.close)
        self._thread.shutdown(wait)

    def _exchange(self, message: bytes) -> Any:
        try:
            self._connection.send_bytes(message)
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._on_death()
            raise OclError(
                "A worker process died, perhaps for lack of memory. Run the same command again, on fewer cores if it "
                "happens again."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve(connection: Connection, large_image_lock: Any) -> None:
    """Runs in the worker. The first message is the function, and each later message is a task."""
    become_worker()
    share_large_image_lock(large_image_lock)
    with contextlib.suppress(EOFError, OSError):  # the parent is gone
        function = connection.recv()
        connection.send(None)
        while True:
            task = connection.recv()
            try:
                result = function(task)
            except Exception as error:
                if not isinstance(error, OclError):
                    error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                result = error
            connection.send(result)
