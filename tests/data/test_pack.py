import fcntl
import io
import itertools
import json
import os
import pickle
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from ocl.config.recipes import load_settings
from ocl.data.dataset import Dataset
from ocl.data.decoding.decode import decode
from ocl.data.loader import load_rows
from ocl.data.packing import publish
from ocl.data.packing.pack import pack
from ocl.data.packing.staging import ShardWriter
from ocl.data.packing.writer import Options
from ocl.data.sources import locate, open_source
from ocl.errors import InputError, StoppedError
from tests.support.commands import OCL, snapshot
from tests.support.images import encoded, photograph, tile, write_files


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my_set"


def packed(source, out, **options):
    pack(str(source), out, Options(**options))
    return open_source(str(out))


def everything(source):
    return {
        name: [(split.path(at), split.label(at), *split[at]) for at in range(len(split))]
        for name, split in source.splits.items()
    }


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(source, out, monkeypatch, after_shards=2, **options):
    commit, committed = ShardWriter.commit, itertools.count()

    def commit_until_interrupted(writer, ends_part):
        if next(committed) == after_shards:
            raise KeyboardInterrupt
        commit(writer, ends_part)

    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(ShardWriter, "commit", commit_until_interrupted)
        pack(str(source), out, Options(shard_images=10, **options))


def test_a_packed_set_has_its_folders_bytes_paths_and_labels(photos, out):
    write_files(photos, [os.fsdecode(b"train/ caf\xe9\n/\xff.png"), "train/loose.png", "all/1.png", "odd name/1.png"])
    source, folder = packed(photos, out, shard_images=7), open_source(str(photos))
    assert source.classes == folder.classes == [os.fsdecode(b" caf\xe9\n"), "china", "flower"]
    assert everything(source) == everything(folder)
    assert all((photos / path).read_bytes() == image for path, _, image, _ in everything(source)["train"])
    assert everything(pickle.loads(pickle.dumps(open_source(str(out), source.index)))) == everything(folder)


@pytest.mark.parametrize(
    ("below", "overrides"), [("train", ["data.holdout=0.25"]), (".", ["objective.name=finetune", "data.crop=true"])]
)
def test_packing_changes_no_batch_even_with_damaged_files(photos, out, below, overrides):
    (photos / "train/china/03.png").write_bytes(b"")
    (photos / "train/flower/04.png").write_bytes((photos / "train/flower/04.png").read_bytes()[:300])
    write_files(photos, ["train/unlabelled.png"])
    result = pack(str(photos / below), out, Options(shard_images=7))

    def batches(source):
        dataset = Dataset.open(load_settings("digits", [f"data.source={source}", "train.batch_size=12", *overrides]))
        found = [load_rows(dataset.train, dataset.settings, step, range(12)) for step in range(8)]
        return [(rows.images.tobytes(), rows.labels.tolist(), rows.damaged) for rows in found]

    expected = batches(photos / below)
    assert batches(out) == expected
    met = {tuple(damage) for *_, damaged in expected for damage in damaged}
    assert met and met <= {(file["path"], file["reason"]) for file in result["damaged"]}


def test_damaged_files_can_be_dropped_and_a_set_of_nothing_else_is_refused(tmp_path, out):
    root = write_files(tmp_path / "data", ["b.png", "d.png"])
    for name in ("a.png", "c.png"):
        (root / name).touch()
    source = packed(root, out, drop_damaged=True, shard_images=1)
    assert [path for path, *_ in everything(source)["all"]] == ["b.png", "d.png"]
    for name in ("b.png", "d.png"):
        (root / name).unlink()
    with pytest.raises(InputError, match=r"No image.*a\.png: it is empty"):
        packed(root, tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_digits_and_packed_sets_can_be_packed(tmp_path, out):
    first, digits = packed("digits", out), open_source("digits").splits["test"]
    images = [Image.open(io.BytesIO(image)) for _, _, image, _ in everything(first)["test"]]
    np.testing.assert_array_equal(images, digits.images)
    assert everything(packed(out, tmp_path / "again")) == everything(first)


def test_downsizing_turns_photographs_upright_and_leaves_small_files_alone(tmp_path, out):
    (root := tmp_path / "data").mkdir()
    upright, exif = photograph().resize((300, 200)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(root / "camera.jpg", exif=exif, quality=98)
    upright.save(root / "lossless.png")
    tile("china", 0, (500, 100)).save(root / "small.jpg")
    camera, lossless, small = (image for _, _, image, _ in everything(packed(root, out, short_side=100))["all"])
    expected = np.asarray(upright.resize((150, 100), Image.Resampling.BICUBIC), float)
    assert np.abs(Image.open(io.BytesIO(camera), formats=["JPEG"]) - expected).mean() < 4
    np.testing.assert_array_equal(Image.open(io.BytesIO(lossless)), expected)
    assert small == (root / "small.jpg").read_bytes()


@pytest.mark.parametrize(
    ("dtype", "bands"), [("uint16", 13), ("uint16", 1), ("uint8", 4), ("int16", 3), ("float32", 2)]
)
def test_tiles_keep_their_precision(tmp_path, out, dtype, bands):
    (root := tmp_path / "data").mkdir()
    values = np.random.default_rng(0).uniform(0, 255 if dtype == "uint8" else 3000, (16, 24, bands)).astype(dtype)
    np.save(root / "a.npy", values)
    tifffile.imwrite(root / "b.tif", np.moveaxis(values, 2, 0).squeeze(), photometric="minisblack")
    means = values.reshape(8, 2, 12, 2, bands).mean(axis=(1, 3), dtype=float)
    for options, expected in (({}, values), ({"short_side": 8}, means)):
        for _, _, image, _ in everything(packed(root, out / str(len(options)), **options))["all"]:
            assert decode(image).dtype == dtype
            np.testing.assert_allclose(decode(image), expected, atol=1e-3 if dtype == "float32" else 0.5)


@pytest.mark.parametrize(
    ("dtype", "gap", "nodata"), [("float32", np.nan, None), ("int16", -9999, None), ("uint16", 0, 0)]
)
def test_downsizing_never_blends_a_gap_into_a_measurement(tmp_path, out, dtype, gap, nodata):
    (root := tmp_path / "data").mkdir()
    values = np.array([[gap, 10, gap, gap], [20, 60, gap, 7], [1, 1, 5, 5], [3, 3, 5, 5]], dtype)
    np.save(root / "a.npy", np.stack([values, np.ones_like(values)], axis=2))
    small = tifffile.imread(io.BytesIO(packed(root, out, short_side=2, nodata=nodata).splits["all"][0].image))
    np.testing.assert_array_equal(np.moveaxis(small, 2, 0), [[[30, gap], [2, 5]], [[1, 1], [1, 1]]])


def test_an_unfinished_set_is_refused_by_all_and_continued_to_the_same_bytes(photos, out, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    interrupt(photos, out, monkeypatch, short_side=12)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    command = f"ocl data pack {photos} --out {out} --short-side 12 --shard-images 10"
    for name in (out, "tfds:my_set"):
        with pytest.raises(InputError, match=f"unfinished.*{command}$"):
            open_source(str(name))
    with pytest.raises(tfds.core.DatasetNotFoundError):
        tfds.data_source("my_set", data_dir=tmp_path, download=False)

    first_shard = next(out.glob("*/00000.array_record")).stat()
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(publish, "write_json", lambda *_: signal.raise_signal(signal.SIGTERM))
        packed(photos, out, short_side=12, shard_images=10)
    with pytest.raises(InputError, match="unfinished"):
        open_source(str(out))
    for folder in (out, tmp_path / "calm"):
        packed(photos, folder, short_side=12, shard_images=10)
    assert files_of(out) == files_of(tmp_path / "calm")
    assert next(out.glob("*/*-train.*-00000-*")).stat().st_mtime_ns == first_shard.st_mtime_ns


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda photos: None, {"short_side": 8}, "no --short-side then, --short-side 8 now"),
        (lambda photos: write_files(photos, ["val/china/new.png"]), {}, "other (source|files)"),
        (lambda photos: write_files(photos, ["train/china/00.png"]), {}, "other (source|files)"),
    ],
)
def test_other_options_or_files_are_refused(photos, out, monkeypatch, finished, change, options, message):
    packed(photos, out, shard_images=10) if finished else interrupt(photos, out, monkeypatch)
    before = snapshot(out)
    change(photos)
    with pytest.raises(InputError, match=message):
        packed(photos, out, shard_images=10, **options)
    assert snapshot(out) == before


def test_nothing_else_is_ever_overwritten(photos, out, monkeypatch):
    write_files(out, ["1.0.0/dataset_info.json"])
    before = snapshot(photos.parent)
    for taken in (out, photos, photos / "train/china/00.png", photos / "train/china/00.png/below"):
        with pytest.raises(InputError, match=r"holds something else|is a file"):
            packed(photos, taken)
    assert snapshot(photos.parent) == before

    interrupt(photos, busy := photos.parent / "busy", monkeypatch)
    with next(busy.glob("*/lock")).open("ab") as lock, pytest.raises(InputError, match="Another"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        packed(photos, busy, shard_images=10)


@pytest.mark.parametrize(
    ("pattern", "harm", "message"),
    [
        ("*-val.*", os.unlink, "is missing"),
        ("*-val.*", lambda path: os.truncate(path, 1000), "has 1,000 bytes"),
        ("*.npz", os.unlink, "is missing"),
        ("ocl_pack.json", lambda path: path.write_text('{"format_version": 2}'), "newer ocl"),
    ],
)
def test_a_partial_copy_or_a_later_format_is_refused(photos, out, pattern, harm, message):
    packed(photos, out)
    harm(next(out.glob(f"1.0.0/{pattern}")))
    with pytest.raises(InputError, match=message):
        open_source(str(out))


@pytest.mark.slow
def test_tfds_opens_a_packed_set_without_ocl_and_ocl_packs_without_tensorflow(photos, out, tmp_path):
    (tiles := tmp_path / "tiles").mkdir()
    np.save(tiles / "a.npy", np.arange(80, dtype=np.uint16).reshape(4, 4, 5))
    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "tensorflow.py").write_text("raise ModuleNotFoundError('tensorflow')")
    command = [*OCL, "data", "pack", photos, "--out", out, "--shard-images", "20", "--json"]
    result = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(blocked)}))
    assert result["in_tfds"].startswith("tfds.data_source(")
    program = f"""
import io, json, sys
sys.modules["ocl"] = None
import numpy as np, tensorflow_datasets as tfds
train = {result["in_tfds"]}["train"]
example, (tile,) = train[47], {pack(str(tiles), tmp_path / "odd-name", Options())["in_tfds"]}["train"]
name = train.dataset_info.features["label"].int2str(example["label"])
values = np.load(io.BytesIO(tile["image"])).ravel().tolist()
print(json.dumps([len(train), name, example["path"].decode(), example["image"].tolist(), values]))
"""
    pixels = np.asarray(Image.open(photos / "train/flower/23.png")).tolist()
    found = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert found == [48, "flower", "train/flower/23.png", pixels, list(range(80))]


def test_the_command_for_an_unprepared_set_prepares_it(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class Swatches(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("2.0.0")
        BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="small"), tfds.core.BuilderConfig(name="large"))

        def _info(self):
            features = tfds.features.FeaturesDict({"image": tfds.features.Image()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"image": encoded(tile("china", 0))}

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "it's here"))
    with pytest.raises(InputError, match="not prepared") as refused:
        locate("tfds:swatches:2.0.0")
    python, flag, program = shlex.split(str(refused.value).partition("Apache Beam: ")[2])
    assert (python, flag) == (sys.executable, "-c")
    exec(program, {})
    with pytest.raises(InputError, match=r"Name one: tfds:swatches/small:2\.0\.0\.$"):
        locate("tfds:swatches:2.0.0")
    assert open_source("tfds:swatches/small:2.0.0").splits["train"][0].image == encoded(tile("china", 0))
