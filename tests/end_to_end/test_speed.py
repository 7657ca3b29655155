"""What makes a run quicker to restart, and what tells how quick it is."""

import gzip
import json
import shutil

import pytest

from tests.support.commands import CHEAP, TINY, here, numbers, ocl

pytestmark = pytest.mark.slow
OWN_CACHE = {"JAX_COMPILATION_CACHE_DIR": "", "JAX_LOG_COMPILES": "1"}
HIT = "cache hit for 'jit_step'"


def test_a_restart_does_not_compile_even_after_a_move_or_a_torn_write(tmp_path, workdir):
    def restart(folder):
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        return ocl("pretrain", "digits", "--workdir", folder, *CHEAP, "train.steps=3", env=OWN_CACHE).stderr

    assert HIT not in restart(workdir)
    first, (entry,) = numbers(workdir), workdir.glob("compiled/jit_step-*")
    entry.write_bytes(entry.read_bytes()[:100])  # as a kill leaves it: cut short, and not yet listed
    (workdir / "compiled/whole.json").unlink()
    assert "Error reading" not in restart(workdir)
    moved = workdir.rename(tmp_path / "moved")
    assert HIT in restart(moved)
    assert numbers(moved) == first


def test_a_trace_holds_five_steps_of_a_live_run(workdir):
    done = ocl("pretrain", "digits", "--workdir", workdir, *TINY, "train.steps=20", "log.profile_at_step=4")
    (trace,) = workdir.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    operations = [event["args"] for event in events if event.get("args", {}).get("hlo_module") == "jit_step"]
    assert len({operation["run_id"] for operation in operations}) == 5
    assert str(trace.parents[1]) in done.stderr


def test_bench_projects_the_run_from_the_speed_that_it_measures():
    result = here("bench", "digits", *TINY, "train.epochs=10", "log.peak_tflops=0.5", "--seconds", "0.1")
    assert min(result[f"{name}images_per_second"] for name in ("step_", "input_", "")) > 0
    assert result["projected_wall_hours"] == pytest.approx(10 * (1300 // 16) * 16 / result["images_per_second"] / 3600)
    assert (result["projected_device_hours"], result["projected_gpu_hours"]) == (4 * result["projected_wall_hours"], 0)
    flops = here("plan", "digits", *TINY, "train.epochs=10")["executed_flops"]
    assert result["utilisation"] == pytest.approx(flops / (result["projected_device_hours"] * 3600 * 0.5e12))


def test_bench_says_that_absent_data_was_not_measured(tmp_path):
    printed = ocl("bench", "cifar10", *TINY, "--seconds", "0", cwd=tmp_path).stdout
    assert "not measured" in printed and "wall-clock hours" in printed
    assert list(tmp_path.iterdir()) == []


def test_plan_suggests_a_microbatch_with_which_the_paper_s_model_fits_one_gpu():
    command = "plan", "vit_l16", "--gpus", "1", "--gpu-memory", "40", "train.batch_size=8192"
    plan = here(*command)
    assert not plan["fits"] and plan["suggested_settings"] == {
        "train.microbatch_size": plan["suggested_microbatch_size"]
    }
    sizes = plan["suggested_microbatch_size"], 2 * plan["suggested_microbatch_size"]
    assert [here(*command, f"train.microbatch_size={size}")["fits"] for size in sizes] == [True, False]
