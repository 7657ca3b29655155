"""Projects a whole run on 8 and on 64 GPUs, from the programs that XLA compiles for them. Nothing is run.

    python benchmarks/projection.py                                   ViT-L/16 on H100s
    python benchmarks/projection.py train.gradient_dtype=bfloat16
    python benchmarks/projection.py --recipe vit_b16 --gpu b200 --gpus 8 32

Each number of GPUs is projected at the recipe's own batch, and at the batch per GPU that the first number has.
It needs the `cuda` extra, but no GPU.
"""

import argparse
import json
from typing import Any

from ocl.cli.output import print_table
from ocl.config.recipes import load_settings
from ocl.config.schedule import Schedule
from ocl.config.settings import Settings
from ocl.tools.aot import roofline
from ocl.tools.aot.compile import compile_for
from ocl.tools.aot.gpus import GPUS, Target
from ocl.tools.plan import objective_for, with_data
from ocl.train.kernels.candidates import assume_fastest


def project(settings: Settings, examples: int, target: Target, networks: list[float]) -> list[dict[str, Any]]:
    """A row for each network that matters: within one host, none does."""
    schedule = Schedule.of(settings, examples)
    program, rows = compile_for(target, objective_for(settings, schedule, None), schedule).program, []
    for network in networks if target.hosts > 1 else [None]:
        estimate = roofline.estimate(program, target, network and network * 1e9)["estimate"]
        hours = schedule.steps * estimate["step_ms"] / 3.6e6
        setup = {"gpus": target.count, "batch": settings.train.batch_size, "network": network}
        times = {name: estimate[name] for name in ("kernel_ms", "waiting_ms")}
        speed = 1e3 * settings.train.batch_size / estimate["step_ms"]
        rows.append(
            setup | times | {"images_per_second": speed, "wall_hours": hours, "gpu_hours": hours * target.count}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--recipe", default="vit_l16")
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--networks", type=float, nargs="+", default=[400, 50], help="GB/s that a host can send")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args()
    settings, schedule, _ = with_data(load_settings(options.recipe, options.overrides))
    settings, batch, rows = assume_fastest(settings), settings.train.batch_size, []
    for count in options.gpus:
        for size in dict.fromkeys([batch * count // options.gpus[0], batch]):
            sized = settings.replace({"train.batch_size": size})
            rows += project(sized, schedule.examples, Target(GPUS[options.gpu], count), options.networks)
    if options.json:
        return print(json.dumps({"gpu": options.gpu, "projections": rows}, indent=2))
    print(f"A projection for {GPUS[options.gpu].name}, from a roofline. Nothing was measured.")
    cells = (["-" if value is None else f"{round(value, 1):,}" for value in row.values()] for row in rows)
    print_table([list(rows[0]), *cells])


if __name__ == "__main__":
    main()
