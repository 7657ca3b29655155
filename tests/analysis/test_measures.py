"""Each measure on arrays with a known answer."""

import itertools

import jax
import numpy as np
import pytest
from scipy import linalg, stats
from threadpoolctl import threadpool_limits

from ocl.analysis import bootstrap
from ocl.analysis.angles import Subspaces, smallest_angles
from ocl.analysis.attention import distances, patch_distances
from ocl.analysis.pairs import Masking, side_by_side
from ocl.analysis.perturb import occluded
from ocl.analysis.positional import SignCounts, invariance, principal_components, projection, scores_of, synthetic_image
from ocl.analysis.robustness import common_counts, ranks_of
from ocl.analysis.views import matched
from ocl.model.config import ViTConfig
from ocl.objectives.views import example_keys


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


def test_an_interval_is_scipys_and_skips_what_is_unknown():
    values = np.random.default_rng(0).exponential(size=200)
    found = bootstrap.mean(np.stack([values, np.where(np.arange(200) < 50, values, np.nan)], axis=1))
    for column, known in enumerate([values, values[:50]]):
        low, high = stats.bootstrap([known], np.mean, method="percentile", random_state=1).confidence_interval
        assert (found.value[column], found.images[column]) == (pytest.approx(known.mean()), len(known))
        assert (found.low[column], found.high[column]) == pytest.approx((low, high), abs=0.05 * (high - low))


def class_subspaces(basis, rng, noise=0.0, k=3):
    tokens = rng.standard_normal((10, 50, 3)) * [9, 6, 3] @ basis.T + noise * rng.standard_normal((10, 50, len(basis)))
    return tokens, Subspaces.of(tokens.swapaxes(1, 2) @ tokens, k, int(rng.integers(99)))


def planted_bases(degrees, rng):
    axes, angles = stats.ortho_group.rvs(100, random_state=rng), np.radians(degrees)
    return axes[:, :3], axes[:, :3] * np.cos(angles) + axes[:, 3:6] * np.sin(angles)


@pytest.mark.parametrize("degrees", [(40, 12, 70), (90, 90, 90), (5, 0, 60)])
def test_the_smallest_of_some_planted_angles_is_found(degrees):
    rng = np.random.default_rng(0)
    sets = [class_subspaces(basis, rng)[1] for basis in planted_bases(degrees, rng)]
    np.testing.assert_allclose(smallest_angles(sets, sets, np.array([[0], [1]]), [3]), min(degrees), atol=0.05)


def test_noisy_angles_are_scipys_and_their_intervals_are_as_wide_as_their_luck():
    rng, found = np.random.default_rng(0), []
    bases = planted_bases((40, 25, 70), rng)
    for _ in range(20):
        tokens, sets = zip(*(class_subspaces(basis, rng, noise=1.0) for basis in bases), strict=True)
        found.append(bootstrap.around(smallest_angles(sets, sets, np.array([[0], [1]]), [1, 3])[..., 0], 20, (0, 90)))
    a, b = (linalg.svd(each.reshape(-1, 100), full_matrices=False)[2].T for each in tokens)
    expected = [np.degrees(linalg.subspace_angles(a[:, :k], b[:, :k]).min()) for k in (1, 3)]
    np.testing.assert_allclose(found[-1].value, expected, atol=0.01)
    claimed = np.mean([(each.high - each.low) / 3.92 for each in found], axis=0)
    np.testing.assert_allclose(claimed, np.std([each.value for each in found], axis=0, ddof=1), rtol=0.4)


def test_uniform_attention_reaches_116_pixels_and_identity_none():
    attention = np.stack([np.full((197, 197), 1 / 197), np.eye(197)])[None]
    found = distances(attention, patch_distances(14, 16))
    assert found["distance"][0].tolist() == [pytest.approx(116.5, abs=0.1), 0]
    assert found["distance_unscaled"][0].tolist() == [pytest.approx(115.9, abs=0.1), 0]


def test_the_shuffled_distance_is_the_mean_over_every_order():
    attention, apart = np.random.default_rng(0).dirichlet(np.ones(5), (1, 1, 5)), patch_distances(2, 16)
    orders = [[0, *order] for order in itertools.permutations(range(1, 5))]
    shuffled = np.concatenate([attention[:, :, order][..., order] for order in orders])
    np.testing.assert_allclose(
        distances(attention, apart)["distance_if_shuffled"], distances(shuffled, apart)["distance"].mean(), 1e-5
    )


def test_occlusion_hides_the_highest_ranked_patches():
    ranking = np.array([[0.1, 0.9, 0.5, 0.2]])
    hidden = occluded(np.ones((1, 4, 4, 1), np.float32), ranking, 50, [0.25])[0, ..., 0]
    assert hidden.tolist() == [[1, 1, 0.25, 0.25]] * 2 + [[0.25, 0.25, 1, 1]] * 2


def test_a_feature_is_retained_if_three_of_five_images_still_select_it():
    clean = [[9, -8, 0, 0]] * 3 + [[0, 0, 9, 8]] * 2  # features 0 and 1 are common
    changed = [[-9, 0, 8, 0]] * 3 + [[0, 9, 8, 0]] * 2  # 0 and 2 are
    ranks = np.stack([ranks_of(np.array(each, float)[:, None, None]) for each in (clean, changed)], axis=1)
    assert common_counts(ranks, 2, np.array([[1.0] * 5, [0, 0, 0, 2, 3]])).tolist() == [[2, 1], [2, 1]]
    assert common_counts(ranks, 1, np.array([[1.0] * 5, [0, 0, 0, 2, 3]])).tolist() == [[1, 1], [1, 0]]


def test_soap_takes_out_a_planted_position_and_keeps_the_content():
    rng = np.random.default_rng(0)
    axes, place = stats.ortho_group.rvs(12, random_state=rng), np.tile([-1.0, 1.0], 8)

    def tokens():  # the third direction follows the place, and the last has only rounding in it
        parts = rng.standard_normal((400, 16, 12)) * np.arange(12.0, 0, -1) ** 2
        parts[..., 2], parts[..., 11] = 100 * place + rng.standard_normal((400, 16)), 0
        return (parts @ axes.T + 5).astype(np.float32)

    real = tokens()
    components = principal_components(np.array_split(real, 7))
    np.testing.assert_allclose(
        components.variances[:11], np.linalg.eigvalsh(np.cov(real.reshape(-1, 12).T))[:0:-1], 1e-3
    )
    scores, count = scores_of(SignCounts(components, [real]), SignCounts(components, [tokens()]))
    assert (scores.value.argmax(), count.value) == (2, 1)
    np.testing.assert_allclose(np.sort(scores.value), [0.5**0.5] * 11 + [1], atol=0.005)
    kept = np.linalg.norm(projection(components.vectors, scores.value, 1) @ axes, axis=0)
    assert kept[2] < 0.1
    assert np.delete(kept, 2).min() > 0.99
    np.testing.assert_allclose(projection(components.vectors, scores.value, 0), np.eye(12), atol=1e-4)


def test_a_component_that_disagrees_on_noise_scores_nothing():
    p, q = np.array([[1.0, 0.5, 1.0, 0.8]]), np.array([[1.0, 0.5, 0.0, 0.6]])
    assert invariance(p, q) == pytest.approx([1, 0.70711, 0, 2 * 0.56 / (0.68**0.5 + 0.52**0.5)], abs=1e-5)


class Only:
    """Random numbers that give all the weight to one of the three fields."""

    def __init__(self, field):
        self.standard_normal, self.dirichlet = np.random.default_rng(0).standard_normal, lambda _: np.eye(3)[field]


def test_the_synthetic_fields_are_white_pink_and_linear():
    white, pink, gradient = (synthetic_image(64, 60, Only(field)) for field in range(3))
    amplitudes = [
        np.sqrt((np.abs(np.fft.fft2(each, axes=(0, 1))) ** 2).mean(axis=2))[0, 1:32] for each in (white, pink)
    ]
    assert [np.polyfit(np.log(np.arange(1, 32)), np.log(each), 1)[0] for each in amplitudes] == pytest.approx(
        [0, -1], abs=0.06
    )
    np.testing.assert_allclose(pink.std(axis=(0, 1)), 1)
    assert max(np.abs(np.diff(gradient, 2, axis)).max() for axis in (0, 1)) < 1e-12 < gradient.std(axis=(0, 1)).min()


def test_views_that_cannot_be_told_apart_match_by_chance():
    units = np.eye(3)[[0, 1, 1, 2]]
    assert matched(units, units).tolist() == [1, 0.5, 0.5, 1]
    assert matched(units, units[::-1]).tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize(("grid", "ratio", "length"), [(4, 0.5, 4), (5, 0, 10)])
def test_one_view_lies_on_each_of_two_objects(grid, ratio, length):
    shape, labels = ViTConfig(2 * grid, 2, 1, 8, 1, 1), np.array([0, 0, 1, 1, 1])
    doubles, _ = side_by_side(np.broadcast_to(labels[:, None, None, None], (5, 2 * grid, 2 * grid, 1)), labels, shape)
    views = np.asarray(jax.jit(lambda: Masking(ratio).of_two_objects(example_keys(0, 0, np.arange(2)), shape))())
    shown = np.take_along_axis(doubles[:, ::2, ::2].reshape(2, 1, -1), views, axis=2)
    assert shown[:, 2:].tolist() == [[[0] * length, [1] * length]] * 2
    assert all(len(set(pair.ravel())) == 2 * length for pair in views.reshape(4, 2, length))
