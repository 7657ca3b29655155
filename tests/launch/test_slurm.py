import contextlib
import json
import os
import subprocess

import pytest

from ocl.runs.folder import RunFolder
from tests.support.commands import (
    CHEAP,
    ENDLESS,
    ENDLESS_AND_CHEAP,
    FINISHED,
    TINY,
    attempts,
    checkpoints,
    last_step,
    metrics,
    numbers,
    ocl,
    ocl_json,
    ranks_of,
    reach,
    until,
)
from tests.support.daemons import slurm_cluster
from tests.support.steps import SIGMOID

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, variables):
        self.variables = variables

    def run(self, *command):
        return subprocess.check_output(command, env=os.environ | self.variables, text=True).strip()

    def submit(self, workdir, *more, **options):
        return ocl("submit", "digits", "--workdir", workdir, "--on", "slurm", *more, env=self.variables, **options)

    def status(self, workdir):
        return ocl_json("status", workdir, env=self.variables)

    def job(self, workdir):
        return json.loads((workdir / "job/slurm.json").read_text())["number"]

    def is_empty(self):
        return not self.run("squeue", "--noheader")


@contextlib.contextmanager
def suspended(processes):
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.suspend()
            stack.callback(process.resume)
        yield


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as variables:
        yield Cluster(variables)


def test_a_two_node_job_saves_before_its_time_limit_and_is_requeued(cluster, hostile, tmp_path):
    workdir, source = hostile
    options = ["--nodes", "2", "--partition", "cpu", "--time", "30", f"--sbatch=--comment={workdir.name}"]
    cluster.submit(workdir, *ENDLESS_AND_CHEAP, f"data.source={source}", *options, cwd=tmp_path)
    reach(workdir, 10)
    job = cluster.job(workdir)
    assert cluster.run("squeue", "-h", "-j", job, "-o", "%k") == workdir.name
    assert {rank.environ()["SLURMD_NODENAME"] for rank in ranks_of(workdir).values()} == {"first", "second"}

    # Slurm looks at time limits only twice a minute. Until it does, the ranks leave the cores to other tests.
    with suspended(ranks_of(workdir).values()):
        cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=3")  # The warning is due 3 minutes ahead.
        until(RunFolder(workdir).stop_request.exists, every=0.2)
    until(lambda: cluster.run("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", every=0.5)
    (first,) = attempts(workdir)
    assert "time limit" in first["reason"]
    assert checkpoints(workdir) == [last_step(workdir)] == [first["last_step"]]
    assert cluster.status(workdir)["state"] == "queued"
    assert "in use" in cluster.submit(workdir, *ENDLESS_AND_CHEAP, f"data.source={source}", *options, status=2).stderr

    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=30", "StartTime=now")
    reach(workdir, first["last_step"] + 10)
    ranks_of(workdir)[0].kill()
    until(lambda: len(attempts(workdir)) == 3 and attempts(workdir)[2]["last_step"] > first["last_step"])
    assert cluster.status(workdir)["state"] == "running"
    ocl("cancel", workdir, env=cluster.variables)
    until(cluster.is_empty, every=0.5)
    assert [row["step"] for row in metrics(workdir)] == list(range(1, checkpoints(workdir)[-1] + 1))
    assert [attempt["first_step"] for attempt in attempts(workdir)[1:]] == [first["last_step"]] * 2
    assert ocl_json("ledger", workdir)["queue_hours"] > 0
    assert "Requeued" in (workdir / "logs/job.log").read_text()


def test_a_job_runs_to_its_end(cluster, finished, workdir):
    done = cluster.submit(workdir, *FINISHED, "--nodes", "2", "--gpus-per-node", "0", "--wait", "--json")
    assert json.loads(done.stdout)["step"] == 20
    assert numbers(workdir)[:11] == [pytest.approx(row, 1e-5) for row in numbers(finished)[:11]]
    assert cluster.status(workdir)["state"] == "done"


def test_a_users_objective_gives_the_losses_that_it_gives_in_pretrain(cluster, workdir, tmp_path):
    settings = [*TINY, "train.steps=6", "train.base_learning_rate=0.1", f"objective.name={SIGMOID}"]
    ocl("pretrain", "digits", "--workdir", tmp_path / "here", *settings)
    cluster.submit(workdir, *settings, "--partition", "cpu", "--wait")
    assert numbers(workdir) == numbers(tmp_path / "here") and "bias" in numbers(workdir)[-1]


def test_a_study_runs_as_jobs_with_a_cap_on_how_many_at_once(cluster, workdir):
    settings = [*CHEAP, "train.steps=3", "data.labels_per_class=2"]
    factors = ["--factor", "data.flip=false,true", "--seeds", "2"]
    placement = ["--on", "slurm", "--partition", "cpu", "--max-parallel", "2"]
    ocl("sweep", "digits", "--workdir", workdir, *settings, *factors, *placement, env=cluster.variables)
    jobs = list(workdir.glob("runs/*/job"))
    lives = [[(job / name).stat().st_mtime for name in ("job.json", "progress.json")] for job in jobs]
    assert max(sum(began <= moment < ended for began, ended in lives) for moment, _ in lives) == 2
    assert cluster.status(workdir)["counts"] == {"done": 4}
    assert len({cluster.job(run) for run in workdir.glob("runs/*")}) == 4


def test_preemption_and_scancel_both_save_and_only_preemption_requeues(cluster, workdir):
    cluster.submit(workdir, *ENDLESS_AND_CHEAP, "--partition", "cpu")
    reach(workdir, 10)
    cluster.run("scontrol", "requeue", cluster.job(workdir))  # what PreemptMode=REQUEUE does
    until(lambda: cluster.status(workdir)["state"] == "queued", every=0.5)
    assert checkpoints(workdir) == [last_step(workdir)]
    cluster.run("scontrol", "update", f"JobId={cluster.job(workdir)}", "StartTime=now")
    reach(workdir, last_step(workdir) + 10)
    cluster.run("scancel", cluster.job(workdir))
    until(cluster.is_empty, every=0.5)
    assert checkpoints(workdir)[1:] == [last_step(workdir)]
    assert cluster.status(workdir)["state"] == "preempted"


def test_a_queued_job_is_cancelled(cluster, workdir):
    cluster.submit(workdir, *ENDLESS, "--partition", "cpu", "--sbatch=--hold")
    assert cluster.status(workdir)["state"] == "queued"
    assert "in use" in ocl("pretrain", "digits", "--workdir", workdir, *ENDLESS, env=cluster.variables, status=2).stderr
    ocl("cancel", workdir, env=cluster.variables)
    assert cluster.is_empty()
    assert cluster.status(workdir)["state"] == "preempted"
    elsewhere = ocl("status", workdir, env={"PATH": ""})  # a machine without Slurm
    assert (elsewhere.stderr, "preempted" in elsewhere.stdout) == ("", True)


def test_divergence_is_not_requeued(cluster, workdir):
    cluster.submit(
        workdir, *ENDLESS_AND_CHEAP, "train.base_learning_rate=1e30", "--partition", "cpu", "--wait", status=3
    )
    until(cluster.is_empty, every=0.5)
    assert (cluster.status(workdir)["state"], len(attempts(workdir))) == ("diverged", 1)


def test_a_job_gets_a_nodes_gpus_and_refuses_to_leave_them_idle(cluster, workdir):
    assert "these have GPUs: gpu" in cluster.submit(workdir, *FINISHED, status=2).stderr
    assert "Slurm refused" in cluster.submit(workdir, *FINISHED, "--partition", "none", status=2).stderr
    setup = ["--setup", 'echo "GPUs $CUDA_VISIBLE_DEVICES, cores $SLURM_CPUS_ON_NODE"']
    said = cluster.submit(workdir, *FINISHED, "--partition", "gpu", *setup, "--wait", status=2).stderr
    assert "GPUs 0,1,2,3, cores 48" in said
    assert "holds 4 GPUs for each process, but JAX finds 0" in said
    assert "--mem=180000M" in (workdir / "job/job.sbatch").read_text()
