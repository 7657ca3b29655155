"""Checks and times every kernel at a recipe's shapes, as a run's first start does, and shows all the figures.

    python benchmarks/kernels.py                                      ViT-B/16 at batch 512
    python benchmarks/kernels.py vit_l16 train.batch_size=256
    OCL_INTERPRET_KERNELS=1 python benchmarks/kernels.py digits       a rehearsal on a CPU, whose times mean nothing

A time is of the forward and backward passes of all blocks, with every other kernel XLA's. A ratio is XLA's time over
the kernel's. The exit status is 1 if any kernel is dropped or cannot be checked. Later runs reuse the result.
"""

import argparse
import json
import sys

import jax

from ocl.cli.output import print_table
from ocl.config.recipes import load_settings
from ocl.data.survey import with_statistics
from ocl.distributed.mesh import Devices
from ocl.train.kernels.selection import kernel_trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="vit_b16")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--json", action="store_true")
    arguments, devices = parser.parse_intermixed_args(), Devices(jax.devices()[:1])
    given = load_settings(arguments.recipe, ["train.batch_size=512", *arguments.overrides])
    settings = devices.with_dtype(with_statistics(given, 3))
    if not (trials := kernel_trials(settings, devices, reuse=False)):
        parser.error("There is no kernel to choose here. Without an NVIDIA GPU, OCL_INTERPRET_KERNELS=1 emulates them.")

    rows = [{"setting": key, "kernel": kernel, **trial} for key in trials for kernel, trial in trials[key].items()]
    for row in rows:
        if "milliseconds" in row:
            row["ratio"] = trials[row["setting"]]["xla"]["milliseconds"] / row["milliseconds"]
    correct = all("milliseconds" in row for row in rows)
    if arguments.json:
        run = {"device": devices.kind, "jax": jax.__version__, "dtype": settings.model.dtype}
        print(json.dumps(run | {"correct": correct, "kernels": rows}, indent=2))
    else:
        print(f"{settings.model.dtype} on {devices.kind}")
        figures = "{milliseconds:.3g} ms, ratio {ratio:.2f}, error {error:.1e}"
        print_table(
            (f"{row['setting']}={row['kernel']}", row.get("dropped") or row.get("unchecked") or figures.format_map(row))
            for row in rows
        )
    sys.exit(0 if correct else 1)


if __name__ == "__main__":
    main()
