"""Times ocl's training step beside timm with torch.compile, on one device, in one run.

    python benchmarks/step.py                                       ViT-B/16 at batch 512: for a GPU
    python benchmarks/step.py vit_l16 train.batch_size=256
    python benchmarks/step.py vit_b16 model.attention=cudnn model.fusions=xla        without ocl's own kernels
    python benchmarks/step.py cifar10 train.batch_size=64           small enough for a CPU

A step is the masks, both views' forward and backward passes, the loss and AdamW, on images that are already
on the device. Each side runs in its own process, so that each has the device's memory to itself.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import UInt8

from ocl.config.recipes import load_settings
from ocl.config.schedule import Schedule
from ocl.config.settings import Settings
from ocl.config.values import specs_for
from ocl.data.survey import with_statistics

Result = dict[str, Any]
WARM_UP_STEPS, ROUNDS = 4, 5
_PEER_READS = ("objective.mask_ratio", "objective.kappa", "objective.temperature", "objective.contrast_size")


def random_images(settings: Settings) -> UInt8[np.ndarray, "batch size size 3"]:
    size = settings.data.image_size
    return np.random.default_rng(0).integers(256, size=(settings.train.batch_size, size, size, 3), dtype=np.uint8)


def measure(step: Callable[[], Any], batch_size: int, steps: int) -> Result:
    """The median round. `step` returns the loss, and reading that waits for the device."""

    def timed(count: int) -> tuple[float, float]:
        began = time.perf_counter()
        losses = [step() for _ in range(count)]
        loss = float(losses[-1])
        return time.perf_counter() - began, loss

    first, _ = timed(1)
    timed(WARM_UP_STEPS)
    rounds = [timed(steps) for _ in range(ROUNDS)]
    speeds = [steps * batch_size / seconds for seconds, _ in rounds]
    if not np.isfinite(rounds[-1][1]):
        raise ArithmeticError("The loss is not finite, so the timing means nothing.")
    return {"images_per_second": statistics.median(speeds), "range": [min(speeds), max(speeds)], "first_step_s": first}


def time_ocl(settings: Settings, steps: int) -> Result:
    import jax

    from ocl.distributed.mesh import Devices
    from ocl.objectives.registry import create_objective
    from ocl.tools.synthetic import SyntheticStep
    from ocl.train.kernels.selection import select_kernels

    devices = Devices([Devices().mesh.devices[0]])  # the inner call sets JAX up as training does
    settings = devices.with_dtype(settings)
    kernels = select_kernels(settings, devices)
    step = SyntheticStep(
        create_objective(settings.replace(kernels)), devices, Schedule.of(settings, 1000 * settings.train.batch_size)
    )
    result = measure(step, settings.train.batch_size, steps)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return result | {
        "first_step_s": result["first_step_s"] + step.compile_seconds,
        "peak_gib": peak and peak / 2**30,
        "device": devices.kind,
        "platform": devices.platform,
        "dtype": settings.model.dtype,
        "kernels": kernels,
    }


def time_peer(settings: Settings, steps: int, platform: str, dtype: str) -> Result:
    import torch
    from timm_peer import PeerTrainer

    on_gpu = platform == "gpu"
    trainer = PeerTrainer(settings, "cuda" if on_gpu else "cpu", dtype)
    images = torch.from_numpy(random_images(settings)).to(trainer.device)
    result = measure(lambda: trainer.step(images), settings.train.batch_size, steps)
    return result | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None}


def alone(side: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(side, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="vit_b16")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=8, help=f"steps in each of {ROUNDS} timed rounds")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    settings = with_statistics(load_settings(arguments.recipe, ["train.batch_size=512", *arguments.overrides]), 3)
    plain = {
        key: spec.default
        for key, spec in specs_for().items()
        if key.startswith("objective.") or key == "train.optimizer"
    }
    if any(value != plain.get(key, value) and key not in _PEER_READS for key, value in settings.used().items()):
        parser.error("The peer has only the paper's objective, with none of its options.")

    ours = alone(time_ocl, settings, arguments.steps)
    peer = alone(time_peer, settings, arguments.steps, ours["platform"], ours["dtype"])
    ratio = ours["images_per_second"] / peer["images_per_second"]
    memory_ratio = ours["peak_gib"] and ours["peak_gib"] / peer["peak_gib"]
    if arguments.json:
        print(json.dumps({"ratio": ratio, "memory_ratio": memory_ratio, "ocl": ours, "peer": peer}, indent=2))
        return
    print(f"{arguments.recipe}, batch {settings.train.batch_size}, {ours['dtype']}, on {ours['device']}")
    for name, side in {"ocl": ours, "timm + torch.compile": peer}.items():
        memory = f", {side['peak_gib']:.1f} GiB" if side["peak_gib"] else ""
        speed = "{:,.0f} images/s ({:,.0f} to {:,.0f})".format(side["images_per_second"], *side["range"])
        print(f"{name:21} {speed}, first step {side['first_step_s']:.0f} s{memory}")
    print(f"{'ratio':21} {ratio:.2f}")


if __name__ == "__main__":
    main()
