"""The order of examples and the random numbers of a step, from the seed and the step alone.

Only the raw output of the bit generator is used: NumPy keeps that the same in every version, which it does
not promise for `Generator.permutation` and its like.
"""

import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

_ORDER, CROP, AUGMENT, _STAND_IN = range(4)
_STAND_INS = 200


def _bits(seed: int, purpose: int, counter: int) -> np.random.PCG64:
    return np.random.PCG64([seed, purpose, counter])


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, examples: int) -> Int[np.ndarray, " examples"]:
    """A uniformly random permutation, independent of every other seed's and epoch's."""
    return np.argsort(_bits(seed, _ORDER, epoch).random_raw(examples), kind="stable")


def batch_positions(seed: int, step: int, batch_size: int, examples: int) -> Int[np.ndarray, " batch"]:
    """The examples of the batch that follows `step` finished steps. An epoch drops its last partial batch."""
    epoch, batch = divmod(step, examples // batch_size)
    return epoch_order(seed, epoch, examples)[batch * batch_size : (batch + 1) * batch_size]


def uniforms(seed: int, step: int, rows: range, per_row: int, purpose: int = CROP) -> Float[np.ndarray, "rows per_row"]:
    """Numbers in [0, 1) for some rows of a step's global batch, whoever asks for them."""
    bits = _bits(seed, purpose, step).advance(rows.start * per_row)
    return (bits.random_raw((len(rows), per_row)) >> 11) / 2**53


def candidates(seed: int, step: int, row: int, batch: Int[np.ndarray, " batch"], examples: int) -> Iterator[int]:
    """A row's own example, then its stand-ins, which are drawn only if they are needed."""
    yield int(batch[row])
    yield from stand_ins(seed, step, row, batch, examples)


def stand_ins(seed: int, step: int, row: int, batch: Int[np.ndarray, " batch"], examples: int) -> list[int]:
    """The examples to try in place of a damaged row. Those in the batch come last: they would be false negatives."""
    drawn = (uniforms(seed, step, range(row, row + 1), _STAND_INS, _STAND_IN)[0] * examples).astype(np.int64)
    return drawn[np.argsort(np.isin(drawn, batch), kind="stable")].tolist()
