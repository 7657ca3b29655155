"""The parts of `gpu_check.py`. Each runs ocl's commands or a benchmark in other processes, and returns its figures."""

import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from ocl.errors import StoppedError
from ocl.model.compute import INTERPRET_VARIABLE
from ocl.runs.files import read_rows

Figures = dict[str, Any]
OCL = "-P", "-m", "ocl"
TINY = "model.width=16", "model.depth=2", "model.heads=2", "model.patch_size=8", "data.image_size=32"


class PartError(Exception):
    def __init__(self, message: str, figures: Figures | None = None) -> None:
        super().__init__(message)
        self.figures = figures or {}


@dataclass
class Check:
    """What the parts share. No command may run past `deadline`."""

    scratch: Path
    is_rehearsal: bool
    own_photos: str | None
    cifar10: str
    deadline: float = float("inf")

    def sized(self, batch: int) -> list[str]:
        """The settings for this batch. A rehearsal has a tiny model, and a batch that is 32 times smaller."""
        return [*TINY, f"train.batch_size={batch // 32}"] if self.is_rehearsal else [f"train.batch_size={batch}"]

    @functools.cached_property
    def photos(self) -> str:
        if self.own_photos:
            return self.own_photos
        from sklearn.datasets import load_sample_image

        rng, train = np.random.default_rng(0), 32 if self.is_rehearsal else 2048
        for name in ("china", "flower"):
            photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
            for split, count in {"train": train, "val": train // 8}.items():
                (folder := self.scratch / "photos" / split / name).mkdir(parents=True)
                for number, (left, top) in enumerate(rng.integers((240, 127), size=(count, 2)).tolist()):
                    photo.crop((left, top, left + 400, top + 300)).save(folder / f"{number}.jpg", quality=90)
        return str(self.scratch / "photos")

    def run(
        self,
        *words: object,
        status: int = 0,
        env: Mapping[str, str] | None = None,
        stop_when: Callable[[], object] | None = None,
    ) -> Figures:
        """Runs Python, and returns what it prints with `--json`. It is sent SIGTERM once `stop_when` is true."""
        with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+", errors="replace") as messages:
            command = [sys.executable, *map(str, words), "--json"]
            process = subprocess.Popen(command, stdout=printed, stderr=messages, env={**os.environ, **(env or {})})
            while process.poll() is None and time.monotonic() < self.deadline:
                if stop_when and stop_when():
                    process.send_signal(signal.SIGTERM)
                    stop_when = None
                time.sleep(0.02)
            if is_late := process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()
            printed.seek(0)
            messages.seek(0)
            output, last_lines = printed.read(), "".join(messages.readlines()[-12:])
        if is_late or process.returncode != status:
            ending = "ran out of time" if is_late else f"ended with status {process.returncode} and not {status}"
            raise PartError(f"`{' '.join(command[1:])}` {ending}.\n{last_lines}".strip(), {"output": output})
        return json.loads(output or "{}")


def at_least(figure: str, value: float, bound: float) -> Figures:
    return {"figure": figure, "value": value, "bound": f"at least {bound}", "met": value >= bound}


def at_most(figure: str, value: float, bound: float) -> Figures:
    return {"figure": figure, "value": value, "bound": f"at most {bound}", "met": value <= bound}


def kernels(check: Check) -> Figures:
    env = {INTERPRET_VARIABLE: "1"} if check.is_rehearsal else {}
    return check.run(Path(__file__).with_name("kernels.py"), "vit_b16", *check.sized(512), env=env)


def train(check: Check) -> Figures:
    """Trains ViT-B/16 from JPEGs, stops it with a signal, and resumes it."""
    run = check.scratch / "train"
    settings = f"data.source={check.photos}", "data.on_device=false", "train.steps=100", "log.every_steps=1"
    small_monitor = "monitor.bank_size=512", "monitor.query_size=256"
    command = *OCL, "pretrain", "vit_b16", "--workdir", run, *settings, *small_monitor, *check.sized(512)

    def losses() -> list[float]:
        return [row["loss"] for row in read_rows(run / "metrics.jsonl") if "loss" in row]

    check.run(*command, status=StoppedError.status, stop_when=losses)
    result, ledger = check.run(*command), check.run(*OCL, "ledger", run)
    first, second = ledger["attempt_details"]
    restart = second["seconds"]["startup"] + second["seconds"]["compiling"]
    early, late = statistics.mean(losses()[:10]), statistics.mean(losses()[-10:])
    figures = {"first_losses": early, "last_losses": late, "knn_top1": result["knn_top1"], "kernels": first["kernels"]}
    figures |= {"resumed_at": second["first_step"], "restart_seconds": restart}
    if ledger["steps_lost"] or len(losses()) != result["step"] or second["first_step"] != first["last_step"]:
        raise PartError("The resumed run did not continue from the step at which it was stopped.", figures)
    if late >= early:
        raise PartError("The loss did not fall.", figures)
    return figures | {"targets": [at_most("A restart's time to its first step, in seconds,", restart, 20)]}


def beside_the_peer(recipe: str, batch: int, check: Check) -> Figures:
    env = {"TORCH_COMPILE_DISABLE": "1"} if check.is_rehearsal else {}  # compiling the peer takes minutes on a CPU
    result = check.run(Path(__file__).with_name("step.py"), recipe, *check.sized(batch), env=env)
    targets = [at_least("The speed over the peer's", result["ratio"], 1.3)]
    if result["memory_ratio"]:
        targets.append(at_most("The memory over the peer's", result["memory_ratio"], 1))
    return result | {"targets": targets}


def packed_input(check: Check) -> Figures:
    packed = check.scratch / "packed"
    check.run(*OCL, "data", "pack", check.photos, "--out", packed, "--short-side", 256)
    result = _bench(check, "vit_b16", f"data.source={packed}", "data.on_device=false", *check.sized(512))
    share = result["images_per_second"] / result["step_images_per_second"]
    return result | {"cores": os.cpu_count(), "targets": [at_least("The speed over the step's own", share, 0.9)]}


def microbatches(check: Check) -> Figures:
    microbatch = check.sized(256)[-1].replace("batch_size", "microbatch_size")
    plain, large = _bench(check, "vit_l16", *check.sized(256)), _bench(check, "vit_l16", *check.sized(8192), microbatch)
    share = large["step_images_per_second"] / plain["step_images_per_second"]
    return {"plain": plain, "large": large, "targets": [at_least("The speed over the plain step's", share, 0.7)]}


def bfloat16(check: Check) -> Figures:
    scores = {dtype: _on_cifar10(check, "cifar10", f"model.dtype={dtype}") for dtype in ("float32", "bfloat16")}
    gap = abs(scores["float32"]["knn_top1"] - scores["bfloat16"]["knn_top1"])
    return scores | {"targets": [at_most("The gap in kNN accuracy", gap, 1)]}


def ocl_plus(check: Check) -> Figures:
    scores = _on_cifar10(check, "cifar10", "objective.name=ocl_plus")
    return scores | {"targets": [at_least("The kNN accuracy", scores["knn_top1"], 72)]}


def cifar10_best(check: Check) -> Figures:
    scores = _on_cifar10(check, "cifar10_best", seeds=1)
    accuracy, minutes = scores["linear_top1"], 60 * scores["wall_hours"]
    targets = [at_least("The linear probe's accuracy", accuracy, 80), at_most("The time in minutes", minutes, 5)]
    return scores | {"targets": targets}


def _bench(check: Check, *words: str) -> Figures:
    return check.run(*OCL, "bench", *words, "--seconds", 0.1 if check.is_rehearsal else 20)


def _on_cifar10(check: Check, recipe: str, *settings: str, seeds: int = 3) -> Figures:
    """The means over seeds, and each run's own figures."""
    data = [f"data.source={check.cifar10}"]
    if check.is_rehearsal:
        data, seeds = [f"data.source={check.photos}", "train.steps=2", *check.sized(512), "model.depth=1"], 1
    command = *OCL, "pretrain", recipe, *settings, *data, "eval.at_end=true", "monitor.every_steps=0"
    results = [
        check.run(*command, f"seed={seed}", "--workdir", tempfile.mkdtemp(dir=check.scratch)) for seed in range(seeds)
    ]
    if results[0]["knn_top1"] is None:
        raise PartError(f"{check.cifar10} has no labelled test split to score on.")
    runs = [{key: result[key] for key in ("knn_top1", "linear_top1", "wall_hours")} for result in results]
    return {key: statistics.mean(run[key] for run in runs) for key in runs[0]} | {"runs": runs}


PARTS: dict[str, Callable[[Check], Figures]] = {
    "kernels": kernels,
    "vit_b16": functools.partial(beside_the_peer, "vit_b16", 512),
    "train": train,
    "vit_l16": functools.partial(beside_the_peer, "vit_l16", 256),
    "input": packed_input,
    "microbatches": microbatches,
    "bfloat16": bfloat16,
    "ocl_plus": ocl_plus,
    "cifar10_best": cifar10_best,
}
QUICK = list(PARTS)[:3]
