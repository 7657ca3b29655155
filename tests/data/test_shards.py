import gzip
import io
import json
import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ocl.data.packing.check import check
from ocl.data.packing.inputs import find_shards
from ocl.data.packing.pack import pack
from ocl.data.packing.writer import Options
from ocl.data.sources import open_source
from ocl.errors import InputError
from tests.support.images import encoded, tile, write_files

HUB_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def jpeg(number):
    return encoded(tile("china", number), "JPEG")


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, contents in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(contents)
            tar.addfile(entry, io.BytesIO(contents))
    return path


def write_parquet(path, columns, **class_names):
    """As `datasets` writes it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    features = {key: {"names": names, "_type": "ClassLabel"} for key, names in class_names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=2)
    return path


def hub_images(*numbers):
    return pa.array([{"bytes": jpeg(number), "path": f"{number}.jpg"} for number in numbers], HUB_IMAGE)


@pytest.fixture
def packed(tmp_path):
    """Each split's paths, bytes and class names."""

    def read(source, out="out", **options):
        pack(str(source), tmp_path / out, Options(**options))
        opened = open_source(str(tmp_path / out))
        names = [*opened.classes, None]
        return {
            name: [(split.path(at), split[at].image, names[split[at].label]) for at in range(len(split))]
            for name, split in opened.splits.items()
        }

    return read


def test_webdataset_shards(tmp_path, packed):
    root = tmp_path / "wds"
    write_tar(root / "train/10.tar.gz", {"./c.json": b'{"label": 2}', "./c.jpg": jpeg(2), "./._c.jpg": b"fork"})
    write_tar(root / "train/2.tar", {"a.cls": b"1\n", "a.JPG": jpeg(0), "a.npy": b"", "v1.0/b.0.jpg": jpeg(1)})
    write_tar(root / "test/0.tar", {"README.md": b"", "d.webp": b"damaged", "d.cls": b"0", "d.txt": b"a caption"})
    write_parquet(root / "train/2.parquet", {"caption": ["beside a tar"]})
    (root / "classnames.txt").write_text("tench\ncrane\ncrane\n")
    assert packed(root) == {
        "test": [("d.webp", b"damaged", "tench")],
        "train": [("a.JPG", jpeg(0), "crane"), ("v1.0/b.0.jpg", jpeg(1), None), ("c.jpg", jpeg(2), "crane (2)")],
    }
    assert check(str(root))["unreadable"] == [{"split": "test", "path": "d.webp", "reason": "it is not an image"}]


def test_a_samples_image_and_label_can_be_chosen(tmp_path, packed):
    tar = write_tar(tmp_path / "a.tar", {"a.jpg": jpeg(0), "a.depth.png": jpeg(1), "a.json": b'{"kind": 3}'})
    with pytest.raises(InputError, match="--image-key jpg"):
        packed(tar)
    assert packed(tar, image_key="depth.png", label_key="kind") == {"all": [("a.depth.png", jpeg(1), "3")]}


@pytest.mark.parametrize(("label", "message"), [(b"cat", "not a number"), (b"-5", "label -5"), (b"9" * 12, "999,999")])
def test_a_label_that_is_no_class_number_is_refused(tmp_path, packed, label, message):
    tar = write_tar(tmp_path / "a.tar", {"a.jpg": jpeg(0), "a.cls": label})
    with pytest.raises(InputError, match=message):
        packed(tar)
    assert packed(tar, label_key="none") == {"all": [("a.jpg", jpeg(0), None)]}


@pytest.mark.parametrize(
    "harm",
    [
        lambda tar, header: tar[: header + 600],
        lambda tar, header: tar[:header] + b"x" * 512 + tar[header + 512 :],
        lambda tar, header: gzip.compress(tar[:header]),
        lambda tar, header: gzip.compress(tar)[:-30],
        lambda tar, header: tar + tar,
    ],
)
def test_a_damaged_tar_is_never_taken_for_a_short_one_and_can_be_replaced(tmp_path, packed, harm):
    write_tar(tmp_path / "wds/0.tar", {"0.jpg": jpeg(0)})
    path = write_tar(tmp_path / "wds/1.tar", {f"{number}.jpg": jpeg(number) for number in range(1, 30)})
    with tarfile.open(path) as tar:
        whole, last_header = path.read_bytes(), tar.getmembers()[-1].offset
    path.write_bytes(harm(whole, last_header))
    with pytest.raises(InputError, match=r"1\.tar"):
        packed(tmp_path / "wds", shard_images=4)
    path.write_bytes(whole)
    assert [image for _, image, _ in packed(tmp_path / "wds", shard_images=4)["all"]] == list(map(jpeg, range(30)))


def test_hugging_face_parquet_files(tmp_path, packed):
    root, names = tmp_path / "hub", ["tench", "church"]
    write_parquet(
        root / "data/train-00000-of-00002.parquet", {"image": hub_images(0, 1, 2), "label": [1, 0, 1]}, label=names
    )
    nameless = pa.array([{"bytes": jpeg(3), "path": None}, None], HUB_IMAGE)
    write_parquet(root / "data/train-00001-of-00002.parquet", {"image": nameless, "label": [0, None]}, label=names)
    write_parquet(root / "data/extra-00000-of-00001-9f3a.parquet", {"image": hub_images(4), "label": [-1]}, label=names)
    assert packed(root) == {
        "extra": [("4.jpg", jpeg(4), None)],
        "train": [
            ("0.jpg", jpeg(0), "church"),
            ("1.jpg", jpeg(1), "tench"),
            ("2.jpg", jpeg(2), "church"),
            ("data/train-00001-of-00002.parquet#0", jpeg(3), "tench"),
            ("data/train-00001-of-00002.parquet#1", b"", None),
        ],
    }
    assert list(packed(root / "*/ex*.parquet", out="some")) == ["all"]


def test_parquet_columns_are_found_or_chosen(tmp_path, packed):
    columns = {"photo": [jpeg(0), jpeg(1)], "artist": [0, 0], "style": [1, 0], "place": ["sea", "land"]}
    path = write_parquet(tmp_path / "a.parquet", columns, artist=["Monet"], style=["old", "new"])
    for options, message in (({}, "--label-key: artist, style"), ({"label_key": "year"}, "no such column")):
        with pytest.raises(InputError, match=message):
            packed(path, **options)
    for key, expected in {"style": ["new", "old"], "place": ["sea", "land"], "none": [None, None]}.items():
        assert [name for *_, name in packed(path, out=key, label_key=key)["all"]] == expected


def test_unusable_parquet_files_are_refused(tmp_path, packed):
    def labelled(name, label, names):
        return write_parquet(tmp_path / name, {"image": hub_images(0), "label": [label]}, label=names)

    os.truncate(labelled("cut/a.parquet", 0, ["cat"]), 500)
    labelled("range/a.parquet", 1, ["cat"])
    labelled("mixed/a.parquet", 0, ["cat"])
    labelled("mixed/b.parquet", 0, ["dog"])
    write_parquet(tmp_path / "urls/a.parquet", {"url": ["a.jpg"]})
    messages = {"cut": "Cannot read", "range": "label 1", "mixed": "different classes", "urls": "No column.*url"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            packed(tmp_path / name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "expected",
    [
        {"imagenet1k-train-0000.tar": "train", "imagenet1k-validation-00.tar": "validation"},
        {"shard-00000-of-00002.tar": "all", "shard-00001-of-00002.tar": "all", "latest.tar": "all"},
        {"default/test/0000.parquet": "test", "default/train/0000.parquet": "train"},
        {"train-00000-of-00001.parquet": "train", "train_extra-00000-of-00001.parquet": "train_extra"},
    ],
)
def test_splits_come_from_the_names(tmp_path, expected):
    assert {shard.name: shard.split for shard in find_shards(str(write_files(tmp_path, expected)))} == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-0.tar", "more.tar"], r"ambiguous.*more\.tar"),
        (["full/train-00000-of-00001.parquet", "cropped/train-00000-of-00001.parquet"], "several sets"),
    ],
)
def test_unclear_splits_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        find_shards(str(write_files(tmp_path, names)))


def test_an_image_folder_with_a_stray_archive_is_an_image_folder(photos):
    write_tar(photos / "backup.tar", {"a.jpg": jpeg(0)})
    (photos / "train/loop").symlink_to(photos)
    assert check(str(photos))["images"] == 64
