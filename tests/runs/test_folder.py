import json

import pytest

from ocl.errors import InputError
from ocl.runs.checkpoints import Checkpoints
from ocl.runs.files import read_rows
from ocl.runs.folder import RunFolder


def saved(folder, *steps, milestones=()):
    checkpoints = Checkpoints(folder)
    for step in steps:
        with checkpoints.writing(step, step in milestones, {}) as path:
            path.write_bytes(b"state of step %d" % step)
    return checkpoints


def test_pruning_keeps_the_newest_and_the_milestones(tmp_path):
    checkpoints = saved(tmp_path, 5, 10, 15, 90, 100, milestones=[10])
    checkpoints.prune(keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "100", "90"]


@pytest.mark.parametrize("name", ["state", "manifest.json"])
@pytest.mark.parametrize("contents", [None, b"", b"state of step 3"])
def test_any_damage_sends_a_resume_to_the_checkpoint_before(tmp_path, name, contents):
    checkpoints, path = saved(tmp_path, 1, 2), tmp_path / "2" / name
    path.unlink() if contents is None else path.write_bytes(contents)
    assert checkpoints.newest_whole() == 1
    checkpoints.clear_after(1)
    assert checkpoints.steps() == [1]
    assert len(list(tmp_path.glob("damaged-2-*/*"))) == 1 + (contents is not None)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_silently_restarted(tmp_path):
    checkpoints = saved(tmp_path, 1, 2)
    for path in tmp_path.glob("*/state"):
        path.unlink()
    with pytest.raises(InputError, match="Every checkpoint"):
        checkpoints.newest_whole()


def test_a_half_written_row_is_left_out(tmp_path):
    (tmp_path / "rows").write_text('{"step": 1}\n{"step": 2')
    assert read_rows(tmp_path / "rows") == [{"step": 1}]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 2, "settings": {}, "schedule": {}}))
    with pytest.raises(InputError, match="newer ocl"):
        RunFolder(tmp_path).record()
