"""Batches, decoded and placed on the devices ahead of the step that needs them."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator

import jax

from ocl.data.loader import Batch
from ocl.runs.clock import Clock
from ocl.train.mesh import Devices

_AHEAD = 2
_CLOSE_SECONDS = 30.0  # enough for workers to finish starting, but not for ever: a read may be stuck


class Feed:
    def __init__(self, batches: Generator[Batch, None, None], devices: Devices, clock: Clock) -> None:
        self._clock = clock
        self._ready: queue.Queue[jax.Array | Exception] = queue.Queue(_AHEAD)
        self._closed = False
        self._thread = threading.Thread(target=self._fill, args=(batches, devices), name="feed", daemon=True)
        self._thread.start()

    def take(self, devices_idle: Callable[[], bool]) -> jax.Array:
        """The next batch. The wait counts as waiting for input only while the devices have nothing to do."""
        try:
            while True:
                try:
                    batch = self._ready.get(timeout=0.001)
                    break
                except queue.Empty:
                    self._clock.enter("input" if devices_idle() else "steps")
        finally:
            self._clock.enter("steps")
        if isinstance(batch, Exception):
            raise batch
        return batch

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            self._ready.get_nowait()  # makes room for the batch that the thread is holding
        self._thread.join(_CLOSE_SECONDS)

    def _fill(self, batches: Generator[Batch, None, None], devices: Devices) -> None:
        try:
            with contextlib.closing(batches):
                for batch in batches:
                    if self._closed:
                        break
                    self._ready.put(devices.shard(batch))
        except Exception as error:
            self._ready.put(error)
