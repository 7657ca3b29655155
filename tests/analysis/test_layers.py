"""`ocl analyze attention`, `subspaces` and `robustness`, beside timm's view of the same encoder."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from PIL import Image
from scipy import linalg

from ocl.analysis.attention import rollout
from tests.support.browser import open_offline
from tests.support.commands import here
from tests.support.images import CLASSES, tile
from tests.support.models import disturbed
from tests.support.numpy_ocl import MEAN, STD
from tests.support.planted import SHAPE, export, fresh_weights, idle_weights, save, values

pytestmark = pytest.mark.slow

PLACES = np.array(list(itertools.product(range(0, 16, 4), repeat=2)))
APART = np.linalg.norm(PLACES[:, None] - PLACES, axis=2)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """An encoder of three heads, its data, and the held-out pixels from 0 to 1, class by class."""
    root, shape = tmp_path_factory.mktemp("layers"), dataclasses.replace(SHAPE, heads=3, positions="sincos")
    for split, numbers in {"train": range(15), "val": range(20, 32)}.items():
        for name in CLASSES:
            save(root / "data" / split / name, [tile(name, number, (16, 16)) for number in numbers])
    pixels = np.stack([np.asarray(Image.open(path)) for path in sorted(root.glob("data/val/*/*"))]) / 255
    return export(root / "encoder", disturbed(fresh_weights(shape)), shape), root / "data", pixels


def in_timm(encoder, pixels):
    """By layer: the attention, the heads' outputs and the tokens. Then the last tokens after the norm."""
    import timm
    import torch

    model, kept = timm.create_model(f"local-dir:{encoder}", pretrained=True).eval(), ([], [], [])
    for block in model.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, given, made: kept[0].append(made))
        block.attn.proj.register_forward_hook(lambda _, given, made: kept[1].append(given[0]))
        block.register_forward_hook(lambda _, given, made: kept[2].append(made))
    with torch.no_grad():
        last = model.forward_features(torch.tensor((pixels - MEAN) / STD).float().permute(0, 3, 1, 2))
    return *(torch.stack(parts).numpy() for parts in kept), last.numpy()


def product_rollout(attention):
    return functools.reduce(np.matmul, (attention[::-1].mean(axis=2) + np.eye(17)) / 2)[:, 0, 1:]


def test_attention_distances_are_timms_and_those_of_planted_heads(world, tmp_path):
    encoder, data, pixels = world
    planted = idle_weights()  # its first block attends uniformly, and in its second each token finds itself
    planted["positions"] = np.eye(17, 24, dtype=np.float32)
    planted["blocks.1.qkv.kernel"] = np.tile(5 * np.eye(24, dtype=np.float32), 3)
    found = here(
        "analyze", "attention", encoder, export(tmp_path / "planted", planted), "--data", data, "--out", tmp_path
    )

    attention = in_timm(encoder, pixels)[0]
    among = attention[..., 1:, 1:]
    expected = {"distance_unscaled": (among * APART).sum(axis=4), "cls_share": attention[..., 1:, 0]}
    expected["distance"] = expected["distance_unscaled"] / among.sum(axis=4)
    for name, each in expected.items():
        np.testing.assert_allclose(values(found[name]), each.mean(axis=(1, 3)).ravel(), rtol=1e-4)
    np.testing.assert_allclose(rollout(list(attention)), product_rollout(attention), rtol=1e-4)
    assert [each["label"] for each in found["results"]] == ["encoder", "planted", "untrained"]
    assert values(found["results"][1]["distance"]) == pytest.approx([APART.mean(), 0], abs=1e-4)
    assert "at under half of that: 1 of 2." in open_offline(tmp_path / "attention.html")[0]


def test_angles_are_those_of_timms_tokens_and_knn_is_that_of_ocl_eval(world, tmp_path):
    encoder, data, pixels = world
    found = here("analyze", "subspaces", encoder, "--data", data, "--k", "1,3", "--out", tmp_path)

    angles = np.empty((2, 2))
    for layer, tokens in enumerate(in_timm(encoder, pixels)[2]):
        a, b = (linalg.svd(each.astype(float), full_matrices=False)[2].T for each in tokens[:, 1:].reshape(2, -1, 24))
        angles[layer] = [np.degrees(linalg.subspace_angles(a[:, :k], b[:, :k]).min()) for k in (1, 3)]
    np.testing.assert_allclose(values(found["angle"]), angles.ravel(), atol=0.02)
    np.testing.assert_allclose(values(found["angle_growth"]), angles[1] - angles[0], atol=0.04)
    assert found["knn_top1"] == pytest.approx(here("eval", encoder, "--data", data, "--pool", "mean")["top1"])
    assert open_offline(tmp_path / "subspaces.html")[1] == 5
    assert f"At k = 3, it is widest in layer {angles[:, 1].argmax() + 1}," in (tmp_path / "subspaces.html").read_text()


def test_robustness_is_what_timm_and_torchvision_give(world, tmp_path):
    import torch
    from torchvision.transforms.functional import gaussian_blur

    encoder, data, pixels = world
    found = here("analyze", "robustness", encoder, "--data", data, "--k", 2, "--out", tmp_path)

    def seen(images):
        _, heads, _, last = in_timm(encoder, images)
        size = np.abs(heads[:, :, 1:].mean(axis=2)).reshape(2, 2, 12, 3, 8)  # layer, class, image, head, feature
        mean = last[:, 1:].mean(axis=1)
        return mean / np.linalg.norm(mean, axis=1, keepdims=True), (size >= np.sort(size)[..., -2:-1]).mean(
            axis=2
        ) >= 0.6

    ranking = product_rollout(in_timm(encoder, pixels)[0])
    top_half = (ranking > np.median(ranking, axis=1, keepdims=True)).reshape(-1, 4, 4, 1).repeat(4, 1).repeat(4, 2)
    changed = {
        ("blur", "7/13.5"): gaussian_blur(torch.tensor(pixels).permute(0, 3, 1, 2), 7, 13.5)
        .permute(0, 2, 3, 1)
        .numpy(),
        ("guided", 50): np.where(top_half, MEAN, pixels),
    }
    clean, common = seen(pixels)
    assert values(found["common_features"]) == common.sum()
    for (perturbation, level), images in changed.items():
        (direction, still), at = seen(images), {"perturbation": perturbation, "level": level}
        alignment = (direction * clean).sum(axis=1).mean()
        assert values(found["alignment"], **at) == pytest.approx(alignment, abs=1e-5)
        assert values(found["retention"], **at) == pytest.approx(100 * (common & still).sum() / common.sum())
        right = values(found["perturbed_top1"], **at)[0] / 100
        parts = (values(found[f"alignment_when_{name}"], **at).sum() for name in ("right", "wrong"))
        assert np.dot([right, 1 - right], list(parts)) == pytest.approx(alignment, abs=1e-5)
    assert found["top1"] == pytest.approx(here("eval", encoder, "--data", data, "--protocol", "linear")["top1"])
    assert found["top1"] > values(found["perturbed_top1"], perturbation="random", level=90)
    assert "Guided occlusion" in open_offline(tmp_path / "robustness.html")[0]
