"""`ocl analyze soap`, and its projection in `embed`, `eval` and PyTorch."""

import logging
import shutil

import numpy as np
import pytest
import safetensors.numpy

import ocl
from ocl.errors import InputError
from tests.support.browser import open_offline
from tests.support.commands import TINY, here
from tests.support.planted import export, idle_weights, save, values

pytestmark = pytest.mark.slow

POSITION = np.eye(24, dtype=np.float32)[0] - np.eye(24, dtype=np.float32)[1]
CONTENT = np.roll(POSITION, 2)


def test_a_planted_position_is_found_and_removed_while_the_content_stays(tmp_path):
    """A token is its patch's brightness, beside a much larger sign of its half. A bright patch is of class 1."""
    rng, weights = np.random.default_rng(0), idle_weights()
    weights["positions"][1:] = 20 * np.tile([-1, -1, 1, 1], 4)[:, None] * POSITION
    weights["patch_embed.kernel"][:] = CONTENT / 48
    for split, count in (("train", 80), ("val", 8)):
        masks = (rng.random((count, 4, 4)) < 0.5).repeat(4, 1).repeat(4, 2)
        save(tmp_path / "data" / split / "masks", np.where((split == "val") & (np.arange(16) == 0), 7, masks))
        save(tmp_path / "data" / split / "images", 160 * masks[..., None] + rng.integers(20, 60, (count, 16, 16, 3)))
    encoder = export(tmp_path / "encoder", weights)
    found = here("analyze", "soap", encoder, "--data", tmp_path / "data", "--out", tmp_path / "out")

    assert found["scores"] == pytest.approx([1] + [0.707] * 23, abs=0.02)
    assert (found["positional_components"], found["removed"], found["miou"]) == (1, 1, 100)
    assert found["unscored_classes"] == [7]
    matrix = safetensors.numpy.load_file(found["projection"])["weight"]
    assert np.linalg.norm(matrix @ POSITION) < 0.01 < 1.41 < np.linalg.norm(matrix @ CONTENT)
    positional, random = values(found["position_share_change"], removed=1)
    assert positional < -99 < -1 < random
    assert values(found["miou_change"], removed=1).tolist() == [0, 0]
    assert "encoder: 1 component of 24 scores above 0.75" in open_offline(tmp_path / "out/soap.html")[0]


@pytest.fixture(scope="module")
def fitted(finished, tmp_path_factory):
    root = tmp_path_factory.mktemp("soap")
    run = shutil.copytree(finished, root / "run")
    return run, here("analyze", "soap", run, "--data", "digits", "--remove", 3, "--out", root)


def test_the_saved_projection_is_the_one_that_was_measured(fitted, tmp_path):
    run, found = fitted
    for name, options in {"plain": [], "projected": ["--soap", found["projection"]]}.items():
        here("embed", run, "--data", "digits", "--split", "test", "--out", tmp_path / f"{name}.npz", *options)
    plain, projected = (np.load(tmp_path / f"{name}.npz")["features"] for name in ("plain", "projected"))
    matrix = safetensors.numpy.load_file(found["projection"])["weight"]
    np.testing.assert_allclose(projected, plain @ matrix.T, atol=1e-5)
    assert np.sort(np.linalg.eigvalsh(matrix))[:4] == pytest.approx(
        [*np.sort(1 - np.array(found["scores"]))[:3], 1], abs=1e-4
    )

    before, after = (
        here("eval", run, "--data", "digits", "--pool", "mean", *more) for more in ([], ["--soap", found["projection"]])
    )
    (change,) = values(found["knn_top1_change"], directions="positional", removed=3)
    assert (before["top1"], after["top1"]) == pytest.approx((found["knn_top1"], found["knn_top1"] + change), abs=0.21)
    assert abs(change) > 0.5
    assert len(list(run.glob("scores/knn-*"))) == 2


@pytest.mark.parametrize(("layout", "out"), [("timm", "timm"), ("mae", "mae.pth")])
def test_an_export_has_the_projection_as_one_linear_layer(fitted, tmp_path, layout, out):
    import safetensors.torch
    import torch

    run, found = fitted
    exported = here("export", run, "--to", layout, "--out", tmp_path / out, "--soap", found["projection"])
    assert exported["max_difference"] < 1e-5
    torch.nn.Linear(16, 16, bias=False).load_state_dict(safetensors.torch.load_file(exported["soap"]))
    assert "features = soap(model(pixels))" in next(tmp_path.rglob("*.md")).read_text()
    assert here("embed", tmp_path / out, "--data", "digits", "--out", tmp_path / "a.npz", "--soap", exported["soap"])[
        "soap"
    ]
    here("export", run, "--to", layout, "--out", tmp_path / out, "--overwrite")
    assert not list(tmp_path.rglob("*soap.safetensors"))


@pytest.fixture
def notices():
    """Returns the warnings about a SOAP projection that were logged since the last call."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())

    def take():
        found, messages[:] = [message for message in messages if "SOAP" in message], []
        return found

    logging.getLogger("ocl").addHandler(handler)
    yield take
    logging.getLogger("ocl").removeHandler(handler)


@pytest.mark.parametrize(("layout", "out"), [("timm", "timm"), ("transformers", "hf"), ("mae", "mae.pth")])
def test_loading_an_export_says_that_its_projection_was_not_applied(fitted, notices, tmp_path, layout, out):
    (run, found), images = fitted, np.arange(128, dtype=np.uint8).reshape(2, 8, 8)
    file = here("export", run, "--to", layout, "--out", tmp_path / out, "--soap", found["projection"])["soap"]
    projected = ocl.load_encoder(tmp_path / out, soap=file)(images)
    plain = ocl.load_encoder(run)(images)
    assert notices() == []
    np.testing.assert_allclose(projected, plain @ safetensors.numpy.load_file(file)["weight"].T, atol=1e-5)

    np.testing.assert_allclose(ocl.load_encoder(tmp_path / out)(images), plain, atol=1e-6)
    (notice,) = notices()
    assert "has a SOAP projection, which was not applied" in notice and f"--soap {file} " in notice


def test_every_command_says_so_once_unless_it_is_given_the_projection(fitted, notices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = here("export", fitted[0], "--to", "timm", "--out", "export", "--soap", fitted[1]["projection"])["soap"]
    for command in (
        ["embed", "export", "--data", "digits", "--split", "test", "--out", "a.npz", "--overwrite"],
        ["eval", "export", "--data", "digits", "--labels-per-class", 2],
        ["export", "export", "--to", "mae", "--out", "a.pth", "--overwrite"],
    ):
        here(*command)
        assert len(notices()) == 1, command
        here(*command, "--soap", file)
        assert notices() == [], command
    here("analyze", "attention", "export", "--data", "digits", "--images", 2)
    assert len(notices()) == 1
    here("pretrain", "digits", "--workdir", "run", *TINY, "train.steps=2", "init=export")
    assert len(notices()) == 1


def test_a_projection_is_refused_where_it_does_not_belong(fitted):
    run, found = fitted
    for encoder, file, more, message in [
        (f"{run}@15", found["projection"], [], "fitted to other weights"),
        (run, found["report"], [], "a file that `ocl analyze soap` wrote"),
        (run, run, [], "a file that `ocl analyze soap` wrote"),
        (run, found["projection"], ["--protocol", "classifier"], "a trained head"),
    ]:
        with pytest.raises(InputError, match=message):
            here("eval", encoder, "--data", "digits", "--soap", file, *more)
