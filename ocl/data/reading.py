"""Reading an example, and telling a damaged file from a file system that is having trouble."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ocl.config.settings import RETRY_SECONDS, DataSettings
from ocl.data.decode import decode
from ocl.data.examples import Example, Examples
from ocl.data.pixels import Picture, PixelFormat
from ocl.errors import DamagedError, InputError, MissingError, OclError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MISSING_SECONDS = 5.0
_MOST_WAITS = 3
_stayed_missing: set[str] = set()


class Damage(NamedTuple):
    path: str  # relative to the source
    reason: str


def fetch(examples: Examples, position: int, retry_seconds: float = RETRY_SECONDS) -> Example:
    """Raises `DamagedError` only for what is wrong with this one file. Any other error is tried again."""
    began, pause = time.monotonic(), 0.05
    while True:
        try:
            return examples[position]
        except MissingError:
            # Once a few have stayed away, files were deleted on purpose, and a wait for each would starve the run.
            name = examples.name(position)
            hopeless = name in _stayed_missing or len(_stayed_missing) >= _MOST_WAITS
            if hopeless or time.monotonic() - began >= min(retry_seconds, _MISSING_SECONDS):
                _stayed_missing.add(name)
                raise
        except OSError as error:
            if time.monotonic() - began >= retry_seconds:
                raise OclError(
                    f"Cannot read {examples.name(position)}, after trying for {retry_seconds:g} s: {error.strerror}. "
                    "If that file alone is at fault, delete it. Then run the same command again."
                ) from error
        time.sleep(pause)
        pause = min(2 * pause, 1.0)


@dataclass(frozen=True)
class Reader:
    pixels: PixelFormat
    retry_seconds: float = RETRY_SECONDS

    @classmethod
    def of(cls, data: DataSettings) -> "Reader":
        return cls(PixelFormat.of(data), data.retry_seconds)

    def read(self, examples: Examples, position: int) -> tuple[Picture, int] | Damage:
        """The whole picture and its label."""
        return self.read_with(lambda image: self.pixels.conform(decode(image)), examples, position)

    def read_with(
        self, decoder: Callable[[bytes | np.ndarray], Result], examples: Examples, position: int
    ) -> tuple[Result, int] | Damage:
        """What `decoder` makes of the file, and its label. Training, evaluation and embedding all read through this."""
        try:
            example = fetch(examples, position, self.retry_seconds)
            return decoder(example.image), example.label
        except DamagedError as error:
            return Damage(examples.path(position), str(error))


def first_usable(
    read: Callable[[int], Result | Damage], positions: Iterable[int], met: list[Damage], data: DataSettings
) -> Result:
    """The damaged files on the way are added to `met`."""
    for found in map(read, positions):
        if not isinstance(found, Damage):
            return found
        met.append(found)
    raise InputError(f"Hardly any image of {data.source} can be used. {': '.join(met[-1])}.")


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 64) -> Iterator[Result]:
    """`map`, with at most `ahead` results waiting. Decoders and reads release the interpreter's lock."""
    pool = ThreadPoolExecutor()
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
