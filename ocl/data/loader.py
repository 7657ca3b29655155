"""A host's share of each training batch, through Grain."""

import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from ocl.config.settings import FINETUNE, Settings
from ocl.data import augment
from ocl.data.decode import decode
from ocl.data.examples import Examples
from ocl.data.order import AUGMENT, batch_positions, candidates, uniforms
from ocl.data.reading import Damage, Reader, first_usable
from ocl.data.reduced import is_reduced, reduced_crop
from ocl.data.transforms import DRAWS, Pixels, training_crop
from ocl.errors import OclError
from ocl.runs.stopping import SIGNALS

# Workers share out pieces of one batch. With whole batches, memory would grow as workers x batch.
_PIECE_ROWS = 128


class Rows(NamedTuple):
    images: Shaped[np.ndarray, "rows size size channels"]
    labels: Int[np.ndarray, " rows"]
    damaged: list[Damage]  # what was met, and replaced


def load_rows(examples: Examples, settings: Settings, step: int, rows: range) -> Rows:
    """Some rows of the global batch that follows `step` finished steps."""
    seed, reader = settings.seed, Reader.of(settings.data)
    positions = batch_positions(seed, step, settings.train.batch_size, len(examples))
    size, format = settings.input_size, reader.pixels
    damaged: list[Damage] = []
    images, labels = np.empty((len(rows), size, size, format.channels), format.dtype), np.empty(len(rows), np.int32)

    def crop(draws: Float[np.ndarray, " draws"], image: bytes | np.ndarray) -> Pixels:
        if is_reduced(settings):
            return reduced_crop(image, draws, settings, format)
        return training_crop(format.conform(decode(image)), draws, settings)

    for at, (row, draws) in enumerate(zip(rows, uniforms(seed, step, rows, DRAWS), strict=True)):
        read = functools.partial(reader.read_with, functools.partial(crop, draws), examples)
        images[at], labels[at] = first_usable(
            read, candidates(seed, step, row, positions, len(examples)), damaged, settings.data
        )
    if settings.objective.name == FINETUNE and (magnitude := settings.finetune.rand_augment):
        for at, draws in enumerate(uniforms(seed, step, rows, augment.DRAWS, AUGMENT)):
            images[at] = augment.rand_augment(images[at], draws, magnitude, format)
    return Rows(images, labels, damaged)


@dataclass(frozen=True)
class _Pieces:
    examples: Examples
    settings: Settings
    steps: range
    pieces: list[range]

    def __len__(self) -> int:
        return len(self.steps) * len(self.pieces)

    def __getitem__(self, number: int) -> Rows | OclError:
        batch, piece = divmod(number, len(self.pieces))
        try:
            return load_rows(self.examples, self.settings, self.steps[batch], self.pieces[piece])
        except OclError as error:
            return error  # as a value, because Grain adds its own account to an exception


def batches(
    examples: Examples, settings: Settings, steps: range, rows: range, workers: int
) -> Generator[Rows, None, None]:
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
            if problems := [part for part in parts if isinstance(part, OclError)]:
                raise problems[0]
            images, labels, damaged = zip(*parts, strict=True)
            yield Rows(np.concatenate(images), np.concatenate(labels), list(itertools.chain(*damaged)))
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
