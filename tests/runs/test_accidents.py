"""A run folder survives the ordinary accidents of a shared file system."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest

import ocl as library
from ocl.distributed.compile_cache import _configured
from ocl.runs.folder import RunFolder
from ocl.train import host_memory, preflight, trainer
from tests.support.commands import (
    CHEAP,
    ENDLESS_AND_CHEAP,
    FINISHED,
    checkpoints,
    has_ended,
    here,
    metrics,
    ocl,
    ocl_here,
    ranks_of,
    reach,
    refusal,
    state_bytes,
    until,
)

pytestmark = pytest.mark.slow

DAMAGE = {
    "empty": lambda lines: [],
    "zeros": lambda lines: [*lines[:3], b"\0" * 500 + lines[3], *lines[4:-1]],
    "other": lambda lines: [b"\xff\xfe\n", b"[1]\n", b'{"loss": 1}\n', b'{"step": "7"}\n', *lines[:-1], lines[-1][:9]],
}
SHORT = [*CHEAP, "train.steps=6", "checkpoint.every_steps=1", "checkpoint.keep=9"]


def damage(workdir, kind):
    path = workdir / "metrics.jsonl"
    path.write_bytes(contents := b"".join(DAMAGE[kind](path.read_bytes().splitlines(keepends=True))))
    return contents


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_finished_run_keeps_its_scores_whatever_happens_to_its_metrics(finished, workdir, kind):
    shutil.copytree(finished, workdir)
    damage(workdir, kind)
    summary, last = here("pretrain", "digits", "--workdir", workdir, *FINISHED), metrics(finished)[-1]
    assert (summary["knn_top1"], summary["loss"]) == (last["knn_top1"], last["loss"])


def test_an_earlier_score_never_stands_in_for_a_lost_one(finished, workdir):
    shutil.copytree(finished, workdir)
    manifest = workdir / "checkpoints/20/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"metrics": None}))  # as in format 1
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics(finished)[:11]))
    summary = here("pretrain", "digits", "--workdir", workdir, *FINISHED)
    assert (summary["knn_top1"], summary["loss"]) == (None, None)


@pytest.fixture(scope="module")
def half_done(tmp_path_factory):
    """A run that has checkpoints of steps 1 to 3, and steps to go."""
    folder = tmp_path_factory.mktemp("half") / "run"
    here("pretrain", "digits", "--workdir", folder, *SHORT)
    for step in (4, 5, 6):
        shutil.rmtree(folder / f"checkpoints/{step}")
    return folder


def test_damaged_metrics_do_not_block_a_resume_and_are_kept(half_done, workdir):
    shutil.copytree(half_done, workdir)
    contents = damage(workdir, "other")
    (workdir / "damaged.jsonl").write_bytes(b"\0\0\n")
    assert "4 damaged lines" in ocl_here("pretrain", "digits", "--workdir", workdir, *SHORT).stderr
    assert [row["loss"] for row in metrics(workdir)] == [row["loss"] for row in metrics(half_done)]
    assert [path.read_bytes() for path in workdir.glob("logs/metrics-damaged-*")] == [contents]


@pytest.mark.parametrize("how", ["--fork={}", "--fork={}@3", "init={}"])
def test_a_parent_may_prune_the_checkpoint_while_its_child_starts(half_done, tmp_path, workdir, monkeypatch, how):
    parent = shutil.copytree(half_done, tmp_path / "parent")

    def prune_while_the_data_is_listed(*arguments, real=preflight.check_fit):
        shutil.rmtree(parent / "checkpoints/3", ignore_errors=True)
        real(*arguments)

    monkeypatch.setattr(preflight, "check_fit", prune_while_the_data_is_listed)
    here("pretrain", "digits", "--workdir", workdir, *SHORT, how.format(parent))
    first, expected = state_bytes(workdir, checkpoints(workdir)[0]), state_bytes(half_done, 3)
    names = [name for name in expected if "fork" in how or name.startswith("['params']['encoder']")]
    assert names
    assert all(first[name] == expected[name] for name in names)
    assert RunFolder(workdir).metadata().parent.path == str(parent)
    assert not RunFolder(workdir).parent_copy.exists()


def test_a_parent_may_prune_the_checkpoint_while_its_fork_waits_to_start(half_done, tmp_path, workdir):
    parent = shutil.copytree(half_done, tmp_path / "parent")
    job = ["--on", "local", "--wait", "--setup", f"rm -r {parent}/checkpoints/2"]
    ocl("submit", "digits", "--workdir", workdir, *SHORT, f"--fork={parent}@2", *job)
    assert checkpoints(parent) == [1, 3]
    assert state_bytes(workdir, 2) == state_bytes(half_done, 2)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_run_whose_folder_is_moved_stops_and_resumes_there(tmp_path, workdir, half_done, replaced):
    class Move(library.Callback):
        def on_checkpoint(self, step, path):
            if step == 2:
                workdir.rename(tmp_path / "moved")
                if replaced:
                    workdir.mkdir()

    with pytest.raises(library.errors.InputError, match="was moved or deleted"):
        library.pretrain(library.load_recipe("digits", SHORT), workdir, callbacks=[Move()])
    assert list(workdir.iterdir()) == [] if replaced else not workdir.exists()
    here("pretrain", "digits", "--workdir", tmp_path / "moved", *SHORT)
    assert [row["loss"] for row in metrics(tmp_path / "moved")] == [row["loss"] for row in metrics(half_done)]


@pytest.mark.parametrize("during", ["compile_step", "Loop"])
def test_neither_the_compilers_cache_nor_the_profiler_makes_a_moved_folder_again(
    tmp_path, workdir, monkeypatch, during
):
    real = getattr(trainer, during)

    def move_first(*arguments):
        workdir.rename(tmp_path / "moved")
        return real(*arguments)

    monkeypatch.setattr(trainer, during, move_first)
    monkeypatch.setattr(trainer.mesh.Devices, "compile", lambda _, lowered: lowered.compile())  # with the cache
    with _configured(jax_compilation_cache_dir=None), pytest.raises(library.errors.InputError, match="was moved"):
        here("pretrain", "digits", "--workdir", workdir, *SHORT, "log.profile_at_step=1")
    assert not workdir.exists()


@pytest.mark.parametrize("killed", [False, True])
def test_a_job_whose_folder_is_moved_is_not_restarted_at_the_old_path(tmp_path, workdir, killed):
    ocl("submit", "digits", "--workdir", workdir, *ENDLESS_AND_CHEAP, "--on", "local")
    reach(workdir, 3)
    rank = ranks_of(workdir)[0]
    supervisor = next(process for process in rank.parents() if "ocl.launch.supervisor" in process.cmdline())
    workdir.rename(tmp_path / "moved")
    if killed:
        rank.send_signal(signal.SIGKILL)
    until(lambda: has_ended(supervisor))
    assert not workdir.exists()
    assert "was moved or deleted" in (tmp_path / "moved/logs/job.log").read_text()


def test_a_model_too_large_for_the_host_is_refused_and_leaves_nothing(workdir):
    message = refusal("pretrain", "digits", "--workdir", workdir, "model.width=32768", "model.depth=64")
    assert "GiB of this host's memory" in message
    assert not workdir.exists()


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_the_limit_of_a_job_counts_as_the_memory_of_its_host(tmp_path, monkeypatch, line, file):
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    (step := (tmp_path / file).parent / "step").mkdir(parents=True)
    (tmp_path / file).write_text("123456\n")
    (step / "memory.max").write_text("max\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    assert host_memory.host_memory() == 123456 + host_memory.psutil.swap_memory().total


def test_a_released_study_names_a_run_whose_scores_are_lost_and_reports_the_rest(tmp_path):
    study = shutil.copytree(Path(__file__).parents[1] / "release/format1/files/study", tmp_path / "study")
    (study / "runs/mask_ratio-0.5_seed-1/metrics.jsonl").write_bytes(b"")
    here("report", study)
    with (study / "results.csv").open(newline="") as file:
        runs = list(csv.DictReader(file))
    assert [(run["status"], bool(run["knn_top1"])) for run in runs] == [("done", True)] * 3 + [("failed", False)]
    assert "scores are missing" in (study / "report.html").read_text()


def test_a_study_whose_folder_is_moved_starts_no_run_at_the_old_path(start, tmp_path, workdir):
    sweep = start("sweep", "digits", "--workdir", workdir, *ENDLESS_AND_CHEAP, "--factor", "data.flip=true,false")
    run = until(lambda: next(workdir.glob("runs/*"), None))
    reach(run, 3)
    rank = ranks_of(run)[0]
    workdir.rename(tmp_path / "moved")
    assert "was moved or deleted" in sweep.ends_with(2)
    until(lambda: has_ended(rank))
    assert not workdir.exists()
