import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import numpy_ocl
from tests.support.commands import CHEAP_OBJECTIVE
from tests.support.forks import start_process
from tests.support.models import from_timm, pictures, small_backbone, small_settings

pytestmark = pytest.mark.slow
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_the_peer_computes_the_same_loss():
    import torch

    from benchmarks.timm_peer import PeerTrainer

    torch.manual_seed(0)
    settings = small_settings()
    peer, backbone = PeerTrainer(settings, "cpu", "float32", compiled=False), small_backbone(settings)
    for parameter in peer.vit.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    images, visible = pictures(8), np.array([np.random.default_rng(row).permutation(16)[:12] for row in range(8)])
    weights = from_timm(peer.vit.state_dict(), backbone)
    _, expected = numpy_ocl.cls_and_loss(weights, images, visible.reshape(8, 2, 6), backbone.config, 1 / 64)
    assert peer.loss(torch.tensor(images), torch.tensor(visible)).item() == pytest.approx(expected, 1e-5)


def script(name, *arguments):
    return subprocess.run([sys.executable, BENCHMARKS / name, *arguments], capture_output=True, text=True)


@pytest.fixture
def rehearse(monkeypatch, capsys):
    """Runs `gpu_check.py --rehearse` in this process, with a shallower model and with forks for its commands."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu_check
    import gpu_parts

    def popen(command, **options):
        return start_process([*command, CHEAP_OBJECTIVE] if "bench" in command else command, **options)

    monkeypatch.setattr(gpu_parts, "subprocess", SimpleNamespace(Popen=popen))
    monkeypatch.setattr(gpu_parts, "TINY", (*gpu_parts.TINY, "model.depth=1"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # The script sets this variable, which must be restored.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--rehearse", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            gpu_check.main()
        assert ending.value.code == 0, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "rest",
    [
        ["input"],
        pytest.param(["vit_l16", "microbatches", "bfloat16", "ocl_plus", "cifar10_best"], marks=pytest.mark.exhaustive),
    ],
    ids=" ".join,
)
def test_the_gpu_check_can_be_rehearsed_in_parts(rehearse, tmp_path, rest):
    """The quick parts run first. The others are then added to the same report."""
    out = tmp_path / "report.json"
    rehearse("--out", out)
    quick = json.loads(out.read_text())["parts"]
    assert list(quick) == ["kernels", "vit_b16", "train"]
    assert {row["kernel"] for row in quick["kernels"]["kernels"]} == {"xla", "pallas", "pallas_matmul"}
    assert 0 < quick["train"]["resumed_at"] < 100
    step = quick["vit_b16"]
    assert step["ratio"] == step["ocl"]["images_per_second"] / step["peer"]["images_per_second"] > 0

    rehearse("--out", out, *rest)
    report = json.loads(out.read_text())
    assert list(report["parts"]) == [*quick, *rest] and report["parts"]["train"] == quick["train"]
    assert report["passed"] and report["rehearsal"]
    assert not any("targets" in part for part in report["parts"].values())  # a rehearsal meets none, and misses none


def test_the_gpu_check_records_a_part_that_fails_and_goes_on(tmp_path):
    out = tmp_path / "report.json"
    done = script("gpu_check.py", "input", "ocl_plus", "--rehearse", "--photos", tmp_path / "absent", "--out", out)
    report = json.loads(out.read_text())
    assert done.returncode == 1 and not report["passed"]
    assert [("absent" in part["error"], part["passed"]) for part in report["parts"].values()] == [(True, False)] * 2


@pytest.mark.parametrize(("name", "words"), [("gpu_check.py", "finds no GPU"), ("kernels.py", "no kernel to choose")])
def test_a_check_of_the_gpu_refuses_to_pass_without_one(name, words):
    done = script(name)
    assert done.returncode == 2 and words in done.stderr
