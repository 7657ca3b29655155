"""A host's share of each training batch, through Grain."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from dataclasses import dataclass
from multiprocessing import resource_tracker

import numpy as np
from jaxtyping import UInt8

from ocl.config.settings import Settings
from ocl.data.decode import read_image
from ocl.data.examples import Examples
from ocl.data.order import batch_positions, uniforms
from ocl.data.transforms import DRAWS, training_crop
from ocl.errors import InputError
from ocl.runs.stopping import SIGNALS

Batch = UInt8[np.ndarray, "rows size size channels"]

# Workers share out pieces of one batch. With whole batches, memory would grow as workers x batch.
_PIECE_ROWS = 128


def load_rows(examples: Examples, settings: Settings, step: int, rows: range) -> Batch:
    """Some rows of the global batch that follows `step` finished steps."""
    positions = batch_positions(settings.seed, step, settings.train.batch_size, len(examples))
    images = (read_image(examples, int(positions[row]), settings.data.channels)[0] for row in rows)
    draws = uniforms(settings.seed, step, rows, DRAWS)
    return np.stack([training_crop(*pair, settings.data) for pair in zip(images, draws, strict=True)])


@dataclass(frozen=True)
class _Pieces:
    examples: Examples
    settings: Settings
    steps: range
    pieces: list[range]

    def __len__(self) -> int:
        return len(self.steps) * len(self.pieces)

    def __getitem__(self, number: int) -> Batch | str:
        batch, piece = divmod(number, len(self.pieces))
        try:
            return load_rows(self.examples, self.settings, self.steps[batch], self.pieces[piece])
        except InputError as error:
            return str(error)  # as a value, because Grain adds its own account to an exception


def batches(
    examples: Examples, settings: Settings, steps: range, rows: range, workers: int
) -> Generator[Batch, None, None]:
    """The given rows of the given steps' batches. With no workers, this process does the decoding."""
    import grain

    pieces = [rows[start : start + _PIECE_ROWS] for start in range(0, len(rows), _PIECE_ROWS)]
    dataset = grain.MapDataset.source(_Pieces(examples, settings, steps, pieces)).to_iter_dataset(
        grain.ReadOptions(num_threads=2 if workers else 0, prefetch_buffer_size=2 if workers else 0)
    )
    if workers:
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
        dataset = dataset.mp_prefetch(options, worker_init_fn=_start_worker)
        resource_tracker.ensure_running()  # starting it later would clear the mask below
    # Workers inherit this thread's mask. A scheduler's SIGTERM and a terminal's Ctrl-C reach them too, even
    # while they start, and they must keep feeding the trainer until it has saved.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    stream = iter(dataset)
    try:
        # Grain cannot close a worker that is still starting, so each is heard from before the first batch.
        arrivals = itertools.chain(list(itertools.islice(stream, workers)), stream)
        for _ in steps:
            parts = [next(arrivals) for _ in pieces]
            if problems := [part for part in parts if isinstance(part, str)]:
                raise InputError(f"{problems[0]} Put a good image in its place, and run the same command again.")
            yield np.concatenate(parts)
    finally:
        stream.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(index: int, count: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
