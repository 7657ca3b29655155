"""Each objective has its own defaults, however it is named."""

import copy
import pickle

import pytest
from ml_collections import FrozenConfigDict

import ocl
from ocl.config.recipes import configure, load_settings
from ocl.config.validate import resolve
from ocl.errors import InputError


@pytest.mark.parametrize(
    ("overrides", "ratio"),
    [
        ([], 0.4),
        (["objective.name=ocl"], 0.4),
        (["objective.name=mae"], 0.75),
        (["objective.name=ocl_plus"], 0.3),
        (["objective.mask_ratio=0.6", "objective.name=mae"], 0.6),
    ],
)
def test_another_objective_never_inherits_the_recipes_mask_ratio(overrides, ratio):
    assert load_settings("vit_l16", overrides).objective.mask_ratio == ratio


def test_the_same_holds_in_python_and_an_assigned_value_stays():
    config = ocl.load_recipe("vit_l16")
    assert config.objective.mask_ratio == 0.4
    for each in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        each.objective.name = "mae"
        assert resolve(each).objective.mask_ratio == 0.75
    config.objective.mask_ratio = 0.4
    config.objective.name = "mae"
    assert resolve(config).objective.mask_ratio == 0.4
    config = ocl.load_recipe("vit_l16", ["objective.mask=block"])
    config.objective.name = "mae"
    assert (config.objective.mask, config.objective.mask_ratio) == ("block", 0.75)


def test_and_in_a_plain_dict_and_a_recipe_of_ones_own(tmp_path):
    assert resolve({"data": {"source": "digits"}, "objective": {"name": "mae"}}).objective.mask_ratio == 0.75
    recipe = tmp_path / "mine.py"
    recipe.write_text("def get_config():\n    return {'objective': {'name': 'mae', 'mask': 'block'}}\n")
    own, other = (
        load_settings(recipe, ["data.source=digits", *more]).objective for more in ([], ["objective.name=ocl"])
    )
    assert (own.mask_ratio, own.mask, other.mask_ratio, other.mask) == (0.75, "block", 0.3, "independent")


def test_pretrain_takes_a_dict_of_dotted_keys_and_a_frozen_config():
    for config in ({"data.source": "digits", "train.steps": 2}, FrozenConfigDict({"train": {"steps": 2}})):
        assert resolve(configure(config, {"data.source": "digits"}, {})).train.steps == 2


def test_ocl_plus_is_ocl_with_four_options():
    paper, plus = (vars(load_settings("cifar10", [f"objective.name={name}"]).objective) for name in ("ocl", "ocl_plus"))
    changed = {key: (paper[key], value) for key, value in plus.items() if paper[key] != value and key != "name"}
    assert changed == {
        "separate_crops": (False, True),
        "colour_jitter": (0, 0.4),
        "greyscale": (0, 0.2),
        "head_depth": (0, 3),
    }
    assert vars(load_settings("cifar10_best", ["objective.name=ocl"]).objective) == paper


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.name=mae objective.mask_ratio=0", "hides no patch"),
        ("objective.name=mae objective.mask_ratio=0.95", "leaves a view empty"),
        ("objective.name=mae objective.decoder_heads=5", r"decoder_heads \(5\) must divide"),
        ("objective.name=mae objective.decoder_width=30", "multiple of 4"),
        ("objective.name=mae model.patch_size=1", "at least 2"),
        ("objective.kappa=0 objective.final_kappa=1", "kappa must be above 0"),
        ("objective.colour_jitter=40", "at least 0 and at most 1"),
        ("objective.color_jitter=0.4", "Did you mean objective.colour_jitter"),
        ("objective.mask=blocks", "one of independent, block"),
    ],
)
def test_options_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_settings("digits", overrides.split())
