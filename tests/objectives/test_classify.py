"""Fine-tuning and the full linear probe, beside timm and PyTorch."""

import jax
import numpy as np
import optax
import pytest
from scipy.stats import ks_2samp

from ocl.config.schedule import Schedule
from ocl.data import augment
from ocl.data.decoding.pixels import PixelFormat
from ocl.data.order import uniforms
from ocl.distributed.mesh import Devices
from ocl.objectives.classify import FineTuning, LinearProbe
from ocl.objectives.mixing import Mix, erase, smooth_targets
from ocl.train.state import initial_state
from ocl.train.step import compile_step
from tests.support.images import tile
from tests.support.models import (
    disturbed_weights,
    from_timm,
    pictures,
    relative_error,
    small_settings,
    timm_name,
)
from tests.support.numpy_ocl import MEAN, STD
from tests.support.steps import batch_of

pytestmark = pytest.mark.slow

IMAGES, LABELS, CLASSES = pictures(8), np.array([0, 1, 2, 3, 4, 0, 0, 2], np.int32), 5
PLAIN = [f"finetune.{name}=0" for name in ("drop_path", "mixup", "cutmix", "erase")]
RGB = PixelFormat("picture", tuple(MEAN), tuple(STD))


def objective_of(kind, *overrides):
    name = "objective.name=" + ("finetune" if kind is FineTuning else "linear")
    settings = small_settings(name, "train.steps=1000000", "train.warmup_fraction=0", *overrides)
    return kind(settings, 100, CLASSES)


def trained(objective, params, steps, devices=1):
    devices = Devices(jax.devices()[:devices])
    schedule, batch = (
        Schedule.of(objective.settings, 100),
        jax.tree.map(devices.shard, batch_of(IMAGES)._replace(labels=LABELS)),
    )
    state, step = initial_state(objective, schedule, devices, params), compile_step(objective, devices, schedule)
    for _ in range(steps):
        state, outputs = step(state, batch, np.uint32(0), devices.shard(np.zeros(devices.count, np.int32)))
    return jax.device_get((state, outputs))


def first_moments(state):
    return optax.tree.get(state.opt_state, "mu")


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def timm_model(torch, **options):
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(16, 4, num_classes=CLASSES, embed_dim=24, depth=2, num_heads=3, **options)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def as_ours(tensors, objective):
    tensors = {name.replace("fc_norm", "norm"): value.detach().numpy().copy() for name, value in tensors.items()}
    tensors["positions"] = tensors["pos_embed"]
    head = {"kernel": tensors["head.weight"].T, "bias": tensors["head.bias"]}
    return {"encoder": from_timm(tensors, objective.encoder), "head": head}


def torch_images(torch):
    return torch.tensor((IMAGES / 255 - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)


def test_rates_decay_and_one_step_are_timms(torch):
    from timm.loss import LabelSmoothingCrossEntropy
    from timm.optim import param_groups_layer_decay

    rates = "train.base_learning_rate=0.32", "train.weight_decay=0.5", "finetune.layer_decay=0.65"
    objective = objective_of(FineTuning, *PLAIN, *rates, "model.positions=learned")
    model = timm_model(torch, global_pool="avg")
    groups = param_groups_layer_decay(model, 0.5, model.no_weight_decay(), layer_decay=0.65)
    state, outputs = trained(objective, as_ours(model.state_dict(), objective), 1)

    named = {id(value): name.replace("fc_norm", "norm") for name, value in model.named_parameters()}
    theirs = {named[id(value)]: group for group in groups for value in group["params"]}
    for part, weights in state.params.items():
        for name in weights:
            group = theirs.pop("pos_embed" if name == "positions" else timm_name("head." * (part == "head") + name))
            assert objective.rate_scale(part, name) == pytest.approx(group["lr_scale"]), name
            assert 0.5 * objective.decays(part, name) == group["weight_decay"], name
    assert not theirs

    loss = LabelSmoothingCrossEntropy(0.1)(model(torch_images(torch)), torch.tensor(LABELS).long())
    loss.backward()
    gradients = as_ours({name: value.grad for name, value in model.named_parameters()}, objective)
    torch.optim.AdamW([group | {"lr": 0.01 * group["lr_scale"]} for group in groups]).step()
    assert outputs.loss == pytest.approx(loss.item(), 1e-5)
    errors = jax.tree.leaves(
        jax.tree.map(lambda mu, grad: relative_error(10 * mu, grad), first_moments(state), gradients)
    )
    print("largest error", max(errors))
    assert max(errors) < 1e-4
    for part, weights in as_ours(model.state_dict(), objective).items():
        for name, expected in weights.items():
            steady = np.abs(gradients[part][name]) > 1e-6  # Adam magnifies the rounding of the others
            assert relative_error(state.params[part][name][steady], expected[steady]) < 1e-4, name


def test_mixing_and_dropping_do_not_depend_on_the_devices():
    objective = objective_of(FineTuning, "finetune.drop_path=0.5", "finetune.erase=0.5")
    params = objective.init_params(disturbed_weights(objective.encoder))
    params["head"]["kernel"] *= 1e4
    (one, first), (four, second) = (trained(objective, params, 3, devices) for devices in (1, 4))
    assert first.loss == pytest.approx(second.loss, 1e-5)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, first_moments(one), first_moments(four)))) < 1e-4


@pytest.mark.parametrize("cuts", [False, True], ids=["mixup", "cutmix"])
@pytest.mark.parametrize("centre", [(8, 7), (0, 15), (14, 3)])
def test_mixed_images_and_targets_are_timms(torch, monkeypatch, cuts, centre):
    from timm.data import Mixup

    draws, share = iter(centre), 0.4
    monkeypatch.setattr(np.random, "beta", lambda *alphas: share)
    monkeypatch.setattr(np.random, "randint", lambda *limits, size=None: next(draws))
    peer = Mixup(0.0 if cuts else 0.8, 1.0 if cuts else 0.0, label_smoothing=0.1, num_classes=CLASSES)
    images, targets = peer(torch.tensor(IMAGES / 255).permute(0, 3, 1, 2), torch.tensor(LABELS).long())
    ours = Mix(cuts, share, np.array(centre)).apply(IMAGES / 255, smooth_targets(LABELS, CLASSES, 0.1))
    np.testing.assert_allclose(ours[0], images.permute(0, 2, 3, 1), atol=1e-6)
    np.testing.assert_allclose(ours[1], targets, atol=1e-6)


def test_mixes_erased_boxes_and_dropped_paths_are_drawn_as_in_timm(torch):
    import random

    from timm.data import Mixup
    from timm.data.random_erasing import RandomErasing

    random.seed(0)
    np.random.seed(0)
    keys = jax.random.split(jax.random.key(0), 3000)
    mixes, peer = jax.vmap(lambda key: Mix.draw(key, 32, 0.8, 1.0))(keys), Mixup(0.8, 1.0)
    shares, cuts = np.array([peer._params_per_batch() for _ in keys]).T
    assert abs(mixes.cuts.mean() - cuts.mean()) < 0.04
    assert ks_2samp(mixes.share[~mixes.cuts], shares[cuts == 0]).pvalue > 0.001

    ours = jax.vmap(lambda key: erase(np.zeros((32, 32, 1)), key, 0.25, 0, 1))(keys)[..., 0] != 0
    theirs = RandomErasing(0.25, mode="pixel", device="cpu")(torch.zeros(3000, 1, 32, 32))[:, 0].numpy() != 0
    for measure in (lambda box: box.sum(axis=(1, 2)), lambda box: box.any(axis=1).argmax(axis=1)):
        assert ks_2samp(measure(np.asarray(ours)), measure(theirs)).pvalue > 0.001

    gates = jax.vmap(objective_of(FineTuning, "finetune.drop_path=0.2").drop_path_mask)(keys)
    chances = [getattr(block.drop_path1, "drop_prob", 0) for block in timm_model(torch, drop_path_rate=0.2).blocks]
    np.testing.assert_allclose((gates == 0).mean(axis=(0, 2)), chances, atol=0.02)
    np.testing.assert_allclose(gates.mean(axis=0), 1, atol=0.03)


OPERATIONS = {
    "rotate": "Rotate", "shear_x": "ShearX", "shear_y": "ShearY", "shift_x": "TranslateXRel",
    "shift_y": "TranslateYRel", "auto_contrast": "AutoContrast", "equalise": "Equalize", "invert": "Invert",
    "posterise": "PosterizeIncreasing", "solarise": "SolarizeIncreasing", "lift": "SolarizeAdd",
    "saturation": "ColorIncreasing", "contrast": "ContrastIncreasing", "brightness": "BrightnessIncreasing",
    "sharpness": "SharpnessIncreasing",
}  # fmt: skip


@pytest.mark.parametrize("sign", [1, -1])
def test_each_operation_of_rand_augment_is_timms(monkeypatch, sign):
    from PIL import Image
    from timm.data import auto_augment

    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: sign * value)
    options = {"img_mean": tuple(round(255 * mean) for mean in MEAN), "interpolation": Image.Resampling.BICUBIC}
    image = tile("flower", 3, (40, 40))
    assert set(OPERATIONS) == {*augment.GEOMETRY, *augment.COLOUR}
    assert set(OPERATIONS.values()) == set(auto_augment._RAND_INCREASING_TRANSFORMS)
    for ours, theirs in OPERATIONS.items():
        expected = np.asarray(auto_augment.AugmentOp(theirs, 1.0, 9, options)(image), float)
        assert np.abs(augment.apply(ours, np.asarray(image), 0.9 * sign, RGB) - expected).mean() < 0.1, ours


@pytest.mark.parametrize(("kind", "channels"), [("picture", 1), ("picture", 3), ("bands", 1), ("bands", 13)])
def test_each_operation_takes_every_strength_and_kind_of_image(kind, channels):
    format = PixelFormat(kind, (0.5,) * channels, (1.0,) * channels)
    pixels = np.random.default_rng(0).integers(256, size=(6, 6, channels)).astype(format.dtype)[:, ::-1]
    for name in [*augment.GEOMETRY, *(augment.COLOUR if kind == "picture" else augment.RADIOMETRY)]:
        for strength in (-1.0, 0.0, 1.0):
            result = augment.apply(name, pixels, strength, format)
            assert (result.shape, result.dtype) == (pixels.shape, pixels.dtype), name


def test_rand_augment_keeps_the_precision_and_the_order_of_bands():
    format = PixelFormat("bands", (500.0, 1000.0, 2000.0, 3000.0), (1.0,) * 4)
    bands = (np.random.default_rng(0).uniform(0.95, 1.05, (16, 16, 4)) * format.mean).astype(np.float32)
    results = [augment.rand_augment(bands, draws, 9, format) for draws in uniforms(0, 0, range(100), augment.DRAWS)]
    assert 60 < sum((result != bands).any() for result in results) < 90
    assert all((np.diff(result.mean(axis=(0, 1))) > 0).all() and len(np.unique(result)) > 256 for result in results)


def test_the_full_probe_is_batch_norm_and_lars_on_a_frozen_encoder(torch):
    objective = objective_of(
        LinearProbe,
        "finetune.pool=cls",
        "train.base_learning_rate=320",
        "train.weight_decay=0",
        "model.positions=learned",
    )
    model = timm_model(torch)
    start = objective.init_params() | as_ours(model.state_dict(), objective)
    state, _ = trained(objective, start, 3, devices=4)

    features = model.forward_head(model.forward_features(torch_images(torch)), pre_logits=True).detach()
    head = torch.nn.Sequential(torch.nn.BatchNorm1d(24, eps=1e-6, momentum=None, affine=False), model.head)
    optimiser = torch.optim.SGD(head.parameters(), lr=10, momentum=0.9)
    for _ in range(3):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(head(features), torch.tensor(LABELS).long()).backward()
        model.head.weight.grad *= 0.001 * model.head.weight.detach().norm() / model.head.weight.grad.norm()
        optimiser.step()
    expected = as_ours(model.state_dict(), objective)
    np.testing.assert_equal(state.params["encoder"], start["encoder"])
    assert sorted(np.shape(leaf) for leaf in jax.tree.leaves(state.opt_state)) == [
        (),
        (5,),
        (24, 5),
    ]  # the head's alone
    assert max(jax.tree.leaves(jax.tree.map(relative_error, state.params["head"], expected["head"]))) < 1e-4
    assert relative_error(state.state["batch_norm"]["variance"], head[0].running_var.numpy()) < 1e-4
    assert objective.predict(state.params, state.state, IMAGES).tolist() == head.eval()(features).argmax(1).tolist()
