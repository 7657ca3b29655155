"""Writing and reading the training state with Orbax.

One process writes the whole state, from host memory, while training goes on. A checkpoint therefore knows nothing
of the devices that made it, and no write waits on another host.
"""

import functools
import logging
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from rich import filesize

from ocl.config.settings import CheckpointSettings
from ocl.errors import DivergedError, OclError
from ocl.runs.checkpoints import Checkpoints
from ocl.train.step import TrainState


def _checkpointer() -> ocp.Checkpointer:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs, at length, each error that it also raises
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def read_state(path: Path) -> TrainState:
    return TrainState(**_checkpointer().restore(path))


def read_params(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """The weights alone, which are a third of a checkpoint."""
    checkpointer = _checkpointer()
    saved = checkpointer.metadata(path).item_metadata.tree["params"]
    wanted = {"params": jax.tree.map(lambda leaf: np.empty(leaf.shape, np.float32), saved)}
    return checkpointer.restore(path, ocp.args.PyTreeRestore(wanted, partial_restore=True))["params"]


@functools.cache
def _ignore_late_writes() -> None:
    """When one write fails, Orbax raises its error and abandons the others, each of which then prints a traceback.

    One that has failed too does so through asyncio's log. One that is under way finds its event loop closed.
    """
    logging.getLogger("asyncio").addFilter(lambda record: not (record.exc_info and "OCDBT" in str(record.exc_info[1])))
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if not (unraisable.exc_type is RuntimeError and str(unraisable.exc_value) == "Event loop is closed"):
            report(unraisable)

    sys.unraisablehook = hook


class Saver:
    def __init__(
        self, checkpoints: Checkpoints, policy: CheckpointSettings, cost: Callable[[], dict[str, float]]
    ) -> None:
        self._checkpoints, self._policy, self._cost = checkpoints, policy, cost
        _ignore_late_writes()
        self._pool = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._last_time = time.monotonic()
        self._last_step = checkpoints.latest()

    def overdue(self) -> bool:
        """Whether it is time for a checkpoint. A write that has failed is raised here."""
        if self._writing and self._writing.done():
            self.wait()
        return 0 < self._policy.every_minutes * 60 <= time.monotonic() - self._last_time

    def save(self, state: TrainState, step: int, milestone: bool) -> None:
        """Returns once the state is copied to the host, after which the next step may consume it."""
        self.wait()
        if step != self._last_step:
            self._last_time, self._last_step = time.monotonic(), step
            copy = jax.tree.map(np.array, jax.device_get(state._asdict()))
            self._writing = self._pool.submit(self._write, copy, step, milestone, self._cost())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Lets a write that is under way finish, whatever else has gone wrong."""
        self._pool.shutdown()

    def _write(self, state: dict[str, Any], step: int, milestone: bool, cost: dict[str, float]) -> None:
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(state)):
            raise DivergedError(f"The weights are not finite at step {step}.")
        folder = self._checkpoints.folder
        try:
            with self._checkpoints.writing(step, milestone, cost) as path:
                _checkpointer().save(path, state)
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError
            needed, free = (
                sum(array.nbytes for array in jax.tree.leaves(state)),
                shutil.disk_usage(folder.parent).free,
            )
            is_full = any(words in str(error) for words in ("No space left", "quota exceeded"))
            cause = f"the disk or quota is full ({filesize.decimal(free)} free, {filesize.decimal(needed)} needed)"
            raise OclError(
                f"Cannot write the checkpoint of step {step} in {folder}: {cause if is_full else error}. "
                "The earlier checkpoints are whole, and the same command resumes from them."
            ) from error
        self._checkpoints.prune(self._policy.keep)
