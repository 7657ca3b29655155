"""The processes that decode for the loader, and for `ocl data pack` and `check`."""

import contextlib
import itertools
import json
import multiprocessing
import os
import shlex
import signal
import sys
import tarfile
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import AvifImagePlugin
from threadpoolctl import threadpool_info

from ocl.cli import app
from ocl.config.recipes import load_settings
from ocl.data.dataset import Dataset
from ocl.data.decoding.decode import decode_slot
from ocl.data.examples import Example, Examples, Subset
from ocl.data.loader import batches, load_rows
from ocl.data.packing import parallel
from ocl.data.packing.check import check
from ocl.data.packing.pack import pack
from ocl.data.packing.parallel import ParallelMap
from ocl.data.packing.stream import ImageRef, RawImage
from ocl.data.packing.worker import BACKLOG
from ocl.data.packing.writer import Options
from ocl.data.sources import open_source
from ocl.data.workers import usable_cores
from ocl.errors import InputError, OclError
from tests.support.commands import has_ended, refusal, until
from tests.support.images import encoded, photograph, tile

LARGE = 10**8  # pixels


def thread_counts(_=None):
    """NumPy's BLAS is loaded before a worker is set up, and the other libraries after."""
    import pyarrow
    import sklearn.cluster  # noqa: F401 (it loads OpenMP and SciPy's BLAS)
    import tifffile

    pools = threadpool_info()
    counts = {api: max(pool["num_threads"] for pool in pools if pool["user_api"] == api) for api in ("blas", "openmp")}
    others = {"arrow": pyarrow.cpu_count(), "tiff": tifffile.TIFF.MAXWORKERS}
    return counts | others | {"avif": AvifImagePlugin._get_default_max_threads()}


@dataclass
class ReportsThreads:
    examples: Examples
    report: Path

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, position):
        with contextlib.suppress(FileExistsError), self.report.open("x") as file:  # only the first reader reports
            file.write(json.dumps(thread_counts()))
        return self.examples[position]


@pytest.fixture
def many_threads(monkeypatch):
    for name in ("OMP", "OPENBLAS", "TIFFFILE"):
        monkeypatch.setenv(f"{name}_NUM_THREADS", "2")


@pytest.fixture
def workers(monkeypatch):
    """Makes a `ParallelMap` with the given number of workers, each of which calls the functions that it is sent."""

    def make(count):
        monkeypatch.setattr(parallel, "usable_cores", lambda: count + 1)
        return ParallelMap(call, {})

    return make


def given(pool, function):
    return until(lambda: pool.offer([RawImage(function, b"", 0)]))


def call(raw):
    return raw.path()


@pytest.mark.slow
def test_loader_workers_run_on_one_thread_and_change_no_batch(many_threads, tmp_path):
    """Nor do the host's rows or the first step change a batch. The JPEGs take the path of `data.decode=reduced`."""
    for number in range(10):
        (folder := tmp_path / "data" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        tile("china", number, (90, 70) if number % 2 else (9, 7)).save(
            folder / f"{number}.{('png', 'jpg')[number % 2]}"
        )
    overrides = [f"data.source={tmp_path}/data", "train.batch_size=300", "data.crop=true", "data.flip=true"]
    dataset = Dataset.open(load_settings("digits", overrides))
    examples, settings, steps = Subset(dataset.train, np.arange(1000) % 10), dataset.settings, range(2, 4)
    assert settings.data.decode == "reduced"
    whole, reporting = [load_rows(examples, settings, step, range(300)) for step in steps], tmp_path / "threads.json"
    for source, workers in ((examples, 0), (ReportsThreads(examples, reporting), 2)):
        for rows, expected in zip(batches(source, settings, steps, range(150, 300), workers), whole, strict=True):
            np.testing.assert_array_equal(rows.images, expected.images[150:])
            np.testing.assert_array_equal(rows.labels, expected.labels[150:])
            np.testing.assert_array_equal(rows.indices, expected.indices[150:])
    assert set(json.loads(reporting.read_text()).values()) == {1}


def test_a_packing_worker_runs_its_libraries_on_one_thread(many_threads, workers):
    with workers(1) as pool:
        (counts,), _ = given(pool, thread_counts).result()
        assert set(counts.values()) == {1}
    assert os.environ["OMP_NUM_THREADS"] == "2"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_workers_start_as_work_comes_and_only_for_the_cores_of_the_affinity(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", usable_cores)

    def workers_after(images):
        with ParallelMap(len, {}) as work:
            assert len(list(work([RawImage("a", bytes(2**20), 0)] * images))) == images
            return len(multiprocessing.active_children())

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert workers_after(4) == 0
    finally:
        os.sched_setaffinity(0, cores)
    assert (workers_after(0), workers_after(2 * len(cores))) == (0, len(cores) - 1)
    assert not multiprocessing.active_children()


@pytest.fixture
def use_workers(monkeypatch, forked_workers):
    """Two workers get two chunks of every three. Left alone, a small set would be done before they had started."""

    def begin():
        offer, turns = ParallelMap.offer, itertools.cycle([True, True, False])
        monkeypatch.setattr(parallel, "usable_cores", lambda: 3)
        monkeypatch.setattr(ParallelMap, "offer", lambda *task: until(lambda: offer(*task)) if next(turns) else None)

    return begin


@pytest.mark.parametrize("kind", ["folder", "tar", "packed"])
def test_workers_change_no_byte(photos, tmp_path, monkeypatch, use_workers, kind):
    (photos / "train/china/03.png").write_bytes(b"")
    (photos / "train/china/photo.jpg").write_bytes(encoded(photograph(), "JPEG"))
    source = {"folder": photos, "tar": tmp_path / "images.tar", "packed": tmp_path / "packed"}[kind]
    if kind == "tar":
        with tarfile.open(source, "w") as tar:
            tar.add(photos, "photos")
    elif kind == "packed":
        pack(str(photos), source, Options())

    def results(out):
        pack(str(source), out, Options(short_side=12, shard_images=20))
        return check(str(source)), {path.name: path.read_bytes() for path in out.glob("*/*")}

    alone = results(tmp_path / "alone")
    use_workers()
    monkeypatch.setattr(parallel, "_CHUNK_IMAGES", 3)
    assert results(tmp_path / "together") == alone


@dataclass
class Zeros:
    sizes: list[int]

    def __getitem__(self, position):
        return Example(bytes(self.sizes[position]), position)

    def path(self, position):
        return str(position)


def test_large_files_after_small_ones_are_not_all_read_at_once():
    sizes, read = [10] * 300 + [2**22] * 40, []

    def label(item):
        read.append(item.size)
        return item.label

    with ParallelMap(label, {"all": Zeros(sizes)}) as labels:
        pending = (ImageRef("all", position) for position in range(len(sizes)))
        for position, (found, _) in enumerate(labels(pending)):
            assert found == position
            assert sum(read[position:]) < 2**24
    assert read == sizes


def label_of(item):
    return item.label


def test_a_chunk_that_a_worker_cuts_short_is_finished_in_order(use_workers):
    use_workers()
    sizes = [10] * 3000 + [2**22] * 20 + [10] * 300
    with ParallelMap(label_of, {"all": Zeros(sizes)}) as labels:
        found = list(labels(ImageRef("all", position, progress=-position) for position in range(len(sizes))))
    assert found == [(position, -position) for position in range(len(sizes))]


def refuse():
    raise InputError("It is too large.")


def test_a_workers_error_is_raised_in_the_caller(workers, forked_workers):
    with workers(1) as pool:
        with pytest.raises(InputError, match=r"^It is too large\.$"):
            given(pool, refuse).result()
        with pytest.raises(TypeError, match=r"(?s)not callable.*In a worker process.*in call"):
            given(pool, None).result()


def hold_large_image(folder):
    (folder / f"waiting-{os.getpid()}").touch()
    with decode_slot(LARGE):
        (folder / f"holding-{os.getpid()}").touch()
        threading.Event().wait()


def test_workers_take_turns_at_large_images_and_none_waits_for_a_dead_one(tmp_path, workers, forked_workers):
    with workers(2) as pool:
        futures = [
            given(pool, partial(hold_large_image, tmp_path)) for _ in range(BACKLOG + 1)
        ]  # more than one worker takes
        until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2 and any(tmp_path.glob("holding-*")))
        (holder,) = tmp_path.glob("holding-*")
        os.kill(int(holder.name.removeprefix("holding-")), signal.SIGKILL)
        for future in futures:
            with pytest.raises(OclError, match="worker process died"):
                future.result(timeout=60)
    assert list(tmp_path.glob("holding-*")) == [holder]


@pytest.mark.slow
def test_a_packing_survives_signals_and_no_worker_outlives_it(tmp_path, start, capsys):
    (root := tmp_path / "data").mkdir()
    out, names = tmp_path / "out", [f"{number:02}.jpg" for number in range(20)]
    (photo := tmp_path / "photo").write_bytes(encoded(photograph(), "JPEG"))
    with tarfile.open(root / "0.tar", "w") as tar:
        for name in names:
            tar.add(photo, name)
    for number in range(1, 1000):
        (root / f"{number}.tar").hardlink_to(root / "0.tar")

    def shards():
        return len(list(out.glob("*/*.note.json")))

    def is_working(process, done):
        """Whether it has written another shard, and any worker has sent results."""
        if shards() > done:
            return usable_cores() < 2 or any(child.io_counters().write_count > 3 for child in process.children())

    for number, status in ((signal.SIGINT, 75), (signal.SIGTERM, 75), (signal.SIGKILL, -9)):
        done, command = shards(), start("data", "pack", root, "--out", out, "--short-side", 64, "--shard-images", 10)
        process = psutil.Process(command.process.pid)
        until(partial(is_working, process, done), every=0.1)
        children = process.children()
        # A terminal and a scheduler signal the whole group. The kernel, when memory runs out, kills one process.
        command.signal(number) if number == signal.SIGKILL else command.signal_group(number)
        command.ends_with(status)
        until(lambda children=children: all(map(has_ended, children)), seconds=30)
        assert "Traceback" not in command.output

    kept = shards() // 2 + 2
    for number in range(kept, 1000):
        (root / f"{number}.tar").unlink()  # files that the packing has not reached may change
    advice = shlex.split(refusal("data", "check", out).partition("continue with: ")[2])
    app(advice[1:], standalone_mode=False)
    assert f"{20 * kept:,} images in {2 * kept:,} shards" in capsys.readouterr().out
    examples = open_source(str(out)).splits["all"]
    assert list(map(examples.path, range(len(examples)))) == names * kept


@pytest.mark.slow
def test_the_packing_benchmark_runs(tmp_path, monkeypatch, capsys):
    from benchmarks import packing

    tile("china", 0, (300, 280)).save(tmp_path / "photo.jpg")
    arguments = ["--data", str(tmp_path), "--cases", "pack_256", "check_tiny", "--scale", "0.002", "--json"]
    monkeypatch.setattr(sys, "argv", ["packing.py", *arguments])
    cores = os.sched_getaffinity(0)
    try:
        packing.main()
    finally:
        os.sched_setaffinity(0, cores)
    result = json.loads(capsys.readouterr().out)
    assert result["cores"] == usable_cores()
    assert result["cases"]["check_tiny"]["images"] == 50 * result["cores"]
    for case in result["cases"].values():
        assert case["ratio"] == pytest.approx(case["seconds"]["one_core"] / case["seconds"]["all_cores"])
