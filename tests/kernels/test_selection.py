"""Real runs whose kernels are tried in Pallas's interpreter, with faults planted in them."""

import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support import images
from tests.support.commands import SHARED, attempts, has_ended, metrics, ocl, places, until

pytestmark = pytest.mark.slow
RECIPE = Path(images.__file__).with_name("faults") / "recipe.py"
SMALL = [
    "model.width=16", "model.depth=2", "model.heads=2", "model.patch_size=8", "data.image_size=32", "data.crop=true",
    "train.batch_size=16", "train.steps=6", "log.every_steps=1", "monitor.every_steps=0",
]  # fmt: skip
PLAIN = {"model.attention": "xla", "model.long_attention": "xla", "model.fusions": "xla"}
OURS = PLAIN | {"model.attention": "pallas", "model.fusions": "pallas_matmul"}


def planted(cache, **faults):
    return {"OCL_INTERPRET_KERNELS": "1", "FAULTS": json.dumps(faults), "XDG_CACHE_HOME": str(cache)}


def curves(workdir):
    return [row[name] for row in metrics(workdir) for name in ("loss", "grad_norm")]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """It trains on Imagenette where that is at hand, and otherwise on tiles of two photographs."""
    data = SHARED / "data/imagenette"
    data = data if data.exists() else images.write_folder(tmp_path_factory.mktemp("photos"))
    return "pretrain", RECIPE, f"data.source={data}", *SMALL, "--workdir"


@pytest.fixture(scope="module")
def reference(command, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference") / "run"
    assert "Checking" not in ocl(*command, workdir).stderr  # on a CPU there is nothing to choose from
    assert attempts(workdir)[0]["kernels"] == PLAIN and len(curves(workdir)) == 12
    return pytest.approx(curves(workdir), abs=1e-4)


@pytest.mark.smoke
def test_all_ranks_train_with_the_first_ranks_choice_and_match_plain_jax(command, reference, start, tmp_path):
    """Left to itself, the second rank would choose XLA."""
    timings = [["pallas_matmul", "pallas"], ["xla"]]
    ranks = [
        start(
            *command,
            tmp_path / "run",
            env=place | planted(tmp_path / f"{n}", fastest=fastest, log=f"{tmp_path}/{n}.log"),
        )
        for n, (place, fastest) in enumerate(zip(places(2), timings, strict=True))
    ]
    for rank in ranks:
        assert "warning" not in rank.ends_with(0, within=240)
    assert attempts(tmp_path / "run")[0]["kernels"] == OURS
    assert set((tmp_path / "1.log").read_text().split()) == {"attention", "mlp"}
    assert curves(tmp_path / "run") == reference


def test_a_wrong_a_crashing_and_a_hanging_kernel_are_each_dropped_and_remembered(command, reference, tmp_path):
    faults = {"attention": "wrong", "gelu": "crash", "mlp": "hang", "fastest": ["pallas_matmul", "pallas"]}
    env, limit = planted(tmp_path / "cache", **faults), "watchdog.kernel_seconds=40"
    workdir = tmp_path / "run"
    for is_first_start in (True, False):
        shutil.rmtree(workdir / "checkpoints", ignore_errors=True)  # so that the second start trains again
        said = ocl(*command, workdir, limit, env=env).stderr
        wrong, hung, crashed = (line for line in said.splitlines() if "warning" in line)
        assert "model.attention=pallas is not used, because it is wrong: the gradient of " in wrong
        assert "model.fusions=pallas_matmul is not used, because it did not finish in 40 s" in hung
        assert "model.fusions=pallas is not used, because it crashed with SIGSEGV" in crashed
        assert ("Checking and timing" in said) == is_first_start
        assert wrong.removeprefix("ocl: warning: ") in (workdir / "logs/train.log").read_text()
        assert attempts(workdir)[-1]["kernels"] == PLAIN and curves(workdir) == reference


def test_a_given_kernel_wins_and_one_that_cannot_compile_is_dropped(command, reference, workdir, tmp_path):
    env = planted(tmp_path / "cache", attention="uncompilable", fastest=["xla"])
    said = ocl(*command, workdir, "model.fusions=pallas", env=env).stderr
    assert "model.attention=pallas is not used, because it failed with NotImplementedError: no lowering" in said
    assert attempts(workdir)[0]["kernels"] == PLAIN | {"model.fusions": "pallas"} and curves(workdir) == reference


@pytest.mark.parametrize(
    ("faults", "given", "words"),
    [
        ({"triton": "gone"}, ["model.attention=pallas"], "no Triton back end"),
        ({"fastest": "none runs"}, ["model.fusions=xla"], "cannot be checked"),
    ],
)
def test_a_run_trains_where_no_kernel_can_be_tried(command, reference, workdir, tmp_path, faults, given, words):
    said = ocl(*command, workdir, *given, env=planted(tmp_path / "cache", **faults)).stderr
    assert said.count(words) == 1 and not (tmp_path / "cache/ocl").exists()
    assert attempts(workdir)[0]["kernels"] == PLAIN and curves(workdir) == reference


def test_a_signal_during_a_trial_stops_the_run_and_blames_no_kernel(command, start, workdir, tmp_path):
    log = tmp_path / "traced"
    run = start(*command, workdir, env=planted(tmp_path / "cache", attention="hang", log=str(log)))
    until(log.exists)
    children = psutil.Process(run.process.pid).children()
    run.signal_group(signal.SIGTERM)
    assert "warning" not in run.ends_with(75)
    assert children and all(map(has_ended, children)) and not (tmp_path / "cache/ocl").exists()
    assert attempts(workdir)[0]["outcome"] == "preempted"
