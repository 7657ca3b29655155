"""A run that reports a checkpoint has that checkpoint, wherever and however it runs."""

import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from ocl.config.settings import CheckpointSettings
from ocl.distributed.mesh import Devices
from ocl.errors import OclError
from ocl.runs.arrays import read_params
from ocl.runs.folder import RunFolder
from ocl.runs.shards import Shards
from ocl.train import saver as saving
from ocl.train.state import TrainState
from tests.support.commands import CHEAP, checkpoints, here, metrics, ocl, ocl_here, places, require, state_bytes

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"
SHORT = [*CHEAP, "train.steps=4", "checkpoint.every_steps=2"]
SHARDED = [*SHORT, "train.shard_weights=true"]


def arrays(workdir, step=4):
    return jax.tree.leaves(ocp.PyTreeCheckpointer().restore(workdir / f"checkpoints/{step}/state"))


def assert_same_state(workdir, expected):
    for found, wanted in zip(arrays(workdir), arrays(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)


def two_ranks(start, workdir, settings, faults):
    draft = {"SAVING_DRAFT": str(workdir / "checkpoints/.partial-4")}
    command = ["pretrain", SUPPORT / "faults/saving.py", "--workdir", workdir, *settings]
    pairs = zip(places(2), faults, strict=True)
    return [start(*command, env=place | draft | {"SAVING_FAULT": fault}) for place, fault in pairs]


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary") / "run"
    ocl("pretrain", "digits", "--workdir", folder, *SHORT)
    return folder


def test_a_workdir_may_have_brackets_a_backslash_and_bytes_that_are_not_utf_8(tmp_path, ordinary):
    workdir = tmp_path / os.fsdecode(b"lr[1e-3] a\\b caf\xe9")
    own_cache = {"JAX_COMPILATION_CACHE_DIR": ""}
    ocl("pretrain", "digits", "--workdir", workdir, *SHORT, "--json", env=own_cache)
    shutil.rmtree(workdir / "checkpoints/4")
    assert "checkpoint at step 2" in ocl("pretrain", "digits", "--workdir", workdir, *SHORT, "--json").stderr
    assert list(tmp_path.iterdir()) == [workdir]
    assert state_bytes(workdir.rename(tmp_path / "plain"), 4) == state_bytes(ordinary, 4)


def test_a_released_checkpoint_without_its_index_opens_and_is_not_changed(tmp_path):
    """The release wrote no index if the workdir had brackets."""
    whole = next((Path(__file__).parents[1] / "release/format1").glob("files/run/checkpoints/*/state"))
    state = shutil.copytree(whole, tmp_path / "lr[1e-3]/state")
    (state / "manifest.ocdbt").unlink()
    shutil.rmtree(state / "d")
    before = sorted(state.rglob("*"))
    expected = ocp.PyTreeCheckpointer().restore(whole)["params"]
    assert jax.tree.all(jax.tree.map(np.array_equal, read_params(state), expected))
    assert sorted(state.rglob("*")) == before


def test_a_file_system_without_locks_holds_checkpoints(start, tmp_path, workdir, ordinary):
    require("cc")
    subprocess.run(["cc", "-shared", "-fPIC", SUPPORT / "no_locks.c", "-o", tmp_path / "no_locks.so"], check=True)
    without_locks = ["env", f"LD_PRELOAD={tmp_path / 'no_locks.so'}"]
    assert subprocess.run([*without_locks, "flock", tmp_path, "true"], capture_output=True).returncode
    start("pretrain", "digits", "--workdir", workdir, *SHORT, prefix=without_locks).ends_with(0)
    assert state_bytes(workdir, 4) == state_bytes(ordinary, 4)


@pytest.mark.parametrize("settings", [SHORT, SHARDED], ids=["replicated", "sharded"])
def test_rank_0_need_not_be_the_first_process_of_jax(start, workdir, ordinary, settings):
    for rank in two_ranks(start, workdir, settings, ["reversed"] * 2):
        rank.ends_with(0)
    assert_same_state(workdir, ordinary)
    sizes = [
        sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
        for store in (workdir / "checkpoints/4/state").glob("ocdbt.process_*")
    ]
    assert len(sizes) == (2 if settings is SHARDED else 1)
    assert min(sizes) > 0.25 * sum(sizes)


@pytest.mark.parametrize(("fault", "cause"), [("full", "disk or quota is full"), ("frozen", "Nothing came from")])
def test_a_rank_that_cannot_write_its_shards_ends_the_job_and_costs_no_checkpoint(
    start, workdir, ordinary, fault, cause
):
    settings = [*SHARDED, "checkpoint.keep=1", f"watchdog.silence_seconds={5 if fault == 'frozen' else 60}"]
    message = two_ranks(start, workdir, settings, ["", fault])[0].ends_with(1).splitlines()[-1]
    assert cause in message
    assert "rank 1" in message
    assert checkpoints(workdir) == [2]
    ocl("pretrain", "digits", "--workdir", workdir, *settings)
    assert_same_state(workdir, ordinary)


def test_a_checkpoint_that_lacks_a_shard_does_not_count_and_prunes_nothing(workdir, monkeypatch):
    workdir.mkdir()
    (unusual := workdir / "pbs.123[4].server").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(unusual))  # Saving must not depend on a plain $TMPDIR either.
    devices, run, weights = Devices(), RunFolder(workdir), np.arange(32, dtype=np.float32).reshape(8, 4)
    state = TrainState(devices.replicate(np.array(1)), {"w": devices.shard(weights)}, {}, ())
    saver = saving.Saver(run, CheckpointSettings(keep=1), None)
    saver.save(state, 1, milestone=False)
    saver.wait()

    def all_but_one(array, alone, whole=Shards.of):
        shards = whole(array, alone)
        return Shards(shards.shape, shards.dtype, shards.shard_shape, shards.parts[:3])

    monkeypatch.setattr(Shards, "of", all_but_one)
    saver.save(state, 2, milestone=False)
    with pytest.raises(OclError, match=r"step 2.*a part of params\.w is missing"):
        saver.wait()
    assert [path.name for path in workdir.glob("checkpoints/*")] == ["1"]
    np.testing.assert_array_equal(arrays(workdir, 1)[0], weights)


def test_a_workdir_that_cannot_hold_a_checkpoint_fails_before_the_first_step(workdir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "write_shards", lambda *_: None)  # as when Orbax reports success and writes nothing
        failed = ocl_here("pretrain", "digits", "--workdir", workdir, *SHORT, status=1)
    assert "Cannot write a trial checkpoint" in failed.stderr
    assert metrics(workdir) == []
    assert here("pretrain", "digits", "--workdir", workdir, *SHORT)["step"] == 4
    assert not RunFolder(workdir).rehearsal.exists()


def test_saving_and_reading_a_checkpoint_make_orbax_log_no_warning(workdir, caplog):
    """The command line hides Orbax's log, but a notebook shows it."""
    workdir.mkdir()
    devices, run = Devices(), RunFolder(workdir)
    state = TrainState(np.array(1, np.int32), {"encoder": {"w": np.ones((2, 2), np.float32)}}, {}, ())
    saver = saving.Saver(run, CheckpointSettings(), None)
    with caplog.at_level(logging.WARNING, logger="absl"):
        saver.save(placed := devices.replicate(state), 1, milestone=False)
        saver.wait()
        saving.restore_state(run.checkpoints.state(1), placed, devices, sharded=False)
        assert read_params(run.checkpoints.state(1))["encoder"]["w"].sum() == 4
    assert caplog.messages == []
