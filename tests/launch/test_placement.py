import pytest

from ocl.errors import InputError
from ocl.launch.backends.slurm_request import complete, directives
from ocl.launch.placement import JobRequest, Placement, choose, save_profile
from ocl.runs.folder import RunFolder


def test_a_saved_profile_comes_back_with_flags_over_it():
    setup = ['echo "é \\ 🙂"\nmodule load cuda']
    saved = choose({"on": "slurm", "nodes": 4, "account": "lab", "setup": setup}, None)
    save_profile("cluster", saved)
    assert choose({}, "cluster") == saved
    assert choose({"nodes": 2, "setup": ["true"]}, "cluster") == Placement(
        "slurm", (*setup, "true"), nodes=2, account="lab"
    )


def test_a_profile_as_people_write_it(tmp_path):
    text = '\ufeffon = "Slurm"\r\ngpus-per-node = "4"\r\ntime = 12:00:00\r\naccount = 1234\r\nsetup = "true"\r\n'
    (tmp_path / "lab.toml").write_bytes(text.encode())
    expected = Placement("slurm", ("true",), gpus_per_node=4, time="12:00:00", account="1234")
    assert choose({}, str(tmp_path / "lab.toml")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("partiton = 'a'", "Did you mean partition"), ("on = slurm", "in quotes"), ("nodes = 1.5", "whole number"),
     ('partition = "a\\ntouch b"', "one line"), ("setup = [true]", "list of text")],
)  # fmt: skip
def test_a_bad_profile_is_named(tmp_path, text, message):
    (tmp_path / "lab.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        choose({"on": "slurm"}, str(tmp_path / "lab.toml"))


def test_a_request_tells_an_option_at_its_default_from_one_that_was_not_given():
    assert not JobRequest.of({"on": None, "wait": False, "check_data": True}).asked_for
    save_profile("patient", choose({"on": "local", "max_restarts": 9}, None))
    job = JobRequest.of({"profile": "patient", "max_restarts": 2, "nodes": None})
    assert job.asked_for and choose(job.flags, job.profile) == Placement("local")


def request(**options):
    return directives(complete(Placement("slurm", **options)), RunFolder("/runs/one"))


def test_cores_and_memory_follow_the_gpus():
    assert {"--gpus-per-node=4", "--cpus-per-task=32", "--mem=131072M", "--ntasks-per-node=1"} <= set(
        request(gpus_per_node=4)
    )
    assert {"--cpus-per-task=6", "--mem=20480M"} <= set(request(gpus_per_node=2, cpus_per_gpu=3, mem_per_gpu="10GB"))


def test_other_sbatch_options_replace_the_defaults_that_they_clash_with():
    lines = request(sbatch=("--gres=gpu:h100:2", "mem-per-cpu 4G", "-C a|b", "--exclusive"))
    assert {"--gres=gpu:h100:2", "--mem-per-cpu=4G", '-C "a|b"', "--exclusive", "--cpus-per-task=16"} <= set(lines)
    assert not [line for line in lines if line.startswith(("--gpus-per-node", "--mem="))]


@pytest.mark.parametrize(
    ("time", "seconds"), [("2", 30), ("1:30", 30), ("0:04:00", 60), ("1-0", 180), ("UNLIMITED", 180)]
)
def test_the_warning_comes_within_the_time_limit(time, seconds):
    assert f"--signal=B:USR1@{seconds}" in request(time=time)


@pytest.mark.parametrize(
    "options",
    [{"time": "4h"}, {"time": "2", "save_seconds": 120}, {"sbatch": ("--gpus-per-task=1",)}, {"mem_per_gpu": "lots"},
     {"sbatch": ("--gres=gpu:2",), "gpus_per_node": 4}],
)  # fmt: skip
def test_requests_that_cannot_work_are_refused(options):
    with pytest.raises(InputError):
        request(**options)
