import pytest

from ocl.runs.clock import PHASES
from ocl.runs.cost import own_cost
from ocl.runs.ledger import Attempt


def attempt(first, last, steps_hours, other_hours=0.0, **more):
    seconds = dict.fromkeys(PHASES, 0.0) | {"steps": 3600 * steps_hours, "startup": 3600 * other_hours}
    hardware = {"devices": 4, "platform": "gpu", "device_kind": "A100", "peak_tflops": 100.0}
    flops = {"nominal_flops_per_step": 8 * 10**15, "executed_flops_per_step": 72 * 10**14}
    return Attempt(1, "", 0, 0, ["host"], first, last, 10, seconds=seconds, **hardware | flops | more)


def test_work_after_the_checkpoint_is_lost_but_still_paid_for():
    cost = own_cost([attempt(0, 100, 1.0, 0.5, queue_seconds=7200), attempt(60, 160, 1.0, 0.5)])
    assert {name: cost[name] for name in ("wall_hours", "device_hours", "gpu_hours", "queue_hours")} == {
        "wall_hours": 3, "device_hours": 12, "gpu_hours": 12, "queue_hours": 2,
    }  # fmt: skip
    assert (cost["steps"], cost["steps_lost"], cost["images_seen"]) == (160, 40, 1600)
    assert (cost["lost_hours"], cost["goodput"]) == pytest.approx((0.4, 1.6 / 3))
    assert (cost["nominal_flops"], cost["executed_flops"]) == (160 * 8 * 10**15, 200 * 72 * 10**14)
    assert cost["utilisation"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("spans", "kept", "lost"),
    [
        ([(0, 48), (50, 80)], 80, 0),  # saved after its last heartbeat
        ([(0, 50), (50, 70), (20, 80)], 80, 50),  # a damaged checkpoint undoes two attempts
        ([(500, 500), (500, 600)], 100, 0),  # a fork
    ],
)
def test_each_step_is_kept_once(spans, kept, lost):
    cost = own_cost([attempt(first, last, 1.0) for first, last in spans])
    assert (cost["steps"], cost["steps_lost"]) == (kept, lost)


def test_a_fork_that_died_before_it_knew_its_step_gains_nothing():
    assert own_cost([attempt(0, 0, 0.0, 0.1, devices=0), attempt(41_000, 41_010, 1.0)])["steps"] == 10


def test_only_gpus_count_as_gpu_hours():
    cost = own_cost([attempt(0, 1, 1.0, platform=name, peak_tflops=None) for name in ("cpu", "tpu")])
    assert (cost["device_hours"], cost["gpu_hours"], cost["utilisation"]) == (8, 0, None)
