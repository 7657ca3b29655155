"""Checks ocl on this machine's first GPU, and writes one JSON report. Each part is saved as it finishes.

    python benchmarks/gpu_check.py                          kernels, training and ViT-B/16's speed: `make gpu-check`
    python benchmarks/gpu_check.py --full --cifar10 DIR     every part: `make gpu-check-full`
    python benchmarks/gpu_check.py vit_l16 input            only these parts, which are added to the report
    python benchmarks/gpu_check.py --full --rehearse        tiny models on the CPU, whose figures mean nothing

The exit status is 1 if a part fails. A speed or accuracy that misses its target is reported, and is no failure.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gpu_parts import PARTS, QUICK, Check, PartError

from ocl.runs.files import read_json, write_json
from ocl.runs.versions import versions

QUICK_SECONDS = 525  # for the three quick parts together, so that the command ends within nine minutes
PART_SECONDS = 3600


def first_gpu() -> str | None:
    """The kind of JAX's first device, if that is a GPU. Another process looks, so that this one holds no memory."""
    code = "import jax; device = jax.devices()[0]; print(device.device_kind if device.platform == 'gpu' else '')"
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout.strip() or None


def run_part(name: str, check: Check) -> dict[str, Any]:
    began = time.monotonic()
    try:
        result = {"passed": True, **PARTS[name](check)}
    except PartError as error:
        result = {"passed": False, "error": str(error), **error.figures}
    except Exception as error:  # the other parts must still run, and the report be saved
        result = {"passed": False, "error": f"{type(error).__name__}: {error}"}
    if check.is_rehearsal:
        result.pop("targets", None)
    date = datetime.now(UTC).isoformat(timespec="seconds")
    return result | {"seconds": time.monotonic() - began, "date": date}


def describe(name: str, result: dict[str, Any]) -> str:
    outcome = "passed" if result["passed"] else "FAILED"
    lines = [f"{name}: {outcome} in {result['seconds']:.0f} s", *result.get("error", "").splitlines()]
    for target in result.get("targets", []):
        verdict = "met" if target["met"] else "MISSED"
        lines.append(f"{target['figure']} is {target['value']:.3g}, and should be {target['bound']}: {verdict}")
    return "\n  ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--full", action="store_true", help="run every part")
    parser.add_argument("--rehearse", action="store_true", help="run tiny models on the CPU")
    parser.add_argument("--photos", help="a folder of 512 or more JPEGs (default: crops of scikit-learn's two photos)")
    parser.add_argument("--cifar10", default="tfds:cifar10", help="CIFAR-10, as a TFDS set or as class folders")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the report")
    arguments, began = parser.parse_intermixed_args(), time.monotonic()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    names = arguments.parts or (list(PARTS) if arguments.full else QUICK)

    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if arguments.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if not (device := "cpu" if arguments.rehearse else first_gpu()):
        parser.error(
            "JAX finds no GPU. Check the driver with nvidia-smi, or add --rehearse to try the parts on the CPU."
        )
    report = {"device": device, "rehearsal": arguments.rehearse, "versions": versions()}
    earlier = read_json(arguments.out) or {}
    # Figures from another device or other code must not appear under this heading.
    parts = earlier["parts"] if all(earlier.get(key) == value for key, value in report.items()) else {}
    if earlier and not parts:
        kept = arguments.out.replace(arguments.out.with_suffix(f".{time.time():.0f}.json"))
        print(f"The earlier report is of another device or version, and is now {kept}.")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="ocl-gpu-check-") as scratch:
        check = Check(Path(scratch), arguments.rehearse, arguments.photos, arguments.cifar10)
        for name in names:
            print(f"Running {name}.", flush=True)
            check.deadline = began + QUICK_SECONDS if names is QUICK else time.monotonic() + PART_SECONDS
            parts[name] = run_part(name, check)
            passed = all(part["passed"] for part in parts.values())
            write_json(arguments.out, report | {"passed": passed, "parts": parts})
            print(describe(name, parts[name]), flush=True)
    print(f"The report is {arguments.out}.")
    sys.exit(0 if all(parts[name]["passed"] for name in names) else 1)


if __name__ == "__main__":
    main()
