"""The data order and the random numbers of a step, which depend only on the seed and the step.

Only the raw output of the bit generator is used. NumPy keeps that output the same in every version, which it does not
promise for methods such as `Generator.permutation`.
"""

import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

_ORDER, CROP, AUGMENT, _SUBSTITUTE = range(4)  # independent streams of random numbers
_SUBSTITUTES = 200


def _bits(seed: int, purpose: int, counter: int) -> np.random.PCG64:
    return np.random.PCG64([seed, purpose, counter])


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, examples: int) -> Int[np.ndarray, " examples"]:
    """Returns a uniformly random permutation, which is independent for each seed and epoch."""
    return np.argsort(_bits(seed, _ORDER, epoch).random_raw(examples), kind="stable")


def batch_positions(seed: int, step: int, batch_size: int, examples: int) -> Int[np.ndarray, " batch"]:
    """Returns the examples of the batch after `step` finished steps. An epoch drops its last partial batch."""
    epoch, batch = divmod(step, examples // batch_size)
    return epoch_order(seed, epoch, examples)[batch * batch_size : (batch + 1) * batch_size]


def uniforms(seed: int, step: int, rows: range, per_row: int, purpose: int = CROP) -> Float[np.ndarray, "rows per_row"]:
    """Returns numbers in [0, 1) for some rows of a step's global batch. A row gets the same numbers on any host."""
    bits = _bits(seed, purpose, step).advance(rows.start * per_row)
    return (bits.random_raw((len(rows), per_row)) >> 11) / 2**53


def candidates(seed: int, step: int, row: int, batch: Int[np.ndarray, " batch"], examples: int) -> Iterator[int]:
    """Yields a row's own example, and then the substitutes to try if that example is damaged.

    Substitutes that are already in the batch come last, because they would be false negatives.
    """
    yield int(batch[row])
    drawn = (uniforms(seed, step, range(row, row + 1), _SUBSTITUTES, _SUBSTITUTE)[0] * examples).astype(np.int64)
    yield from drawn[np.argsort(np.isin(drawn, batch), kind="stable")].tolist()
