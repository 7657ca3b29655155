"""Reports of runs and studies that use a user's own objective."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest

from ocl.config.settings import Settings
from ocl.report.page import drawing
from ocl.report.run_figures import curves
from ocl.study.folder import Cell, Study
from tests.support.commands import here

STUDY = Path(__file__).parents[1] / "release/format1/files/study"


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (["ocl", "/long/path/file.py:Mine", "lab.objectives:Ours"], ["ocl", "Mine", "Ours"]),
        (["/a/b/one.py:Mine", "two.py:Mine"], ["one.py:Mine", "two.py:Mine"]),
        (["/a/b/file.py:Mine", "/a/c/file.py:Mine"], ["b/file.py:Mine", "c/file.py:Mine"]),
        (["ocl", "/a/file.py:ocl"], ["ocl", "file.py:ocl"]),
        (["/data/photos", "~/runs/a@100", "../scans/"], ["photos", "a@100", "scans/"]),
        (["0.5", "(1,2)", "tfds:cifar10:3.0.2", "hf:lab/vit"], ["0.5", "(1,2)", "tfds:cifar10:3.0.2", "hf:lab/vit"]),
    ],
)
def test_paths_are_shortened_only_as_far_as_the_levels_stay_distinct(levels, expected):
    cells = [Cell(level, {"init": level}, 1, 1, 1, 1, 1, 1, 1, {}) for level in levels]
    study = Study("", {}, {"init": levels}, [0], "epochs", "linear", None, cells, {})
    short = study.with_short_levels()
    assert short.factors["init"] == [cell.levels["init"] for cell in short.cells] == expected
    assert [study.title(cell) for cell in cells] == [f"init {level}" for level in expected]
    assert short.with_short_levels() == short


@pytest.mark.slow
def test_a_study_shows_short_names_and_the_objectives_own_settings(tmp_path, monkeypatch):
    study, levels = shutil.copytree(STUDY, tmp_path / "study"), ["ocl", "/long/path/file.py:Mine"]
    saved = json.loads((study / "study.json").read_text()) | {"factors": {"objective.name": levels}, "finetune": None}
    for cell, level in zip(saved["cells"], levels, strict=True):
        cell["levels"] = {"objective.name": level}
    (study / "study.json").write_text(json.dumps(saved))
    used = Settings.used

    def with_margin(settings):
        return used(settings) | ({"objective.margin": 7.5} if used(settings)["objective.mask_ratio"] == 0.5 else {})

    monkeypatch.setattr(Settings, "used", with_margin)
    written, page = here("report", study), (study / "report.html").read_text()

    assert re.search(r"objective\.margin</td><td[^>]*>Mine: 7\.5<", page)
    assert "ocl: 0.25 / Mine: 0.5" in page
    assert written["findings"]["knn_top1"][0].startswith("objective Mine against ocl: ")
    assert page.count("/long/path") == 1  # Only the table of settings gives the level in full.
    figures = b"".join(map(base64.b64decode, re.findall(r"base64,([^\"]+)", page))).decode()
    for shown in (figures, (study / "table.tex").read_text()):
        assert "Mine" in shown and "file.py" not in shown
    assert [cell["levels"]["objective.name"] for cell in written["cells"]] == levels
    assert levels[1] in (study / "results.csv").read_text()


def test_a_runs_curves_include_the_objectives_own_metrics():
    rows = [{"step": 1, "margin": 0.5, "loss": 2.0}, {"step": 2, "margin": 0.25, "loss": 1.0, "examples": 9}]
    with drawing():
        axes = curves(rows).axes
    assert {axis.get_title(): list(axis.lines[0].get_ydata()) for axis in axes} == {
        "loss": [2, 1],
        "margin": [0.5, 0.25],
    }
