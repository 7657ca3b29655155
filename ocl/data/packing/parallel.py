"""Reads and decodes a stream's images on every core, and returns the results in order.

Much of an image's time is spent in Python, so threads would wait for the interpreter's lock. There is a worker process
for each core but one. The calling process consumes the results, and decodes too whenever the workers are busy.
"""

import collections
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Generic, Self

from ocl.data.examples import Examples
from ocl.data.packing.stream import ImageRef, RawImage
from ocl.data.packing.worker import BACKLOG, SPAWN, Worker
from ocl.data.reading import Damage, Result, try_read
from ocl.data.workers import starting_workers, usable_cores

Chunk = Sequence[RawImage | ImageRef]

# Images travel in chunks, because a message costs as much as decoding a tiny image.
_CHUNK_BYTES, _CHUNK_IMAGES = 2**20, 256
_MAX_CHUNK_BYTES = 2**23  # a chunk stops early at this size, if its files are much larger than the files before it
_CHUNKS_PER_CORE = 6


class ParallelMap(Generic[Result]):
    """Applies `work` to images, in workers that live as long as the `with` block. `work` must be picklable."""

    def __init__(self, work: Callable[[RawImage], Result], splits: Mapping[str, Examples]) -> None:
        self._function, self._cores = functools.partial(_work_on_chunk, work, splits), usable_cores()
        self._workers: list[Worker] = []
        self._mean_bytes = _CHUNK_BYTES  # the mean size of the files that were read last
        if self._cores > 1:
            # Only one worker at a time decodes a very large image. With the caller, that makes two at once.
            # Creating the lock also starts the resource tracker, which would later clear the workers' signal mask.
            self._large_image_lock, self._pickled = SPAWN.Lock(), pickle.dumps(self._function)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._kill()
        for worker in self._workers:
            # A worker that is stuck in a read may outlive SIGKILL, and must not hold up an exception.
            worker.close(wait=error_type is None)

    def __call__(self, images: Iterable[RawImage | ImageRef]) -> Iterator[tuple[Result, int]]:
        """Yields each image's result and its `progress`, in order. A few chunks for each core are in memory."""
        queue: collections.deque[tuple[Chunk, Future[tuple[list[Result], int]]]] = collections.deque()
        for chunk in self._chunks(images):
            if (future := self.offer(chunk)) is None:
                future = Future()
                future.set_result(self._function(chunk))
            queue.append((chunk, future))
            while queue and (queue[0][1].done() or len(queue) >= _CHUNKS_PER_CORE * self._cores):
                yield from self._results(*queue.popleft())
        while queue:
            yield from self._results(*queue.popleft())

    def offer(self, chunk: Chunk) -> Future[tuple[list[Result], int]] | None:
        """Gives a chunk to the least busy worker. If none has room, starts another if it can, and returns None."""
        worker = min(self._workers, key=Worker.backlog, default=None)
        if worker and worker.backlog() < BACKLOG:
            return worker.submit(chunk)
        if len(self._workers) < self._cores - 1:
            with starting_workers():
                self._workers.append(Worker(self._pickled, self._large_image_lock, on_death=self._kill))
        return None

    def _kill(self) -> None:
        """Kills every worker. This also runs when one worker dies, because it may have held the shared lock."""
        for worker in self._workers:
            worker.process.kill()

    def _chunks(self, images: Iterable[RawImage | ImageRef]) -> Iterator[Chunk]:
        chunk, size = [], 0
        for image in images:
            chunk.append(image)
            size += image.size if isinstance(image, RawImage) else self._mean_bytes
            if size >= _CHUNK_BYTES or len(chunk) == _CHUNK_IMAGES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def _results(self, chunk: Chunk, future: Future[tuple[list[Result], int]]) -> Iterator[tuple[Result, int]]:
        """Yields a chunk's results. If the chunk stopped early, this process does the rest of it."""
        results, size = future.result()
        while True:
            self._mean_bytes = size // len(results)
            yield from zip(results, (image.progress for image in chunk), strict=False)
            if not (chunk := chunk[len(results) :]):
                return
            results, size = self._function(chunk)


def _work_on_chunk(
    work: Callable[[RawImage], Result], splits: Mapping[str, Examples], chunk: Chunk
) -> tuple[list[Result], int]:
    """Returns the results, which may be fewer than the chunk's images, and the bytes that were read for them."""
    results, size = [], 0
    for image in chunk:
        raw = image if isinstance(image, RawImage) else _read(splits[image.split], image.position)
        results.append(work(raw))
        size += raw.size
        if size >= _MAX_CHUNK_BYTES:
            break
    return results, size


def _read(examples: Examples, position: int) -> RawImage:
    found = try_read(lambda example: RawImage(examples.path(position), *example), examples, position)
    return RawImage(found.path, b"", examples.label(position), found.reason) if isinstance(found, Damage) else found
