import os
import shutil
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from ocl.cli import app
from ocl.data.packing.check import check
from tests.support.commands import ENDLESS, here
from tests.support.images import encoded, tile, write_files


@pytest.fixture
def untidy(photos):
    (photos / "train/china/empty.jpg").touch()
    (photos / "val/flower/cut.jpg").write_bytes(encoded(tile("flower", 1, (200, 200)), "JPEG")[:2000])
    (photos / "train/china/really a jpeg.png").write_bytes(encoded(tile("china", 7, (10, 90)).convert("L"), "JPEG"))
    shutil.copy(photos / "train/china/00.png", photos / "train/flower/copy\n.png")
    Image.open(photos / "train/china/01.png").save(photos / "val/china/leak.bmp")
    return photos


def test_counts_formats_sizes_and_unreadable_files(untidy):
    report = check(str(untidy))
    assert {name: split["classes"] for name, split in report["splits"].items()} == {
        "train": {"china": 26, "flower": 25},
        "val": {"china": 9, "flower": 9},
    }
    assert report["splits"]["val"]["bytes"] == sum(path.stat().st_size for path in untidy.glob("val/*/*"))
    assert report["formats"] == {"PNG": 65, "JPEG": 1, "BMP": 1}
    assert report["sizes"] == {
        "width": {"min": 10, "median": 28, "max": 28},
        "height": {"min": 20, "median": 20, "max": 90},
        "short_side": {"min": 10, "median": 20, "max": 20},
    }
    empty, cut = report["unreadable"]
    assert empty == {"split": "train", "path": "train/china/empty.jpg", "reason": "it is empty"}
    assert cut["path"] == "val/flower/cut.jpg" and "truncated" in cut["reason"]


def test_duplicates_are_the_same_pixels_in_any_format(untidy):
    assert [
        ([image["path"] for image in group["images"]], group["across_splits"], group["classes_differ"])
        for group in check(str(untidy))["duplicates"]
    ] == [
        (["train/china/00.png", "train/flower/copy\n.png"], False, True),
        (["train/china/01.png", "val/china/leak.bmp"], True, False),
    ]


def test_the_same_values_in_another_shape_are_no_duplicate(tmp_path):
    for size in ((4, 6), (6, 4)):
        Image.new("L", size, 9).save(tmp_path / f"{size[0]}.png")
    assert check(str(tmp_path))["duplicates"] == []


def test_channel_statistics_are_numpys(tmp_path):
    pictures = [tile("flower", number, (20 + number, 30)) for number in range(4)]
    tiles = np.random.default_rng(0).uniform(0, 3000, (3, 16, 16, 5)).astype(np.float32)
    tiles[0, :4], tiles[1, :, :3], tiles[..., 4] = np.nan, -1, np.nan
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    for number, bands in enumerate(tiles):
        tifffile.imwrite(tmp_path / f"{number}.tif", bands, photometric="minisblack", planarconfig="contig")
    colours = np.concatenate([np.reshape(picture, (-1, 3)) for picture in pictures]) / 255
    measurements = np.where(tiles == -1, np.nan, tiles).reshape(-1, 5)[:, :4].astype(float)

    of_pictures, of_tiles = check(str(tmp_path), nodata=-1)["channels"]
    for name, function in {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}.items():
        assert of_pictures[name] == pytest.approx(function(colours, axis=0), 1e-6)
        assert of_tiles[name][:4] == pytest.approx(function(measurements, axis=0), 1e-6)
        assert of_tiles[name][4] is None


def test_memory_does_not_follow_the_images_bytes(tmp_path):
    Image.new("RGB", (400, 400)).save(tmp_path / "0.bmp")
    for number in range(1, 200):
        (tmp_path / f"{number}.bmp").hardlink_to(tmp_path / "0.bmp")
    tracemalloc.start()
    try:
        total = check(str(tmp_path))["splits"]["all"]["bytes"]
        assert tracemalloc.get_traced_memory()[1] < total / 5
    finally:
        tracemalloc.stop()


def test_a_source_with_nothing_readable_is_reported(tmp_path):
    (tmp_path / "a.jpg").write_text("<html>")
    report = check(str(tmp_path))
    assert (report["images"], report["sizes"], report["unreadable"][0]["reason"]) == (1, None, "it is not an image")


def test_the_command_prints_a_table_or_one_json_object(untidy, capsys):
    write_files(untidy, [os.fsdecode(b"train/caf\xe9 [bold]/1.png")])
    app(["data", "check", str(untidy)], standalone_mode=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"Images 52 18", "china 26 9", r"'caf\udce9 [bold]' 1 0", "train train/china/empty.jpg it is empty"} <= set(
        lines
    )
    assert lines[lines.index("1 group of duplicates across splits:") + 1] == "train/china/01.png = val/china/leak.bmp"
    assert r"train/china/00.png = 'train/flower/copy\n.png' (their classes differ)" in lines
    assert here("data", "check", untidy) == check(str(untidy))


@pytest.mark.slow
def test_the_listing_benchmark_measures_both_sides_and_a_worker(tmp_path, monkeypatch):
    from benchmarks import listing

    monkeypatch.setattr(listing, "SETTINGS", [*ENDLESS, "data.workers=1"])  # a step that other tests compile too
    root = listing.write_folder(tmp_path / "images", 1400)
    assert listing.list_ocl(root)["files"] == listing.list_peer(root)["files"] == len(list(root.glob("*/*/*"))) == 1400
    assert listing.attempt(root, listing.RunFolder(tmp_path / "run"))["worker_mb"] > 10
