"""The migration from format 1, where tests/release does not reach: LARS, a frozen encoder, and running statistics.

format1/probe is a full linear probe that release 0.1.0 stopped half-way, on that release's frozen run and images.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from ocl.config.recipes import load_settings
from ocl.runs import format1
from ocl.runs.folder import RunFolder
from tests.release.uses import RELEASES, Workspace, curves, recorded


@pytest.mark.slow
def test_a_probe_resumes_with_its_momentum_and_statistics_and_becomes_format_2(tmp_path):
    workspace = Workspace(RELEASES[0], tmp_path)
    run = shutil.copytree(Path(__file__).parent / "format1/probe", workspace.out("linear"))
    result, expected = workspace.printed("linear"), recorded(RELEASES[0], "uses/linear")["values"]
    assert curves(run)["curve.loss"] == pytest.approx(expected["curve.loss"], abs=1e-5)
    assert (result["attempts"], result["top1"]) == (2, pytest.approx(expected["top1"]))

    with np.load(RELEASES[0] / "recorded/first-weights-linear.npz") as weights:
        first = weights["head.kernel"]
    last = ocp.PyTreeCheckpointer().restore(run / "checkpoints/8/state")
    change = (last["params"]["head"]["kernel"] - first) / np.linalg.norm(first)
    assert change.ravel() == pytest.approx(expected["head.kernel.change"], abs=1e-5)
    assert last["state"]["batch_norm"]["batches"] == 8 and sorted(last) == ["opt_state", "params", "state", "step"]
    assert json.loads((run / "config.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("name", ["ocl", "ocl_plus", "mae", "finetune", "linear"])
@pytest.mark.parametrize("more", [[], ["objective.head_depth=1", "objective.separate_crops=true"]])
def test_an_old_run_gets_the_traits_that_its_objective_has(name, more):
    settings = load_settings("digits", [f"objective.name={name}", "finetune.pool=cls", *more])
    assert format1.traits(settings.to_dict()) == settings.traits


def test_an_old_config_that_names_a_file_does_not_run_it(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format1/probe", tmp_path / "run")
    (tmp_path / "mine.py").write_text("raise AssertionError('it ran')")
    name = f"{tmp_path}/mine.py:Mine"
    (run / "config.json").write_text((run / "config.json").read_text().replace('"linear"', json.dumps(name)))
    assert RunFolder(run).metadata().settings.objective.name == name
