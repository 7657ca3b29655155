import errno
import json
from unittest.mock import Mock

import pytest

from ocl.errors import InputError, StoppedError
from ocl.launch.status import status
from ocl.runs import ledger, lock
from ocl.runs.checkpoints import Checkpoints
from ocl.runs.clock import Clock
from ocl.runs.files import read_rows
from ocl.runs.folder import FORMAT_VERSION, RunFolder


def saved(folder, *steps, milestones=()):
    checkpoints = Checkpoints(folder)
    for step in steps:
        (checkpoints.draft(step) / "manifest.ocdbt").write_bytes(b"state of step %d" % step)
        checkpoints.commit(step, {"milestone": step in milestones})
    return checkpoints


def test_pruning_keeps_the_newest_and_the_milestones(tmp_path):
    checkpoints = saved(tmp_path, 5, 10, 15, 90, 100, milestones=[10])
    checkpoints.prune(keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "100", "90"]


@pytest.mark.parametrize("name", ["state/manifest.ocdbt", "manifest.json"])
@pytest.mark.parametrize("contents", [None, b"", b"state of step 3"])
def test_any_damage_sends_a_resume_to_the_checkpoint_before(tmp_path, name, contents):
    checkpoints, path = saved(tmp_path, 1, 2), tmp_path / "2" / name
    path.unlink() if contents is None else path.write_bytes(contents)
    assert checkpoints.newest_whole() == 1
    checkpoints.clear_after(1)
    assert checkpoints.steps() == [1]
    assert sum(path.is_file() for path in tmp_path.glob("damaged-2-*/**/*")) == 1 + (contents is not None)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_silently_restarted(tmp_path):
    checkpoints = saved(tmp_path, 1, 2)
    for path in tmp_path.glob("*/state/manifest.ocdbt"):
        path.unlink()
    with pytest.raises(InputError, match="Every checkpoint"):
        checkpoints.newest_whole()


def test_a_checkpoint_without_arrays_is_not_whole(tmp_path):
    """The release wrote such checkpoints on a rank that was not JAX's first process."""
    checkpoints = saved(tmp_path, 1)
    (checkpoints.draft(2) / "_METADATA").write_text("{}")
    checkpoints.commit(2, {})
    assert checkpoints.newest_whole() == 1


def test_a_half_written_row_is_left_out(tmp_path):
    (tmp_path / "rows").write_text('{"step": 1}\n{"step": 2')
    assert read_rows(tmp_path / "rows") == [{"step": 1}]


def test_a_newer_format_is_refused(tmp_path):
    saved = {"format_version": FORMAT_VERSION + 1, "settings": {}, "schedule": {}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match="newer ocl"):
        RunFolder(tmp_path).metadata()


@pytest.mark.parametrize("locks", ["none", "within each host"])
def test_where_locks_cannot_tell_a_heartbeat_does(tmp_path, monkeypatch, locks):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(ledger, "BEAT_SECONDS", 0.2)
    run = RunFolder(tmp_path)
    run.lock.touch()
    live = ledger.Recorder(run, Clock(), batch_size=2)
    monkeypatch.setattr(*(("fcntl.flock", unsupported) if locks == "none" else ("socket.gethostname", lambda: "other")))
    assert status(run)["state"] == "running"
    with pytest.raises(InputError, match="in use"), lock.claim(run):
        pass
    live.close(StoppedError("stopped"))
    with lock.claim(run):
        assert ledger.read(run)[0].outcome == "preempted"


def test_a_stale_nfs_handle_is_opened_again(tmp_path, monkeypatch):
    monkeypatch.setattr("pathlib.Path.read_bytes", Mock(side_effect=[OSError(errno.ESTALE, "stale"), b"1\n"]))
    assert read_rows(tmp_path / "rows") == [1]
