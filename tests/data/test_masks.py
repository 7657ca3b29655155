"""Where the images and masks of a segmentation set are found."""

import pytest

from ocl.data.masks import find_mask, images_folder


@pytest.mark.parametrize("spell", [str.lower, str.title, str.upper])
def test_images_and_masks_are_found_in_any_usual_letter_case(tmp_path, spell):
    image, mask = (tmp_path / spell(name) / "training/0.png" for name in ("images", "annotations"))
    for path in (image, mask):
        path.parent.mkdir(parents=True)
        path.touch()
    assert images_folder(tmp_path) == tmp_path / spell("images")
    assert find_mask(image).samefile(mask)


def test_a_file_named_images_is_not_the_images_folder(tmp_path):
    (tmp_path / "Images").touch()
    assert images_folder(tmp_path) == tmp_path
