"""Times `ocl data pack` and `ocl data check` on all cores beside one core, in one run.

    python benchmarks/packing.py --data PHOTOS

The JPEGs of the folder are repeated to make two sets: one at their natural size, and one of 32 px PNGs like CIFAR's.
Each command runs as a new process, first on one core and then on all that this process may use. Its wall-clock time
includes its start, so the machine must be otherwise idle. It fails if the results differ in any byte. It needs Linux.
"""

import argparse
import hashlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ocl.data.sources import open_source

TINY_SIDE, PER_CLASS = 32, 1000


class Case(NamedTuple):
    command: str
    is_tiny: bool
    images: int  # for each core
    options: tuple[str, ...] = ()


CASES = {
    "pack": Case("pack", False, 2500),
    "pack_256": Case("pack", False, 1250, ("--short-side", "256")),
    "pack_tiny": Case("pack", True, 30_000),
    "check": Case("check", False, 2000),
    "check_tiny": Case("check", True, 25_000),
}


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the command and its workers
    digest: str


def write_set(photos: Path, root: Path, images: int, is_tiny: bool) -> Path:
    """Writes each photo once, and repeats them with hard links."""
    (originals := root / "originals").mkdir(parents=True)
    examples = next(iter(open_source(str(photos)).splits.values()))
    for position in range(min(len(examples), images)):
        if is_tiny:
            with Image.open(examples.name(position)) as photo:
                photo.convert("RGB").resize((TINY_SIDE, TINY_SIDE)).save(originals / f"{position}.png")
        else:
            shutil.copyfile(examples.name(position), originals / f"{position}.jpg")
    for number, original in zip(range(images), itertools.cycle(sorted(originals.iterdir()))):
        link = root / "set" / f"class{number // PER_CLASS}" / f"{number}{original.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(original)
    return root / "set"


def timed(case: Case, source: Path, cores: set[int]) -> Timing:
    out = source.with_name("packed")
    command = [sys.executable, "-P", "-m", "ocl", "data", case.command, str(source), *case.options, "--json"]
    if case.command == "pack":
        command += ["--out", str(out)]
    os.sched_setaffinity(0, cores)  # which the command inherits
    before, began = os.times(), time.perf_counter()
    done = subprocess.run(command, capture_output=True)
    seconds, after = time.perf_counter() - began, os.times()
    if done.returncode:
        sys.exit(done.stderr.decode())
    digest = hashlib.sha256(done.stdout)
    for path in sorted(out.glob("*/*")):
        digest.update(path.read_bytes())
    shutil.rmtree(out, ignore_errors=True)
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Timing(seconds, cpu_seconds, digest.hexdigest())


def measure(case: Case, photos: Path, cores: set[int], scale: float, rounds: int) -> dict[str, Any]:
    images = max(round(case.images * len(cores) * scale), 1)
    with tempfile.TemporaryDirectory() as scratch:
        source = write_set(photos, Path(scratch), images, case.is_tiny)
        pairs = [(timed(case, source, {max(cores)}), timed(case, source, cores)) for _ in range(rounds)]
    sides = dict(zip(("one_core", "all_cores"), zip(*pairs, strict=True), strict=True))
    return {
        "images": images,
        # The machine's pace drifts, so a ratio is taken within each round.
        "ratio": statistics.median(one.seconds / every.seconds for one, every in pairs),
        "seconds": {name: statistics.median(each.seconds for each in side) for name, side in sides.items()},
        "cpu_seconds": {name: statistics.median(each.cpu_seconds for each in side) for name, side in sides.items()},
        "identical": len({each.digest for pair in pairs for each in pair}) == 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of images")
    parser.add_argument("--rounds", type=int, default=1, help="of each case, of which the median counts")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    cores = os.sched_getaffinity(0)
    results = {
        name: measure(CASES[name], arguments.data, cores, arguments.scale, arguments.rounds) for name in arguments.cases
    }
    if arguments.json:
        print(json.dumps({"cores": len(cores), "cases": results}, indent=2))
    else:
        print(f"{'':11} {'images':>9} {'1 core':>9} {f'{len(cores)} cores':>9} {'ratio':>6}")
        for name, result in results.items():
            one, every = result["seconds"].values()
            print(f"{name:11} {result['images']:9,} {one:7.1f} s {every:7.1f} s {result['ratio']:6.2f}")
    if different := [name for name, result in results.items() if not result["identical"]]:
        sys.exit(f"The result depends on the number of cores in: {', '.join(different)}.")


if __name__ == "__main__":
    main()
