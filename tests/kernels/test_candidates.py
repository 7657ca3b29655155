from types import SimpleNamespace

import pytest

from ocl.config.recipes import load_settings
from ocl.config.settings import KERNEL_SETTINGS
from ocl.data.survey import with_statistics
from ocl.distributed.mesh import Devices
from ocl.errors import InputError
from ocl.model.compute import Compute
from ocl.train.kernels import selection
from ocl.train.kernels.candidates import assume_fastest, workloads
from ocl.train.kernels.selection import options_on, select_kernels
from ocl.train.kernels.trial import TOLERANCE, Measurement, measure
from ocl.train.kernels.worker import TrialError
from tests.support.models import small_settings

ALL_FUSIONS = "xla pallas pallas_matmul"


def vit_b16(*overrides):
    return with_statistics(load_settings("vit_b16", ["model.dtype=bfloat16", *overrides]), 3)


def gpu(generation=9, kind="NVIDIA H100", count=8, runtime_version="cuda 13"):
    return SimpleNamespace(
        cuda_generation=generation, kind=kind, count=count, runtime_version=runtime_version, local_gpu=0
    )


@pytest.mark.parametrize(
    ("overrides", "generation", "expected"),
    [
        ([], 9, ["xla cudnn pallas", "xla cudnn", ALL_FUSIONS]),
        ([], 7, ["xla", "xla", "xla"]),
        (["model.attention=xla"], 9, ["xla", "xla", ALL_FUSIONS]),
        (["model.attention=cudnn", "model.fusions=xla"], 8, ["cudnn", "cudnn", "xla"]),
        (["model.attention=pallas"], 9, ["pallas", "xla cudnn", ALL_FUSIONS]),
        (["model.long_attention=xla"], 9, ["xla cudnn pallas", "xla", ALL_FUSIONS]),
        (["objective.name=finetune"], 9, ["xla", "xla cudnn", ALL_FUSIONS]),  # it has no short sequence
        (["model.dtype=float32", "objective.mask_ratio=0.5"], 9, ["xla pallas", "xla", "xla pallas_matmul pallas"]),
    ],
)
def test_the_candidates_follow_the_gpu_the_shapes_and_what_was_given(overrides, generation, expected):
    assert list(map(" ".join, options_on(vit_b16(*overrides), gpu(generation)).values())) == expected


def test_the_workloads_are_one_devices_microbatch_and_its_monitor():
    def sizes(*overrides):
        return [(each.sequences, each.tokens, each.shape.width) for each in workloads(vit_b16(*overrides), 4)]

    assert sizes() == [(1024, 69, 768), (256, 197, 768)]
    assert sizes("objective.name=mae", "train.microbatch_size=64") == [(64, 50, 768), (64, 197, 512), (64, 197, 768)]
    assert sizes("objective.name=linear", "finetune.pool=cls", "train.batch_size=16384") == [(288, 197, 768)]  # capped


def test_a_plan_for_absent_gpus_assumes_our_kernels_unless_told_otherwise():
    assert Compute.of(assume_fastest(vit_b16()))[:4] == ("bfloat16", "pallas", "cudnn", "pallas_matmul")
    assert Compute.of(assume_fastest(vit_b16("model.attention=xla")))[1:3] == ("xla", "xla")


def test_the_cpu_gets_float32_and_plain_jax():
    devices = Devices()
    settings = devices.with_dtype(small_settings("model.attention=pallas", "model.fusions=pallas"))
    assert Compute.of(settings.replace(select_kernels(settings, devices))) == Compute("float32", "xla", "xla", "xla")
    for key in ("model.attention", "model.long_attention"):
        with pytest.raises(InputError, match=f"{key}=cudnn needs an NVIDIA GPU"):
            select_kernels(small_settings(f"{key}=cudnn"), devices)


def test_an_older_gpu_refuses_our_kernels():
    with pytest.raises(InputError, match="from Ampere on, and this is a Tesla T4"):
        options_on(vit_b16("model.fusions=pallas_matmul"), gpu(7, "Tesla T4"))


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """Stands in for a GPU, on which a longer name is a faster kernel. `outcome` may raise, or return an error."""
    trials = SimpleNamespace(calls=[], outcome=lambda kernel, work: 0)

    class Worker:
        is_running = False

        def __init__(self, *_):
            pass

        def measure(self, compute, work, seconds):
            kernel = max(compute[1:4], key=len)
            trials.calls.append((kernel, work[0].sequences))
            self.close()
            error = trials.outcome(kernel, work)
            self.is_running = True
            return Measurement(error, "the output", -len(kernel))

        def close(self):
            self.is_running = False

    monkeypatch.setattr(selection, "TrialWorker", Worker)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return trials


def test_a_wrong_kernel_stays_dropped_when_the_later_trials_cannot_run(trials, tmp_path):
    def outcome(kernel, work):
        if len(trials.calls) > 2:
            raise TrialError("it failed with CUDA_ERROR_DEVICE_UNAVAILABLE")
        return 9.0 if kernel == "cudnn" else 0

    trials.outcome = outcome
    assert select_kernels(vit_b16(), gpu(), tmp_path / "run") == dict.fromkeys(KERNEL_SETTINGS, "xla")
    assert not list(tmp_path.iterdir())


def test_where_nothing_can_be_tried_cudnn_is_used_as_it_is(trials):
    def outcome(kernel, work):
        raise TrialError("it failed with CUDA_ERROR_DEVICE_UNAVAILABLE")

    trials.outcome = outcome
    assert list(select_kernels(vit_b16(), gpu()).values()) == ["cudnn", "cudnn", "xla"]


def test_with_little_free_memory_all_candidates_are_tried_on_fewer_sequences(trials):
    def outcome(kernel, work):
        if work[0].sequences > 100:
            raise TrialError("it failed with RESOURCE_EXHAUSTED: Out of memory")
        return 0

    trials.outcome = outcome
    assert list(select_kernels(vit_b16(), gpu()).values()) == ["pallas", "cudnn", "pallas_matmul"]
    assert trials.calls[:4] == [("xla", 512), ("xla", 64), ("cudnn", 64), ("pallas", 64)]


@pytest.mark.parametrize(
    ("reason", "is_lasting"), [("it crashed with SIGSEGV", True), ("it crashed with SIGKILL", False)]
)
def test_a_failure_that_a_busy_machine_can_cause_stays_with_its_run(trials, tmp_path, reason, is_lasting):
    def outcome(kernel, work):
        if kernel == "pallas_matmul":
            raise TrialError(reason)
        return 0

    trials.outcome = outcome
    assert select_kernels(vit_b16(), gpu(), tmp_path / "run")["model.fusions"] == "pallas"
    trials.outcome = lambda kernel, work: 0
    assert select_kernels(vit_b16(), gpu(), tmp_path / "run")["model.fusions"] == "pallas"
    assert select_kernels(vit_b16(), gpu(), tmp_path / "other")["model.fusions"] == (
        "pallas" if is_lasting else "pallas_matmul"
    )


def test_trials_are_repeated_only_for_another_device_library_or_shape(trials, monkeypatch, tmp_path):
    def is_tried(settings, devices):
        before = len(trials.calls)
        assert list(select_kernels(settings, devices, tmp_path / "run").values()) == [
            "pallas",
            "cudnn",
            "pallas_matmul",
        ]
        return len(trials.calls) > before

    assert is_tried(vit_b16(), gpu())
    assert not is_tried(vit_b16("seed=1", "train.epochs=3"), gpu())
    assert not is_tried(vit_b16("train.batch_size=4096"), gpu(count=16))  # each GPU has as many rows
    for file in (tmp_path / "run").iterdir():
        file.write_text("{")
    assert not is_tried(vit_b16(), gpu())  # the user's cache still has it
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert not is_tried(vit_b16(), gpu())  # and so has the run, where no home can be written to
    assert is_tried(vit_b16(), gpu(kind="NVIDIA H200"))
    assert is_tried(vit_b16(), gpu(runtime_version="cuda 12"))
    assert is_tried(vit_b16("objective.mask_ratio=0.5"), gpu())


@pytest.mark.slow
def test_right_kernels_pass_the_check_in_bfloat16_with_room_to_spare():
    (workload, _) = workloads(vit_b16("train.batch_size=4", "model.width=256", "model.heads=4"), 1)
    ours = Compute("bfloat16", "pallas", fusions="pallas_matmul", interpret=True)
    for compute in (Compute("bfloat16"), ours):
        assert 1e-3 < measure(compute, [workload]).error < TOLERANCE["bfloat16"] / 2
