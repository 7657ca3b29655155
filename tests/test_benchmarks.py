import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import numpy_ocl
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
    _, expected = numpy_ocl.cls_and_loss(weights, images, visible.reshape(8, 2, 6), backbone.shape, 1 / 64)
    assert peer.loss(torch.tensor(images), torch.tensor(visible)).item() == pytest.approx(expected, 1e-5)


def test_the_step_benchmark_times_both_sides(monkeypatch):
    # Compiling the peer takes minutes on a CPU, and only its speed depends on that.
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    command = [sys.executable, BENCHMARKS / "step.py", "digits", "train.batch_size=8", "--steps", "1", "--json"]
    result = json.loads(subprocess.check_output(command))
    assert result["ratio"] == result["ocl"]["images_per_second"] / result["peer"]["images_per_second"] > 0
