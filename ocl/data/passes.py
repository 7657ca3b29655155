"""One pass over a split, in order and with the evaluation crop. Nothing is substituted."""

import itertools
from collections.abc import Iterator

import numpy as np

from ocl.data.examples import Examples
from ocl.data.loader import Rows
from ocl.data.reading import Damage, Reader, in_threads
from ocl.data.transforms import EvalCrop, Pixels

LEFT_OUT = -2  # the label of a row that pads the last batch, or whose file is damaged


def whole_images(
    examples: Examples, reader: Reader, crop: EvalCrop, batch_size: int, rows: range | None = None
) -> Iterator[Rows]:
    """Batches of one size, or the given `rows` of each. The next is decoded while the caller works on this one."""
    rows, starts = rows or range(batch_size), range(0, len(examples), batch_size)
    blank = np.zeros((crop.size, crop.size, reader.pixels.channels), reader.pixels.dtype)

    def read(position: int) -> tuple[Pixels, int, Damage | None]:
        found = reader.read(examples, position) if position < len(examples) else None
        if found is None or isinstance(found, Damage):
            return blank, LEFT_OUT, found
        return crop(found[0]), found[1], None

    stream = in_threads(read, (start + row for start in starts for row in rows), ahead=len(rows))
    for _ in starts:
        images, labels, damaged = zip(*itertools.islice(stream, len(rows)), strict=True)
        yield Rows(np.stack(images), np.array(labels, np.int32), list(filter(None, damaged)))
