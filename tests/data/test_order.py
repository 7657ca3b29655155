import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, kstest

from ocl.data.order import batch_positions, epoch_order, uniforms

SEEDS = st.integers(0, 2**32 - 2)


@given(SEEDS, st.integers(0, 10**6), st.integers(2, 40), st.integers(0, 300))
def test_an_epoch_has_each_example_at_most_once_and_drops_less_than_a_batch(seed, epoch, batch, more):
    examples = batch + more
    steps = range(epoch * (examples // batch), (epoch + 1) * (examples // batch))
    seen = np.concatenate([batch_positions(seed, step, batch, examples) for step in reversed(steps)])
    assert len(set(seen)) == len(seen) == examples - examples % batch
    assert set(seen) <= set(range(examples))


@given(SEEDS, st.integers(0, 1000))
def test_no_two_seeds_or_epochs_share_an_order(seed, epoch):
    assert len({tuple(epoch_order(seed + i, epoch + j, 30)) for i in (0, 1) for j in (0, 1)}) == 4


def test_every_order_is_equally_likely():
    _, counts = np.unique([epoch_order(7, epoch, 4) for epoch in range(4800)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 0.001


def test_a_batch_draws_on_the_whole_set():
    assert kstest(batch_positions(0, 0, 2048, 1_281_167) / 1_281_167, "uniform").pvalue > 0.001


@given(SEEDS, st.integers(0, 10**9), st.integers(0, 15))
def test_a_row_gets_the_same_numbers_whoever_draws_them(seed, step, first):
    whole = uniforms(seed, step, range(16), 5)
    assert (uniforms(seed, step, range(first, 16), 5) == whole[first:]).all()
    assert not set(whole.flat) & set(uniforms(seed, step + 1, range(16), 5).flat)
