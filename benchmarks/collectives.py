"""What a step sends between devices, read from the program that XLA compiles for emulated ones. Nothing is run.

    python benchmarks/collectives.py                                  ViT-L/16 at batch 2,048, on 8 and on 64
    python benchmarks/collectives.py train.shard_weights=true
    python benchmarks/collectives.py --images-per-second 2000         adds a projection of the whole run

It fails if anything moves that has not the size of a weight, of the embeddings or of a single number.
"""

import argparse
import collections
import json
import math
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from ocl.config.recipes import load_settings
from ocl.config.schedule import Schedule
from ocl.config.settings import Settings
from ocl.objectives.table import objective_of
from ocl.plan import with_data
from ocl.train.mesh import Devices
from ocl.train.step import TrainState, compile_step

_COLLECTIVE = re.compile(r" = (.*?) (all-[a-z]+|all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\(")
_ARRAY = re.compile(r"(?:[a-z]+(\d+)|pred)\[([\d,]*)\]")
_PER_NODE = 8


def collectives(program: str, devices: int) -> Iterator[tuple[str, list[int], int]]:
    """Each array that a collective gives, and the bytes that a device sends for it around a ring."""
    for results, kind in _COLLECTIVE.findall(program):
        for bits, sizes in _ARRAY.findall(results):
            shape = [int(size) for size in sizes.split(",") if size]
            whole = math.prod(shape) * int(bits or 8) // 8 * (devices if kind == "reduce-scatter" else 1)
            yield kind, shape, (2 if kind == "all-reduce" else 1) * whole * (devices - 1) // devices


def traffic(program: str, settings: Settings, devices: int, weight_sizes: Collection[int]) -> dict[str, int]:
    """The bytes that each device sends in a step, by what they are."""
    batch, width = settings.train.batch_size, settings.head_widths[-1]
    sent: dict[str, int] = collections.Counter()
    for kind, shape, size in collectives(program, devices):
        values = math.prod(shape) * (devices if kind == "reduce-scatter" else 1)
        if values == 2 * batch * width and 2 in shape:
            sent["embeddings"] += size
        elif values in weight_sizes:
            sent["weights" if kind == "all-gather" else "gradients"] += size
        else:
            sent["scalars" if values == 1 else f"other: {kind} of {shape}"] += size
    return dict(sent)


def measure(settings: Settings, schedule: Schedule, count: int) -> dict[str, int]:
    devices = Devices(jax.devices()[:count])
    objective = objective_of(devices.with_choices(settings))
    params = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), objective.initial_params())
    program = compile_step(objective, devices, schedule, TrainState(np.int32(0), params, params, params)).as_text()
    return traffic(program, settings, count, {weight.size for weight in jax.tree.leaves(params)})


def project(settings: Settings, schedule: Schedule, count: int, sent: int, options: Any) -> dict[str, float]:
    """Each device keeps one GPU's speed, and no communication is hidden behind the work."""
    link = options.within_node if count <= _PER_NODE else options.between_nodes
    working, sending = settings.train.batch_size / count / options.images_per_second, sent / (link * 1e9)
    hours = schedule.steps * (working + sending) / 3600
    return {"work_ms": 1e3 * working, "sending_ms": 1e3 * sending, "wall_hours": hours, "gpu_hours": hours * count}


def _in_words(results: dict[int, dict[str, Any]]) -> Iterator[str]:
    for count, result in results.items():
        parts = (f"{size / 1e6:,.1f} MB of {name}" for name, size in result["bytes_sent"].items())
        yield f"Each of {count} devices sends {', '.join(parts)}."
        if "projection" in result:
            yield "  Projected: " + ", ".join(f"{name} {value:,.1f}" for name, value in result["projection"].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--recipe", default="vit_l16")
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--images-per-second", type=float, help="one GPU's step, as `ocl bench` gives it")
    parser.add_argument("--within-node", type=float, default=200, help="GB/s that each of up to 8 GPUs can send")
    parser.add_argument("--between-nodes", type=float, default=40, help="the same for more")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(options.devices))
    settings, schedule, _ = with_data(load_settings(options.recipe, options.overrides))

    results: dict[int, dict[str, Any]] = {}
    for count in options.devices:
        results[count] = {"bytes_sent": (sent := measure(settings, schedule, count))}
        if options.images_per_second:
            results[count]["projection"] = project(settings, schedule, count, sum(sent.values()), options)
    print(json.dumps(results, indent=2) if options.json else "\n".join(_in_words(results)))
    sys.exit(any(name.startswith("other") for result in results.values() for name in result["bytes_sent"]))


if __name__ == "__main__":
    main()
