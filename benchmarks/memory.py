"""The memory of the compiled step when the batch grows 8 times, with and without microbatches. Nothing is run.

    python benchmarks/memory.py                                       cifar10, from batch 512, in microbatches of 64
    python benchmarks/memory.py vit_l16 train.batch_size=1024 train.microbatch_size=256

`ratio` is the growth at a fixed microbatch, over that of the images and the embeddings with their gradients.
`ocl plan`'s estimate stands beside each figure.
"""

import argparse
import json
from typing import Any

import jax

from ocl.config.recipes import load_settings
from ocl.config.schedule import Schedule
from ocl.config.settings import Settings
from ocl.data.survey import with_statistics
from ocl.distributed.mesh import Devices
from ocl.objectives import OCL
from ocl.objectives.registry import create_objective
from ocl.train.kernels.selection import select_kernels
from ocl.train.memory import step_memory
from ocl.train.step import compile_step

GROWTH = 8


def measure(settings: Settings, devices: Devices) -> dict[str, Any]:
    objective, train = create_objective(settings), settings.train
    schedule = Schedule.of(settings, 100 * train.batch_size)
    used = compile_step(objective, devices, schedule).memory_analysis()
    compiled = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
    return {
        "batch": train.batch_size,
        "microbatch": train.microbatch_size,
        "bytes": compiled - used.alias_size_in_bytes,
        "estimate": step_memory(objective, 1).total,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="cifar10")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--json", action="store_true")
    options, devices = parser.parse_intermixed_args(), Devices(jax.devices()[:1])
    given = load_settings(options.recipe, ["train.microbatch_size=64", *options.overrides])
    settings, batch = devices.with_dtype(with_statistics(given, 3)), given.train.batch_size
    settings = settings.replace(select_kernels(settings, devices))

    rows = [
        measure(settings.replace({"train.batch_size": size, "train.microbatch_size": microbatch}), devices)
        for microbatch in (settings.train.microbatch_size, None)
        for size in (batch, GROWTH * batch)
    ]
    unavoidable = (GROWTH - 1) * batch * (3 * settings.input_size**2 + 2 * 2 * 4 * OCL(settings).head_widths[-1])
    ratio = (rows[1]["bytes"] - rows[0]["bytes"]) / unavoidable
    if options.json:
        print(json.dumps({"ratio": ratio, "images_and_embeddings_bytes": unavoidable, "steps": rows}, indent=2))
        return
    for row in rows:
        sizes = f"{row['bytes'] / 1e6:,.1f} MB compiled, {row['estimate'] / 1e6:,.1f} MB estimated"
        print(f"batch {row['batch']}, microbatch {row['microbatch']}: {sizes}")
    print(f"The images and embeddings grow by {unavoidable / 1e6:,.1f} MB, and the step by {ratio:.2f} times that.")


if __name__ == "__main__":
    main()
