"""Batches, decoded and placed on the devices ahead of the step that needs them."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator

import grain  # noqa: F401  (not left to the thread: while Grain loads, it replaces every thread's `import` statement)

from ocl.data.loader import Rows
from ocl.data.reading import Damage
from ocl.objectives.base import Batch
from ocl.runs.clock import Clock
from ocl.runs.damaged import TRAINING, Note
from ocl.train.mesh import Devices

_AHEAD = 2
_CLOSE_SECONDS = 30.0  # enough for workers to finish starting, but not for ever: a read may be stuck


class Feed:
    def __init__(self, batches: Generator[Rows, None, None], devices: Devices, clock: Clock, note: Note) -> None:
        self._clock, self._note = clock, note
        self._ready: queue.Queue[tuple[Batch, list[Damage]] | Exception] = queue.Queue(_AHEAD)
        self._closed = False
        self._thread = threading.Thread(target=self._fill, args=(batches, devices), name="feed", daemon=True)
        self._thread.start()

    def take(self, devices_idle: Callable[[], bool]) -> Batch:
        """The next batch. The wait counts as waiting for input only while the devices have nothing to do."""
        try:
            while True:
                try:
                    ready = self._ready.get(timeout=0.001)
                    break
                except queue.Empty:
                    self._clock.enter("input" if devices_idle() else "steps")
        finally:
            self._clock.enter("steps")
        if isinstance(ready, Exception):
            raise ready
        batch, damaged = ready
        self._note(TRAINING, damaged)
        return batch

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            self._ready.get_nowait()  # makes room for the batch that the thread is holding
        self._thread.join(_CLOSE_SECONDS)

    def _fill(self, batches: Generator[Rows, None, None], devices: Devices) -> None:
        try:
            with contextlib.closing(batches):
                for images, labels, damaged in batches:
                    if self._closed:
                        break
                    self._ready.put((Batch(devices.shard(images), devices.shard(labels)), damaged))
        except Exception as error:
            self._ready.put(error)
