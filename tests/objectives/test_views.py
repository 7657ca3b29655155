import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from ocl.config.recipes import load_settings
from ocl.objectives import OCL
from ocl.objectives.views import example_keys, split_views

SEEDS, STEPS = st.integers(0, 2**32 - 1), st.integers(0, 2**31 - 2)


def draw(seed, step, rows, patches, size):
    return np.asarray(split_views(example_keys(np.uint32(seed), step, np.array(rows)), patches, size))


@settings(max_examples=15)
@given(SEEDS, STEPS, st.sampled_from([(2, 1), (9, 3), (196, 68)]))
def test_views_are_disjoint_and_equal_in_size(seed, step, sizes):
    patches, size = sizes
    views = draw(seed, step, range(8), patches, size)
    assert views.shape == (8, 2, size)
    for a, b in views:
        assert len(set(a) | set(b)) == 2 * size
        assert set(a) | set(b) <= set(range(patches))


@given(SEEDS, STEPS)
def test_views_differ_by_image_step_and_seed(seed, step):
    batches = [draw(*when, range(8), 196, 68) for when in ((seed, step), (seed, step + 1), (seed ^ 1, step))]
    assert len({frozenset(a) for batch in batches for a, _ in batch}) == 24


@given(SEEDS, STEPS)
def test_a_row_gets_the_same_views_whoever_draws_them(seed, step):
    assert (draw(seed, step, range(8), 9, 3)[4:] == draw(seed, step, range(4, 12), 9, 3)[:4]).all()


def test_every_way_to_hide_and_split_is_equally_likely():
    views = np.sort(draw(0, 0, range(30_000), 5, 2)).reshape(-1, 4)
    _, counts = np.unique(views, axis=0, return_counts=True)
    assert len(counts) == 30  # 5! / (2! 2! 1!)
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("recipe", "tokens"), [("vit_b16", 69), ("vit_l16", 59), ("cifar10", 23)])
def test_views_have_the_published_lengths(recipe, tokens):
    assert OCL(load_settings(recipe, [])).view_patches + 1 == tokens
