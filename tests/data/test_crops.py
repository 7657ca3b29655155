import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp

from ocl.config.recipes import load_settings
from ocl.data.order import uniforms
from ocl.data.transforms import DRAWS, EvalCrop, random_box, training_crop
from tests.support.images import photograph, tile


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0.01, 1), st.integers(0, 1000))
def test_a_random_box_lies_inside_the_image(width, height, min_area, step):
    left, top, right, bottom = random_box(width, height, min_area, uniforms(0, step, range(1), DRAWS - 1)[0])
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_crop_and_flip_can_each_be_turned_off():
    image = tile("china", 0, (16, 16))

    def outcomes(*overrides):
        settings = load_settings("digits", overrides)
        return {training_crop(image, draws, settings).tobytes() for draws in uniforms(0, 0, range(20), DRAWS)}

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
        assert (EvalCrop(224, 0.875)(picture) == np.asarray(expected)).all()
