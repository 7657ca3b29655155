"""The extra host memory and the time that saving a checkpoint takes, beside Orbax's default way of saving it.

    python benchmarks/saving.py                    ViT-B/16
    python benchmarks/saving.py vit_l16 --saves 1

`ratio` is the peak of the extra resident memory over the size of the state. It needs Linux.
"""

import argparse
import ctypes
import json
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from ocl.config.recipes import load_settings
from ocl.config.schedule import Schedule
from ocl.data.survey import with_statistics
from ocl.distributed.mesh import Devices
from ocl.objectives.registry import create_objective
from ocl.runs.folder import RunFolder
from ocl.train.saver import Saver
from ocl.train.state import abstract_state


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(save: Callable[[int], None], saves: int, size: int) -> dict[str, float]:
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free already would hide part of the need.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, began = resident_bytes("VmRSS"), time.perf_counter()
    for step in range(saves):
        save(step)
    return {"ratio": (resident_bytes("VmHWM") - before) / size, "seconds": (time.perf_counter() - began) / saves}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="vit_b16")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options, devices, random = parser.parse_intermixed_args(), Devices(jax.devices()[:1]), np.random.default_rng(0)
    settings = devices.with_dtype(with_statistics(load_settings(options.recipe, options.overrides), 3))
    shapes = abstract_state(create_objective(settings), Schedule.of(settings, 100 * settings.train.batch_size))
    state = jax.tree.map(lambda leaf: jax.numpy.array(random.random(leaf.shape, np.float32), leaf.dtype), shapes)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(jax.block_until_ready(state)))

    with tempfile.TemporaryDirectory() as folder:
        saver = Saver(RunFolder(folder), settings.checkpoint, None)
        saver.rehearse(devices)

        def ours(step: int) -> None:
            saver.save(state, step, milestone=False)
            saver.wait()

        def peer(step: int) -> None:
            ocp.PyTreeCheckpointer().save(Path(folder, "peer"), jax.tree.map(np.array, state), force=True)

        results = {name: measure(save, options.saves, size) for name, save in {"ocl": ours, "orbax": peer}.items()}
    if options.json:
        print(json.dumps({"ratio": results["ocl"]["ratio"], "state_bytes": size, **results}, indent=2))
        return
    for name, found in results.items():
        print(f"{name}: {found['ratio']:.2f} times the state of {size / 2**30:.2f} GiB, in {found['seconds']:.1f} s")


if __name__ == "__main__":
    main()
