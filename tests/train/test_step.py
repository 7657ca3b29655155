import functools
import re

import jax
import numpy as np
import pytest

from ocl.config.schedule import Schedule
from ocl.errors import InputError
from ocl.objectives.base import Batch
from ocl.objectives.ocl import OccludedContrast
from ocl.train.mesh import Devices, peak_tflops
from ocl.train.step import TrainState, batch_loss, make_step
from tests.support.models import disturbed_weights, pictures, relative_error, small_backbone, small_settings

SEED = np.uint32(3)


class Case:
    def __init__(self, devices, *overrides):
        self.settings = small_settings(*overrides)
        self.devices = Devices(jax.devices()[:devices])
        self.objective = OccludedContrast(self.settings, small_backbone(self.settings))
        self.params = {"encoder": disturbed_weights(self.objective.backbone)}
        size, loss = self.settings.train.batch_size, functools.partial(batch_loss, self.objective, self.devices)
        self.batch = Batch(self.devices.shard(pictures(size)), self.devices.shard(np.zeros(size, np.int32)))
        self._gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))
        self.step = make_step(self.objective, self.devices, Schedule.of(self.settings, 100))
        self.votes = self.devices.shard(np.zeros(devices, bool))

    def loss_and_gradients(self, params, step=0):
        (loss, _), gradients = jax.device_get(self._gradients(self.devices.replicate(params), self.batch, SEED, step))
        return loss, gradients["encoder"]

    def state(self):
        return self.devices.replicate(TrainState.fresh(self.params))


@pytest.mark.parametrize("contrast_size", ["none", 2, 8])
def test_one_and_four_devices_give_the_same_loss_and_gradients(contrast_size):
    cases = [Case(count, "train.batch_size=16", f"objective.contrast_size={contrast_size}") for count in (1, 4)]
    (loss, gradients), (sharded_loss, sharded) = (case.loss_and_gradients(case.params, step=5) for case in cases)
    errors = [
        relative_error(sharded_loss, loss),
        *(relative_error(sharded[name], gradients[name]) for name in gradients),
    ]
    print("largest error", max(errors))
    assert len(cases[1].batch.images.sharding.device_set) == 4
    assert max(errors) < 1e-5


@pytest.mark.parametrize("clip_norm", ["none", 0.01])
def test_updates_are_adamw_with_warm_up_and_cosine_decay(clip_norm):
    options = "train.steps=5", "train.warmup_fraction=0.4", "train.base_learning_rate=0.32", "train.weight_decay=0.5"
    case = Case(1, *options, f"train.clip_norm={clip_norm}")
    state = case.state()
    mu, nu = (dict.fromkeys(case.params["encoder"], 0.0) for _ in range(2))
    for step, rate in enumerate([0, 0.005, 0.01, 0.0075, 0.0025]):
        before = jax.tree.map(np.array, state.params)
        loss, gradients = case.loss_and_gradients(before, step)
        norm = np.sqrt(sum((gradient.astype(float) ** 2).sum() for gradient in gradients.values()))
        state, outputs = case.step(state, case.batch, SEED, case.votes)
        assert np.array(outputs[:3]) == pytest.approx(np.array([loss, norm, rate]), 1e-5)
        for name, weight in before["encoder"].items():
            gradient = gradients[name] * (1 if clip_norm == "none" else clip_norm / norm)
            mu[name], nu[name] = 0.9 * mu[name] + 0.1 * gradient, 0.95 * nu[name] + 0.05 * gradient**2
            adam = mu[name] / (1 - 0.9 ** (step + 1)) / (np.sqrt(nu[name] / (1 - 0.95 ** (step + 1))) + 1e-8)
            decay = 0.5 * weight * (name.endswith("kernel") or name == "cls_token")
            assert relative_error(state.mu["encoder"][name], mu[name]) < 1e-4, name
            if not name.endswith("qkv.bias"):  # the keys' bias has no gradient, and Adam magnifies its rounding
                np.testing.assert_allclose(state.params["encoder"][name], weight - rate * (adam + decay), atol=2e-5)


def test_the_step_consumes_its_state_and_moves_no_images_between_devices():
    case = Case(4)
    state = case.state()
    compiled = case.step.lower(state, case.batch, SEED, case.votes).compile()
    moved = [line for line in compiled.as_text().splitlines() if re.search(r" (all-\w+|collective-\w+)\(", line)]
    assert any("all-reduce" in line for line in moved)
    assert not any(re.search(r"u8\[|\[\d+,7,24\]", line) for line in moved)

    _, outputs = compiled(state, case.batch, SEED, case.devices.shard(np.array([False, False, True, False])))
    assert outputs.stop
    assert all(array.is_deleted() for array in jax.tree.leaves(state))


def test_the_cpu_gets_float32_and_plain_attention():
    devices = Devices()
    assert (devices.choose_dtype(small_settings()), devices.choose_attention(small_settings())) == ("float32", "xla")
    with pytest.raises(InputError, match="NVIDIA GPU"):
        devices.choose_attention(small_settings("model.attention=cudnn"))


@pytest.mark.parametrize(
    ("kind", "peak"),
    [("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA L40S", 362),
     ("TPU v5 lite", 197), ("NVIDIA RTX A1000", None), ("cpu", None)],
)  # fmt: skip
def test_peaks_are_matched_by_whole_words(kind, peak):
    assert peak_tflops(kind) == peak
