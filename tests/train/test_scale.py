"""What the compiled step holds and sends, as the batch and the devices grow."""

import functools

import jax
import numpy as np
import pytest

from benchmarks.collectives import traffic
from ocl.model.memory import settings_that_fit, step_memory
from ocl.objectives.views import example_keys
from ocl.train.mesh import Devices
from tests.support.models import pictures, small_settings
from tests.support.steps import Case

pytestmark = pytest.mark.slow


def scratch(*overrides):
    return Case(1, *overrides).step.memory_analysis().temp_size_in_bytes


def test_at_a_fixed_microbatch_memory_grows_by_little_more_than_the_images_and_embeddings():
    small, large = (scratch(f"train.batch_size={batch}", "train.microbatch_size=4") for batch in (128, 1024))
    example = 16 * 16 * 3 + 2 * (2 * 24 * 4)  # its image, and two embeddings with their gradients
    assert large - small < 1.6 * (1024 - 128) * example < 1024 * 1024 * 4 / 2  # half of a batch x batch matrix


def test_the_estimate_is_near_the_compiled_step():
    sizes = "model.depth=3", "model.width=48", "data.image_size=32", "train.batch_size=128"
    assert step_memory(small_settings(*sizes), 1).activations == pytest.approx(scratch(*sizes), rel=0.3)


def test_a_rematerialised_block_leaves_only_its_input_for_the_backward_pass():
    def kept(depth, remat):
        case = Case(1, f"model.depth={depth}", f"train.remat={remat}", "train.batch_size=7")
        forward = functools.partial(case.objective.forward, images=pictures(7), keys=example_keys(0, 0, np.arange(7)))
        residuals = jax.tree.leaves(jax.eval_shape(lambda params: jax.vjp(forward, params)[1], case.params))
        return sum(array.size for array in residuals if array.shape and array.shape[0] % 7 == 0)

    tokens = 7 * 2 * 7 * 24
    assert kept(3, True) - kept(2, True) == tokens < (kept(3, False) - kept(2, False)) / 10


@pytest.mark.parametrize("sharded", [False, True])
def test_only_gradients_embeddings_and_sharded_weights_pass_between_devices(sharded):
    case = Case(4, "train.batch_size=28", f"train.shard_weights={sharded}", "model.depth=1", "train.microbatch_size=5")
    sizes = [weight.size for weight in jax.tree.leaves(case.params)]
    sent = traffic(case.step.as_text(), case.settings, 4, sizes)
    assert set(sent) == {"gradients", "embeddings", "scalars", *["weights"] * sharded}
    assert sent["embeddings"] == 2 * 28 * 2 * 24 * 4 * 3 / 4  # there and back
    assert sent["gradients"] + sent.get("weights", 0) == 2 * 4 * sum(sizes) * 3 / 4  # once a step
    state, _ = case.step(case.state(), case.batch, np.uint32(0), case.votes)
    held = sum(leaf.addressable_shards[0].data.size for leaf in jax.tree.leaves(state[1:])) / (3 * sum(sizes))
    assert held == pytest.approx(0.28 if sharded else 1, abs=0.02)


def test_images_that_pass_between_devices_would_be_noticed():
    devices, settings = Devices(), small_settings()
    reverse = jax.jit(lambda images: images[::-1], in_shardings=devices.by_row, out_shardings=devices.by_row)
    (name,) = traffic(reverse.lower(np.zeros((8, 16, 16, 3), np.uint8)).compile().as_text(), settings, 4, [24])
    assert name.startswith("other")


def test_advice_takes_the_cheapest_settings_that_fit():
    settings = small_settings("model.width=1020", "model.depth=24", "data.image_size=64", "train.batch_size=1024")
    needed = step_memory(settings, 4).total
    assert settings_that_fit(settings, 4, 2 * needed) == {}
    assert settings_that_fit(settings, 4, needed // 2) == {"train.microbatch_size": 64}
    tight = settings_that_fit(settings, 4, 6 * 2**30)
    assert tight["train.shard_weights"] and tight["train.remat"]
    assert settings_that_fit(settings, 4, 2**30) is None
