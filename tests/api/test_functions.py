"""The public functions, beside the commands that call them."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ocl
from ocl import errors
from tests.support.commands import TINY, here

REFERENCE = (Path(__file__).parents[2] / "docs/python.md").read_text()


def test_the_reference_describes_every_public_name():
    assert set(ocl.__all__) == {
        "Callback", "Objective", "embed", "evaluate", "export", "finetune", "load_encoder", "load_recipe", "pretrain",
        "setting", "sweep", "tsp_loss",
    }  # fmt: skip
    own = [name for name, each in vars(errors).items() if getattr(each, "__module__", None) == errors.__name__]
    assert [name for name in [*ocl.__all__, *own] if not re.search(rf"`{name}[`(]", REFERENCE)] == []
    for name, arguments in re.findall(r"`ocl\.(\w+)\(([^`]*)\)`", REFERENCE):
        documented = re.findall(r"(?:^|,\s+)\**(\w+)", arguments)
        assert documented == list(inspect.signature(getattr(ocl, name)).parameters)[: len(documented)], name


@pytest.mark.slow
def test_the_references_examples_run_off_the_main_thread(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {}
    with ThreadPoolExecutor(1) as thread:
        thread.submit(exec, "\n".join(examples("python.md")), found).result()
    assert (found["result"]["step"], found["tuned"]["step"], found["plan"]["runs_to_do"]) == (10, 10, 4)
    assert (found["knn"]["protocol"], found["linear"]["train_examples"]) == ("knn", 100)
    assert (found["features"].shape, found["a"].shape, found["exported"]["classes"]) == ((497, 16), (3, 16), 10)
    assert np.isfinite(found["loss"]) and found["stopped"]["stopped_early"] and 3 <= found["stopped"]["step"] < 10
    assert found["message"] in REFERENCE

    # Each function has returned what its command prints.
    assert (
        here("finetune", "runs/digits", "--data", "digits", "--workdir", "runs/tuned", "train.steps=10")
        == found["tuned"]
    )
    assert here("eval", "runs/digits", "--data", "digits") | {"cost": None} == found["score"] | {"cost": None}
    embedded = here(
        "embed", "runs/digits", "--data", "digits", "--out", "features.npz", "--split", "test", "--overwrite"
    )
    assert embedded | {"cost": None} == found["written"] | {"cost": None}


def test_a_sweep_takes_python_values_or_the_command_lines_text(tmp_path):
    settings = [*TINY, "train.steps=10"]
    flags = ["--factor", "objective.kappa=1,64", "--seeds", 2, "--finetune-setting", "train.steps=5", "--dry-run"]
    printed = here("sweep", "digits", "--workdir", tmp_path, *settings, *flags)
    assert (printed["runs_to_do"], printed["finetunes_to_do"]) == (4, 4)
    options = {"seeds": np.int64(2), "finetune_setting": {"train.steps": 5}, "dry_run": True}
    assert ocl.sweep("digits", tmp_path, settings, factors="objective.kappa=1,64", **options) == printed
    loaded = ocl.sweep(ocl.load_recipe("digits", settings), tmp_path, factors={"objective.kappa": [1, 64]}, **options)
    assert loaded["cells"] == printed["cells"]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("evaluate", {"pool": "max"}, "--pool must be one of cls, mean"),
        ("evaluate", {"dtype": None}, "--dtype must be one of"),
        ("evaluate", {"neighbours": 1001}, "from 1 to 1000"),
        ("evaluate", {"seed": -1}, "at least 0"),
        ("evaluate", {"labels_per_class": 2.5}, "whole number"),
        ("evaluate", {"holdout": "0.2"}, "--holdout must be a number"),
        ("evaluate", {"protocol": ["knn", "liner"]}, "Did you mean linear"),
        ("evaluate", {"ignore_label": [0, "void"]}, "--ignore-label"),
        ("evaluate", {"overrides": {"seed": 1}}, "seed is not an option of this protocol"),
        ("evaluate", {"nodes": 2}, "An option of a job"),
        ("embed", {"out": Path("a.npz"), "white_level": float("nan")}, "--white-level"),
        ("embed", {"out": Path("a.npz"), "image_size": True}, "--image-size"),
        ("finetune", {"workdir": "run", "partiton": "gpu"}, "Did you mean partition"),
        ("finetune", {"workdir": "run", "on": "local", "callbacks": [object()]}, "cannot call callbacks"),
        ("finetune", {"workdir": "run", "overrides": {"train.step": 1}}, "Did you mean train.steps"),
        ("sweep", {"seeds": 0}, "--seeds"),
        ("sweep", {"max_parallel": 0}, "--max-parallel"),
        ("sweep", {"hold": "time"}, "--hold must be one of"),
        ("export", {"out": "out"}, "--to must be one of"),
    ],
)
def test_bad_arguments_are_raised_before_anything_is_written(tmp_path, monkeypatch, function, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.InputError, match=message):
        getattr(ocl, function)("digits", "digits", **arguments)
    assert not list(tmp_path.iterdir())
