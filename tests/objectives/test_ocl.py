import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import ocl
from ocl.objectives.base import Context
from ocl.objectives.ocl import OCL
from tests.support import numpy_ocl
from tests.support.commands import shared
from tests.support.models import disturbed_weights, from_timm, pictures, relative_error, small_backbone, small_settings

KAPPAS = pytest.mark.parametrize("kappa", ["1/64", "64"])


def cls_loss_and_gradients(settings, backbone, weights, images, views):
    def loss(weights):
        cls = backbone.embed_views(weights, images, views)
        return OCL(settings).loss({}, {}, cls, Context()), cls

    (value, cls), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(weights)
    return cls, value, gradients


@KAPPAS
def test_one_step_matches_the_authors_model(kappa):
    reference = load_file(shared("reference/ocl_step.safetensors"))
    settings = small_settings("model.width=48", "data.image_size=32", f"objective.kappa={kappa}")
    backbone, case = small_backbone(settings), f"kappa_{kappa.replace('/', '_')}"

    def tensors(prefix):
        return from_timm({name.removeprefix(prefix): value for name, value in reference.items()}, backbone)

    cls, loss, gradients = cls_loss_and_gradients(
        settings, backbone, tensors("weights/"), reference["images"], reference["views"]
    )
    errors = {name: relative_error(gradients[name], value) for name, value in tensors(f"{case}/grad/").items()}
    errors |= {"cls": relative_error(cls, reference["cls"]), "loss": relative_error(loss, reference[f"{case}/loss"])}
    print("largest error", max(errors.values()))
    assert len(errors) == 2 + sum(name.startswith(f"{case}/grad/") for name in reference)
    assert max(errors.values()) < 1e-4, errors


@KAPPAS
def test_one_step_matches_numpy(kappa):
    settings = small_settings(f"objective.kappa={kappa}", "train.batch_size=4")
    backbone, rng = small_backbone(settings), np.random.default_rng(1)
    weights, images = disturbed_weights(backbone), pictures(4)
    views = np.array([rng.permutation(16)[:12].reshape(2, 6) for _ in images])
    cls, loss, gradients = cls_loss_and_gradients(settings, backbone, weights, images, views)

    def expected(name="cls_token", index=0, change=0.0):
        moved = weights[name].astype(np.float64)
        moved.flat[index] += change
        return numpy_ocl.cls_and_loss(weights | {name: moved}, images, views, backbone.config, settings.objective.kappa)

    assert relative_error(cls, expected()[0]) < 1e-4
    assert relative_error(loss, expected()[1]) < 1e-4
    for name, gradient in jax.device_get(gradients).items():
        for index in [np.abs(gradient).argmax(), *rng.integers(gradient.size, size=3)]:
            slope = (expected(name, index, 1e-5)[1] - expected(name, index, -1e-5)[1]) / 2e-5
            assert abs(gradient.flat[index] - slope) < 1e-4 * np.abs(gradient).max(), name


@pytest.mark.parametrize("kappa", [0, 1 / 64, 64])
def test_the_public_loss_matches_numpy(kappa):
    a, b = np.random.default_rng(0).normal(size=(2, 7, 5)) * [[[3]], [[0.1]]]
    assert ocl.tsp_loss(a, b, kappa=kappa, temperature=0.2) == pytest.approx(numpy_ocl.tsp_loss(a, b, kappa, 0.2), 1e-5)


def test_a_zero_vector_has_a_finite_gradient():
    a = np.eye(3, dtype=np.float32) * [[0], [1], [1]]
    assert np.isfinite(jax.grad(lambda a: ocl.tsp_loss(a, np.eye(3), kappa=1 / 64, temperature=0.07))(a)).all()


def test_the_loss_refuses_views_of_different_shapes():
    with pytest.raises(ValueError, match=r"\(4, 3\) and \(5, 3\)"):
        ocl.tsp_loss(np.ones((4, 3)), np.ones((5, 3)), kappa=1, temperature=1)


def test_contrast_size_is_the_mean_of_separate_small_batches():
    settings = small_settings("objective.contrast_size=4")
    cls = np.random.default_rng(0).normal(size=(8, 2, 5))
    separate = [numpy_ocl.tsp_loss(part[:, 0], part[:, 1], 1 / 64, 0.07) for part in (cls[:4], cls[4:])]
    assert OCL(settings).loss({}, {}, cls, Context()) == pytest.approx(np.mean(separate), 1e-5)
