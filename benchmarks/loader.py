"""Times ocl's training loader beside torchvision's DataLoader, on one core, in one run.

    python benchmarks/loader.py --data PHOTOS

Each side reads a folder of JPEGs and gives uint8 batches of a random resized crop to 224 px, with antialiased bicubic
filtering and a flip. ocl also reads the same images packed with a 256 px short side. The peer is the faster of
torchvision's two routes, on the raw files. The sides take turns in one process, without workers, and are timed by its
CPU time, so other work on the machine matters little.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ocl.config.recipes import load_settings
from ocl.data.dataset import Dataset
from ocl.data.loader import batches, load_rows

SIZE, SHORT_SIDE, MOST_ROWS = 224, 256, 128
PEERS = ("torchvision_pillow", "torchvision_tensor")


def opened(source: Path, decode: str) -> Dataset:
    dataset = Dataset.open(load_settings("vit_b16", [f"data.source={source}", f"data.image_size={SIZE}"]))
    choices = {"train.batch_size": min(len(dataset.train), MOST_ROWS), "data.decode": decode, "data.channels": 3}
    return Dataset.open(dataset.settings.replace(choices))


def ours(dataset: Dataset, steps: int) -> Iterator[Any]:
    rows = range(dataset.settings.train.batch_size)
    return (batch.images for batch in batches(dataset.train, dataset.settings, range(steps), rows, workers=0))


class Files:
    def __init__(self, paths: list[str], load: Callable[[str], Any]) -> None:
        self.paths, self.load = paths, load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, position: int) -> tuple[Any, int]:
        return self.load(self.paths[position]), 0


def peers(dataset: Dataset) -> dict[str, Iterator[Any]]:
    import torch
    from PIL import Image
    from torchvision import io
    from torchvision.transforms import InterpolationMode, v2

    torch.set_num_threads(1)
    torch.manual_seed(0)
    scale = dataset.settings.data.crop_min_area, 1.0
    crop = v2.RandomResizedCrop(SIZE, scale, interpolation=InterpolationMode.BICUBIC, antialias=True)
    flip = v2.RandomHorizontalFlip()

    def with_pillow(path: str) -> Any:
        image = Image.open(path)
        return v2.functional.pil_to_tensor(flip(crop(image if image.mode == "RGB" else image.convert("RGB"))))

    def with_tensors(path: str) -> Any:
        return flip(crop(io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)))

    def endless(load: Callable[[str], Any]) -> Iterator[Any]:
        files = Files([dataset.train.name(position) for position in range(len(dataset.train))], load)
        loader = torch.utils.data.DataLoader(files, dataset.settings.train.batch_size, shuffle=True, drop_last=True)
        return (images for _ in itertools.count() for images, _ in loader)

    return dict(zip(PEERS, map(endless, (with_pillow, with_tensors)), strict=True))


def speed(side: Iterator[Any]) -> float:
    """Images for each second of CPU time, over one batch."""
    began = time.process_time()
    return len(next(side)) / (time.process_time() - began)


def difference(reduced: Dataset, full: Dataset) -> dict[str, float]:
    """Between the same crops, in levels of 255."""
    rows = range(full.settings.train.batch_size)
    one, other = (load_rows(each.train, each.settings, 0, rows).images for each in (reduced, full))
    means = np.abs(one.astype(np.int16) - other).mean(axis=(1, 2, 3))
    return {"mean": float(means.mean()), "worst_image": float(means.max())}


def measure(folder: Path, packed: Path, rounds: int) -> dict[str, Any]:
    raw, full = opened(folder, "reduced"), opened(folder, "full")
    datasets = {"ocl": raw, "ocl_packed": opened(packed, "reduced"), "ocl_full": full}
    sides = {name: ours(dataset, rounds + 1) for name, dataset in datasets.items()} | peers(raw)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    _warm_up, *timed = ({name: speed(side) for name, side in sides.items()} for _ in range(rounds + 1))
    speeds = {name: statistics.median(each[name] for each in timed) for name in sides}
    peer = max(PEERS, key=speeds.__getitem__)
    # The machine's pace drifts, so a ratio is taken within each round.
    ratio, packed_ratio = (
        statistics.median(each[name] / each[peer] for each in timed) for name in ("ocl", "ocl_packed")
    )
    return {
        "ratio": ratio,
        "packed_ratio": packed_ratio,
        "peer": peer,
        "images_per_cpu_second": speeds,
        "difference_from_full": difference(raw, full),
        "images": len(raw.train),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--rounds", type=int, default=15, help=f"each is a batch of up to {MOST_ROWS} for each side")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        packed = Path(scratch, "packed")
        pack = ["data", "pack", str(arguments.data), "--out", str(packed), "--short-side", str(SHORT_SIDE)]
        if status := subprocess.run([sys.executable, "-P", "-m", "ocl", *pack], stdout=subprocess.DEVNULL).returncode:
            sys.exit(status)
        result = measure(arguments.data, packed, arguments.rounds)
    if arguments.json:
        print(json.dumps(result, indent=2))
        return
    print(f"{result['images']} images, to {SIZE} px, on one core; the peer is {result['peer']}")
    for name, value in result["images_per_cpu_second"].items():
        print(f"{name:19} {value:,.0f} images/s")
    print(f"{'ratio':19} {result['ratio']:.2f}\n{'packed_ratio':19} {result['packed_ratio']:.2f}")
    print(
        "reduced is {mean:.2f} of 255 from full, and {worst_image:.2f} in the worst image".format_map(
            result["difference_from_full"]
        )
    )


if __name__ == "__main__":
    main()
