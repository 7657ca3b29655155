"""Batches, decoded and placed on the devices ahead of the step that needs them."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator
from functools import partial

import grain  # noqa: F401  (not left to the thread: while Grain loads, it replaces every thread's `import` statement)
import jax

from ocl.config.settings import Settings
from ocl.data.examples import Examples
from ocl.data.loader import batches
from ocl.data.reading import Damage
from ocl.data.resident import ResidentSet
from ocl.errors import StoppedError
from ocl.objectives.base import Batch
from ocl.runs.clock import Clock
from ocl.runs.damaged import TRAINING, Note
from ocl.train.mesh import Devices
from ocl.train.resident import batch_cutter

# A batch's last touch is left to the training thread, so that every host queues its programs in one order.
Prepared = tuple[Callable[[], Batch], list[Damage]]

_AHEAD = 2
_CLOSE_SECONDS = 30.0  # enough for workers to finish starting, but not for ever: a read may be stuck


class Feed:
    def __init__(
        self,
        examples: Examples,
        settings: Settings,
        steps: range,
        devices: Devices,
        workers: int,
        clock: Clock,
        note: Note,
    ) -> None:
        self._examples, self._settings, self._steps, self._devices = examples, settings, steps, devices
        self._rows, self._clock, self._note = devices.own_rows(settings.train.batch_size), clock, note
        self._ready: queue.Queue[Prepared | Exception] = queue.Queue(_AHEAD)
        self._closed = False
        stream = self._from_devices() if settings.data.on_device else self._from_host(workers)
        self._thread = threading.Thread(target=self._fill, args=(stream,), name="feed", daemon=True)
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
        finish, damaged = ready
        self._note(TRAINING, damaged)
        return finish()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            self._ready.get_nowait()  # makes room for the batch that the thread is holding
        self._thread.join(_CLOSE_SECONDS)

    def _fill(self, stream: Generator[Prepared, None, None]) -> None:
        try:
            with contextlib.closing(stream):
                for prepared in stream:
                    if self._closed:
                        break
                    self._ready.put(prepared)
        except Exception as error:
            self._ready.put(error)

    def _from_host(self, workers: int) -> Generator[Prepared, None, None]:
        with contextlib.closing(batches(self._examples, self._settings, self._steps, self._rows, workers)) as loaded:
            for images, labels, damaged in loaded:
                yield partial(Batch, self._devices.shard(images), self._devices.shard(labels)), damaged

    def _from_devices(self) -> Generator[Prepared, None, None]:
        def still_wanted() -> None:
            self._clock.tick()
            if self._closed:
                raise StoppedError

        resident = ResidentSet.load(self._examples, self._settings, still_wanted)
        cut = partial(batch_cutter(self._settings, self._devices), self._devices.replicate(resident.decoded))
        for step in self._steps:
            picks, damaged = resident.picks(step, self._rows)
            yield partial(cut, jax.tree.map(self._devices.shard, picks)), damaged
