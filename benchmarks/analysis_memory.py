"""The peak memory of each analysis, on some images and on ten times as many.

    python benchmarks/analysis_memory.py RUN --data CIFAR                    500 and 5,000 images
    python benchmarks/analysis_memory.py hf:facebook/vit-mae-base --data IMAGENETTE --images 50

`ratio` is the peak with the most images over that with the fewest. The source needs classes.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

ANALYSES = ("views", "subspaces", "attention", "robustness", "soap")


def measure(analysis: str, encoder: str, data: str, images: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [
            "-P",
            "-m",
            "ocl",
            "analyze",
            analysis,
            encoder,
            "--data",
            data,
            "--images",
            str(images),
            "--out",
            out,
        ]
        began, quiet = time.monotonic(), [(os.POSIX_SPAWN_DUP2, 2, 1)]
        _, status, usage = os.wait4(
            os.posix_spawn(sys.executable, [sys.executable, *command], os.environ, file_actions=quiet), 0
        )
        if status:
            sys.exit(f"ocl analyze {analysis} failed.")
        examples = json.loads(Path(out, f"{analysis}.json").read_text())["examples"]
    return {"images": examples, "gigabytes": usage.ru_maxrss * 1024 / 1e9, "seconds": time.monotonic() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("encoder")
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--only", choices=ANALYSES, nargs="+", default=ANALYSES)
    options = parser.parse_args()
    for analysis in options.only:
        rows = [measure(analysis, options.encoder, options.data, images) for images in sorted(options.images)]
        told = "; ".join("{images:,} images: {gigabytes:.2f} GB in {seconds:.0f} s".format(**row) for row in rows)
        print(
            f"{analysis}: {told}" + f"; ratio {rows[-1]['gigabytes'] / rows[0]['gigabytes']:.2f}" * (len(rows) > 1),
            flush=True,
        )


if __name__ == "__main__":
    main()
