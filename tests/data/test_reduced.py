"""`data.decode=reduced`, beside Pillow's decoding, cropping and resizing of the whole file."""

import io
import json
import os
import sys

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from ocl.config.recipes import load_settings
from ocl.data.dataset import Dataset
from ocl.data.decoding import bicubic, jpeg
from ocl.data.decoding.decode import decode
from ocl.data.decoding.pixels import PixelFormat, as_raster
from ocl.data.decoding.reduced import decode_crop
from ocl.data.loader import load_rows
from ocl.data.order import uniforms
from ocl.data.packing.writer import encode
from ocl.data.sources import open_source
from ocl.data.survey import with_statistics
from ocl.data.transforms import DRAWS, is_flipped, training_box, training_crop
from ocl.errors import DamagedError
from tests.support.commands import shared
from tests.support.images import encoded, photograph, tile

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
GRID = {"restart_marker_blocks": 1}


def settings_for(size, *overrides, channels=3):
    chosen = ["data.crop=true", "data.flip=true", "data.crop_min_area=0.2", "model.patch_size=4", *overrides]
    settings = load_settings("digits", [f"data.image_size={size}", "data.decode=reduced", *chosen])
    return with_statistics(settings, channels)


def some_draws(count=6):
    return uniforms(0, 0, range(count), DRAWS)


def reduced(contents, draws, settings):
    return decode_crop(contents, draws, settings, PixelFormat.of(settings.data))


def by_pillow(contents, draws, settings):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(contents))).convert("RGB")
    image = image.convert("L") if settings.data.channels == 1 else image
    image = image.crop(training_box(*image.size, draws, settings))
    image = image.resize((settings.input_size,) * 2, Image.Resampling.BICUBIC)
    return as_raster(ImageOps.mirror(image) if is_flipped(draws, settings) else image)


def distance(contents, settings):
    """The mean absolute difference in the worst of some crops."""
    pairs = [(reduced(contents, draws, settings), by_pillow(contents, draws, settings)) for draws in some_draws()]
    assert all(ours.shape == theirs.shape and ours.dtype == np.uint8 for ours, theirs in pairs)
    return max(np.abs(ours - theirs.astype(float)).mean() for ours, theirs in pairs)


@pytest.fixture
def decoded(monkeypatch):
    """The shapes of what libjpeg is asked for on the fast path."""
    shapes, really_decode = [], simplejpeg.decode_jpeg

    def decode_jpeg(*arguments, **options):
        shapes.append((pixels := really_decode(*arguments, **options)).shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", decode_jpeg)
    return shapes


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "options", "in_part"),
    [
        ("RGB", {}, True),
        ("RGB", GRID, True),
        ("RGB", {"keep_rgb": True}, True),
        ("L", {}, True),
        ("RGB", {"progressive": True}, False),
        ("L", {"progressive": True}, False),
        ("CMYK", {}, False),
    ],
)
def test_each_kind_of_jpeg_is_close_to_pillows(decoded, mode, options, in_part, channels):
    contents = encoded(tile("china", 0, (203, 157)).convert(mode), "JPEG", **options)
    assert distance(contents, settings_for(96, channels=channels)) < 0.5
    assert bool(decoded) == in_part


@pytest.mark.parametrize("orientation", range(10))
def test_the_box_is_on_the_upright_image(decoded, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert distance(encoded(tile("china", 0, (203, 157)), "JPEG", exif=exif, **GRID), settings_for(96)) < 0.5
    assert decoded


@pytest.mark.parametrize("size", [20, 21, 22, 24])
@pytest.mark.parametrize(("mode", "options"), [("RGB", GRID), ("RGB", {"progressive": True}), ("L", {})])
def test_a_flip_is_an_exact_mirror_at_any_size(size, mode, options):
    contents = encoded(tile("china", 0, (203, 157)).convert(mode), "JPEG", **options)
    settings, draws = settings_for(size, "model.patch_size=1"), some_draws()[0]
    flipped, plain = (reduced(contents, np.array([flip, *draws[1:]]), settings) for flip in (0.0, 0.9))
    np.testing.assert_array_equal(flipped, plain[:, ::-1])


def test_views_that_are_cropped_later_get_their_larger_square():
    settings = settings_for(56, "objective.separate_crops=true", "data.eval_crop_fraction=0.875")
    assert settings.input_size == 64
    assert distance(encoded(tile("china", 0, (203, 157)), "JPEG"), settings) < 0.5


def test_pillow_resizes_where_there_is_no_wheel(monkeypatch):
    monkeypatch.setattr(bicubic, "simd", None)
    for channels in (1, 3):
        assert distance(encoded(photograph(), "JPEG"), settings_for(32, channels=channels)) < 1.5


def test_the_resize_has_the_same_bits_without_simd():
    simd = pytest.importorskip("cykooz_resizer")
    part = np.random.default_rng(0).integers(256, size=(150, 37, 3), dtype=np.uint8)
    scalar, window = bicubic._Resizer(64, 3), (0.5, 0.25, 36.5, 150)
    scalar._resizer.cpu_extensions = simd.CpuExtensions.none
    assert bicubic.to_square(part, window, 64).tobytes() == scalar(part.tobytes(), 37, 150, window)


@pytest.mark.parametrize(
    "markers", [{}, GRID, {"restart_marker_blocks": 2}, {"restart_marker_blocks": 5}, {"restart_marker_rows": 1}]
)
@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0), ("L", 2)])
def test_a_part_has_the_pixels_of_the_whole(mode, subsampling, markers):
    random = np.random.default_rng(0)
    noise = Image.fromarray(random.integers(256, size=(77, 91, 3), dtype=np.uint8)).convert(mode)
    contents = encoded(noise, "JPEG", subsampling=subsampling, **markers)
    whole, file = simplejpeg.decode_jpeg(contents, "RGB"), jpeg.parse_baseline(contents)
    for _ in range(100):
        (left, right), (top, bottom) = (sorted(random.choice(side + 1, 2, replace=False).tolist()) for side in (91, 77))
        pixels, x, y = file.decode_region((left, top, right, bottom), 1, "RGB")
        np.testing.assert_array_equal(pixels[top - y : bottom - y, left - x : right - x], whole[top:bottom, left:right])


def test_little_more_than_the_box_is_decoded():
    box = 200, 100, 300, 200
    assert jpeg.parse_baseline(encoded(photograph(), "JPEG")).decode_region(box, 1, "RGB").pixels.shape == (202, 640, 3)
    assert jpeg.parse_baseline(encode(photograph(), "JPEG", 95)).decode_region(box, 1, "RGB").pixels.shape == (
        106,
        112,
        3,
    )


@pytest.mark.parametrize("size", [16, 32, 64, 224])
def test_fine_detail_does_not_alias(decoded, size):
    """A zone plate has every frequency. Where that is well past what the crop can hold, the crop must be flat."""
    side = 801
    y, x = np.indices((side, side)) - side // 2
    plate = Image.fromarray(np.rint(127.5 + 127.5 * np.cos(np.pi * (x**2 + y**2) / side)).astype(np.uint8))
    settings = settings_for(size, "data.crop_min_area=1", "data.flip=false")
    ours = reduced(encoded(plate, "JPEG", quality=100), some_draws()[0], settings)[..., 0]
    assert decoded == [{16: (101, 101), 32: (101, 101), 64: (201, 201), 224: (801, 801)}[size]]
    too_fine = np.hypot(*(np.indices((size, size)) + 0.5 - size / 2)) > size * size / side + 2
    not_filtered = np.asarray(plate.resize((size, size), Image.Resampling.NEAREST))
    assert ours[too_fine].std() < 2 < 50 < not_filtered[too_fine].std()


@pytest.mark.parametrize("markers", [{}, GRID])
@pytest.mark.parametrize("size", [16, 32, 64, 224])
def test_a_marker_is_where_the_box_puts_it(size, markers):
    width, height, x, y = 811, 613, 420.5, 290.5
    rows, columns = np.indices((height, width)) + 0.5
    spot = np.rint(255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * 30**2))).astype(np.uint8)
    contents = encoded(Image.fromarray(spot).convert("RGB"), "JPEG", quality=100, **markers)
    settings = settings_for(size, "data.crop_min_area=0.6")
    for draws in some_draws():
        left, top, right, bottom = training_box(width, height, draws, settings)
        ours = reduced(contents, draws, settings)[:, :: -1 if is_flipped(draws, settings) else 1, 0]
        down, across = (np.average(place + 0.5, weights=ours) / size for place in np.indices(ours.shape))
        # In the file's pixels, of which a shrunk one covers up to eight.
        assert (left + across * (right - left), top + down * (bottom - top)) == pytest.approx((x, y), abs=0.4)


@pytest.mark.parametrize("options", [{}, GRID, {"progressive": True}, {"icc_profile": b"x" * 99, "comment": b"y"}])
def test_the_same_files_are_damaged_whatever_the_crop(options):
    contents, random = encoded(tile("china", 0, (96, 160)), "JPEG", **options), np.random.default_rng(0)
    settings, scan = settings_for(16, "data.crop_min_area=0.05"), contents.index(b"\xff\xda")
    spoilt = [contents[:length] for length in (3, 20, scan, scan + 20, len(contents) // 2, -30, -2, -1)]
    spoilt += [contents[:-40] + bytes([0xFF, marker]) + contents[-38:] for marker in range(0xC0, 0x100)]
    for at in [*random.integers(scan + 14, size=200), *random.integers(len(contents), size=50)]:
        spoilt.append(contents[:at] + random.bytes(1) + contents[at + 1 :])

    def reason(read, *arguments):
        try:
            read(*arguments)
        except DamagedError as error:
            return str(error)

    expected = [reason(decode, each) for each in spoilt]
    assert 20 < sum(map(bool, expected)) < len(spoilt) - 20
    for draws in some_draws(3):
        assert [reason(reduced, each, draws, settings) for each in spoilt] == expected


@pytest.mark.parametrize(("sides", "reason"), [((13_000, 13_000), "over the limit"), ((65_535, 100), "broken")])
def test_a_header_past_a_limit_is_damage(sides, reason):
    contents = encoded(tile("china", 0), "JPEG")
    at = contents.index(b"\xff\xc0") + 5
    contents = contents[:at] + b"".join(side.to_bytes(2) for side in sides) + contents[at + 4 :]
    with pytest.raises(DamagedError, match=reason):
        reduced(contents, some_draws()[0], settings_for(16))


@pytest.mark.parametrize(
    ("kind", "sides"), [("PNG", (200, 150)), ("WEBP", (200, 150)), ("JPEG", (64, 64)), ("JPEG", (1, 1))]
)
def test_other_formats_and_tiny_jpegs_keep_their_bits(kind, sides):
    contents = encoded(tile("china", 0, sides), kind)
    assert distance(contents, settings_for(32)) == 0


@pytest.mark.parametrize("sides", [(1, 300), (300, 1), (65, 2)])
def test_a_sliver_is_cropped(sides):
    assert distance(encoded(tile("china", 0, sides), "JPEG", **GRID), settings_for(32)) < 1


@pytest.mark.parametrize(("folder", "limit"), [("awkward", 1), ("photos", 0.5)])
def test_real_files_are_close_to_full_decoding(folder, limit):
    settings = settings_for(224)
    format, examples = PixelFormat.of(settings.data), open_source(str(shared(f"data/{folder}"))).splits["all"]
    for position, draws in enumerate(some_draws(len(examples))):
        contents = examples[position].image
        full = training_crop(format.conform(decode(contents)), draws, settings)
        assert np.abs(reduced(contents, draws, settings) - full.astype(float)).mean() < limit, examples.path(position)


@pytest.fixture
def jpegs(tmp_path):
    (folder := tmp_path / "jpegs").mkdir()
    for number in range(8):
        tile("china", number, (400, 300)).save(folder / f"{number}.jpg")
    return folder


def opened(folder, *overrides):
    chosen = [f"data.source={folder}", "data.crop=true", "train.batch_size=8", *overrides]
    return Dataset.open(load_settings("digits", chosen))


def test_pictures_choose_reduced_and_a_run_without_the_setting_keeps_full(jpegs):
    assert opened(jpegs, "data.pixels=bands").settings.data.decode == "full"
    assert opened(jpegs, "data.decode=full").settings.data.decode == "full"
    dataset = opened(jpegs)
    assert dataset.settings.data.decode == "reduced"
    files = [path.read_bytes() for path in jpegs.iterdir()]
    for choice in ("full", None, "reduced"):
        settings = dataset.settings.replace({"data.decode": choice})
        images = load_rows(dataset.train, settings, 0, range(8)).images
        exact = [
            any((image == by_pillow(file, draws, settings)).all() for file in files)
            for image, draws in zip(images, some_draws(8), strict=True)
        ]
        assert exact == [choice != "reduced"] * 8


@pytest.mark.slow
def test_the_benchmark_runs(jpegs, monkeypatch, capsys):
    import torch

    from benchmarks import loader

    # The benchmark would leave this process on one core and one thread.
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(sys, "argv", ["loader.py", "--data", str(jpegs), "--rounds", "1", "--json"])
    loader.main()
    result = json.loads(capsys.readouterr().out)
    speeds = result["images_per_cpu_second"]
    peer = max(speeds["torchvision_pillow"], speeds["torchvision_tensor"])
    assert (result["ratio"], result["packed_ratio"]) == pytest.approx(
        (speeds["ocl"] / peer, speeds["ocl_packed"] / peer)
    )
    assert 0 < result["difference_from_full"]["mean"] < 0.5
