"""Whatever a release wrote still opens, and gives the numbers that the release got from it.

These tests share one workspace, and the programs that it compiles, so they stay in one file.
"""

import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import ocl
from tests.release.uses import CLASSIFIER_LAYOUTS, OBJECTIVES, USES, Workspace, curves, leaves, recorded
from tests.support.commands import attempts

slow = pytest.mark.slow
TOLERANCE = 1e-4
QUICK = ("embed", "export", "classify", "eval", "segment", "status", "ledger", "cancel", "check", "continue", "recipes")
NEEDS_TORCH = ("embed-mae", "export-mae")


@pytest.fixture(scope="module")
def workspace(release, tmp_path_factory):
    return Workspace(release, tmp_path_factory.mktemp(release.name))


def import_torch():
    try:
        import torch
    except ImportError:
        pytest.skip("needs PyTorch")
    return torch


def assert_same(found, expected):
    """Losses agree within the tolerance, other real numbers within that share of their size, and the rest exactly."""
    for key, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            limits = {"abs": TOLERANCE} if key.endswith("loss") else {"rel": TOLERANCE, "abs": TOLERANCE / 10}
            value = pytest.approx(value, **limits)
        assert found.get(key, "missing") == value, key


def assert_contains(found, expected):
    found = dict(leaves(found))
    assert {path: found.get(path, "missing") for path, _ in leaves(expected)} == dict(leaves(expected))


def assert_same_arrays(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-7, err_msg=name, strict=True)


@pytest.mark.parametrize(
    "name",
    [name if name.startswith(QUICK) and name not in NEEDS_TORCH else pytest.param(name, marks=slow) for name in USES],
)
def test_a_command_gives_the_releases_keys_and_numbers(workspace, name):
    if not (workspace.release / "recorded" / "uses" / f"{name}.json").exists():
        pytest.skip("this release is older than the command")
    if name in NEEDS_TORCH:
        import_torch()
    found, expected = workspace.outcome(name), recorded(workspace.release, f"uses/{name}")
    assert sorted(set(expected["keys"]) - set(found["keys"])) == []
    assert_same(found["values"], expected["values"])


@slow
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_seed_gives_the_releases_first_weights_under_their_names(workspace, objective):
    with np.load(workspace.release / "recorded" / f"first-weights-{objective}.npz") as expected:
        assert_same_arrays(workspace.first_weights(objective), dict(expected))


@slow
@pytest.mark.parametrize(("name", "unbroken"), [("resume", "ocl"), ("resume-finetune", "finetune")])
@pytest.mark.smoke
def test_a_resumed_run_goes_on_from_its_checkpoint_to_the_losses_of_an_unbroken_one(workspace, name, unbroken):
    workspace.printed(name)
    run, expected = workspace.out(name), recorded(workspace.release, f"uses/{unbroken}")["values"]
    assert [(row["first_step"], row["last_step"]) for row in attempts(run)] == [(0, 4), (4, 8)]
    assert_same(curves(run), {key: expected[key] for key in curves(run)})


@slow
def test_a_job_that_the_release_queued_runs(workspace):
    found, expected = curves(workspace.start_queued_job()), recorded(workspace.release, "uses/ocl")["values"]
    assert_same(found, {key: expected[key] for key in found})


@slow
@pytest.mark.parametrize(("name", "runs"), [("repeat-study", 8), ("extend-study", 9)])
def test_a_study_repeats_none_of_its_runs(workspace, name, runs):
    workspace.printed(name)
    study = workspace.out(name)
    assert [len(attempts(path.parent)) for path in study.glob("*/*/ledger.jsonl")] == [1] * runs
    for ledger in (workspace.folder / "study").glob("*/*/ledger.jsonl"):
        assert (study / ledger.relative_to(workspace.folder / "study")).read_text() == ledger.read_text()


def test_a_continued_packing_holds_what_an_unbroken_one_did(workspace):
    from array_record.python.array_record_module import ArrayRecordReader

    def records(folder):
        return {path.name: ArrayRecordReader(str(path)).read_all() for path in folder.glob("*/*.array_record-*")}

    workspace.printed("continue-packing")
    expected = records(workspace.folder / "packed")
    assert sum(map(len, expected.values())) == 48
    assert records(workspace.out("continue-packing")) == expected


@pytest.mark.parametrize("name", ["timm", "transformers", "soap", *(f"{to}-head" for to in CLASSIFIER_LAYOUTS)])
def test_a_new_export_has_the_releases_tensors_and_configuration(workspace, name):
    workspace.printed(f"export-{name}")
    new, old = workspace.out(f"export-{name}"), workspace.folder / "exports" / name
    assert {path.name for path in old.iterdir()} <= {path.name for path in new.iterdir()}
    for path in old.glob("*.safetensors"):
        assert_same_arrays(safetensors.numpy.load_file(new / path.name), safetensors.numpy.load_file(path))
    for path in old.glob("*.json"):
        expected = json.loads(path.read_text())
        expected.pop("ocl", None)  # ocl's own note has a version, and so may change.
        assert_contains(json.loads((new / path.name).read_text()), expected)


@slow
def test_a_new_export_for_mae_has_the_releases_tensors(workspace):
    torch = import_torch()
    workspace.printed("export-mae")
    new, old = (
        {name: tensor.numpy() for name, tensor in torch.load(path, weights_only=True)["model"].items()}
        for path in (workspace.out("export-mae.pth"), workspace.folder / "exports" / "mae.pth")
    )
    assert_same_arrays(new, old)


@pytest.mark.parametrize("name", ["run@4", "exports/timm", "exports/transformers"])
@pytest.mark.smoke
def test_python_gets_the_releases_features(workspace, name):
    expected = recorded(workspace.release, "uses/embed-run")["values"]
    images = []
    for path in expected["npz.paths"]:
        with Image.open(workspace.folder / "images" / path) as image:
            images.append(image.copy())
    encoder = ocl.load_encoder(workspace.folder / name, image_size=None)
    features = np.asarray(encoder(images, pool="cls"))
    np.testing.assert_allclose(features.ravel(), expected["npz.features"], rtol=0, atol=TOLERANCE)
