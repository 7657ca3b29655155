import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.stats import ks_2samp

from ocl.config.recipes import load_settings
from ocl.data.dataset import Dataset
from ocl.data.decode import decode, read_image
from ocl.data.examples import Example
from ocl.data.loader import batches, load_rows
from ocl.data.order import uniforms
from ocl.data.sources import open_source
from ocl.data.transforms import DRAWS, centre_crop, random_box, training_crop
from ocl.errors import InputError
from tests.support.commands import shared
from tests.support.images import encoded, photograph, tile


def decoded(image, *arguments, **options):
    return np.asarray(decode(Example(encoded(image, *arguments, **options), 0)))


def test_sixteen_bits_are_scaled_and_not_clipped():
    assert decoded(Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))).tolist() == [[0, 100, 255]]


def test_transparency_is_put_on_white():
    pixels = np.array([[[10, 20, 30, 0], [10, 20, 30, 255]]], np.uint8)
    assert decoded(Image.fromarray(pixels)).tolist() == [[[255, 255, 255], [10, 20, 30]]]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied(kind):
    upright, exif = tile("china", 0, (64, 32)), Image.Exif()
    exif[0x0112] = 6  # stored turned a quarter to the left
    pixels = decoded(Image.fromarray(np.rot90(upright)), kind, exif=exif)
    assert np.abs(pixels - np.asarray(upright, float)).mean() < 10


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_as_pillow_gives_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    contents = encoded(tile("china", 0), "JPEG", exif=exif)
    assert decode(Example(contents, 0)).tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(contents))).tobytes()


def test_malformed_metadata_does_not_spoil_a_picture():
    # Orientation 6, then a resolution stored as text.
    tags = struct.pack("<HHHIHxxHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    assert decoded(tile("china", 0), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags).shape == (28, 20, 3)
    assert decoded(tile("china", 0), "PNG", exif=b"Exif\0\0nonsense").shape == (20, 28, 3)


def test_the_awkward_files_all_decode():
    examples = open_source(str(shared("data/awkward"))).splits["all"]
    images = {examples.name(i).rpartition("/")[2]: read_image(examples, i, 3)[0] for i in range(len(examples))}
    assert len(images) == 26
    for number in (3, 6, 7):
        assert np.abs(np.asarray(images[f"Landscape_{number}.jpg"], float) - images["Landscape_1.jpg"]).mean() < 5


@pytest.mark.parametrize("contents", [b"", b"text", encoded(photograph(), "JPEG")[:5000]], ids=["empty", "text", "cut"])
def test_a_damaged_file_is_named(tmp_path, contents):
    (tmp_path / "bad.jpg").write_bytes(contents)
    with pytest.raises(InputError, match=r"bad\.jpg"):
        read_image(open_source(str(tmp_path)).splits["all"], 0, 3)


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0.01, 1), st.integers(0, 1000))
def test_a_random_box_lies_inside_the_image(width, height, min_area, step):
    left, top, right, bottom = random_box(width, height, min_area, uniforms(0, step, range(1), DRAWS - 1)[0])
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_crop_and_flip_can_each_be_turned_off():
    image = tile("china", 0, (16, 16))

    def outcomes(*overrides):
        data = load_settings("digits", overrides).data
        return {training_crop(image, draws, data).tobytes() for draws in uniforms(0, 0, range(20), DRAWS)}

    assert outcomes("data.crop=false", "data.flip=false") == {image.tobytes()}
    assert outcomes("data.crop=false", "data.flip=true") == {image.tobytes(), np.asarray(image)[:, ::-1].tobytes()}
    assert len(outcomes("data.crop=true", "data.flip=false")) > 10


@pytest.mark.slow
def test_crops_match_torchvision():
    import torch
    from torchvision import transforms

    torch.manual_seed(0)
    image = photograph()
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    boxes = [random_box(*image.size, 0.2, draws) for draws in uniforms(0, 0, range(3000), DRAWS - 1)]
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    assert ks_2samp(np.array(ours), np.array(theirs)).pvalue.min() > 0.001

    for picture in (image, image.transpose(Image.Transpose.ROTATE_90)):
        expected = transforms.CenterCrop(224)(transforms.Resize(256, transforms.InterpolationMode.BICUBIC)(picture))
        assert (centre_crop(picture, 224, 0.875) == np.asarray(expected)).all()


@pytest.mark.slow
def test_batches_do_not_depend_on_workers_hosts_or_the_first_step():
    dataset = Dataset.open(load_settings("digits", ["train.batch_size=300", "data.crop=true", "data.flip=true"]))
    whole = [load_rows(dataset.train, dataset.settings, step, range(300)) for step in range(9)]
    for workers in (0, 2):
        part = list(batches(dataset.train, dataset.settings, range(3, 9), range(150, 300), workers))
        np.testing.assert_array_equal(part, np.array(whole)[3:, 150:])
