import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import (
    ocl,
    ocl_json,
    refusal,
    snapshot,
)


def test_help_does_not_import_jax():
    done = ocl("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pretrain" in done.stdout
    assert "typer" in imported
    assert not {"jax", "numpy"} & imported


def test_the_python_interface_is_small_and_lazy():
    program = "import sys, ocl; ocl.load_recipe('digits'); print(*ocl.__all__, 'jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["load_encoder", "load_recipe", "pretrain", "tsp_loss", "False"]


def test_recipes_are_listed_a_line_each():
    names = [line.split()[0] for line in ocl("recipes").stdout.splitlines()]
    assert names == list(ocl_json("recipes"))
    assert names[:6] == ["cifar10", "cifar10_best", "digits", "vit_b16", "vit_l16", "vit_s16"]
    assert names[6:10] == ["finetune_base", "finetune_large", "finetune_small", "linear_probe"]
    assert names[10:] == [
        "batch_mask_cifar10", "batch_mask_imagenet", "central_views", "kappa_schedule", "kappa_temperature",
        "objectives", "options", "projection_head",
    ]  # fmt: skip


def test_the_papers_run_can_be_planned_without_its_data():
    plan = ocl_json("plan", "vit_l16", "--gpus", "8", "--config.train.epochs=100")
    assert (plan["steps"], plan["tokens_per_view"], plan["settings"]["model"]["dtype"]) == (62_500, 59, "bfloat16")
    assert "2 x 58 of 196 patches" in ocl("plan", "vit_l16", "--gpus", "8").stdout
    assert "number of devices (3)" in ocl("plan", "vit_l16", "--gpus", "3", status=2).stderr


def test_a_preview_shows_two_disjoint_parts_of_each_image(tmp_path):
    ocl("preview", "digits", "--out", tmp_path / "new/views.png", "--count", "1")
    sheet = np.asarray(Image.open(tmp_path / "new/views.png"))
    image, a, b = (sheet[24:184, 6 + 166 * place :][:, :160] for place in range(3))
    shown = [(view == image).all(axis=-1) for view in (a, b)]
    assert [part.mean() for part in shown] == [6 / 16, 6 / 16]
    assert not (shown[0] & shown[1]).any()
    assert image.std() > 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["objective.mask_ration=0.5"], "Did you mean objective.mask_ratio?"),
        (["--config.objective.mask_ratio=75"], "below 1"),
        (["train.batch_size=2048"], "larger than the data"),
        (["data.source=nowhere"], "nowhere does not exist"),
        (["data.source=."], "is empty"),
        (["data.split=dev"], "train, test"),
        (["data.mean=123"], "from 0 to 1"),
        (["eval.source=nowhere"], "nowhere does not exist"),
        (["init=nowhere"], "nowhere does not exist"),
        (["--workdir", "gs://bucket/run"], "gcsfuse"),
    ],
)
@pytest.mark.parametrize("command", [["pretrain"], ["submit", "--on", "local"]], ids=["pretrain", "submit"])
def test_bad_input_gets_one_message_and_leaves_nothing(tmp_path, command, arguments, message):
    assert message in refusal(*command, "digits", "--workdir", "run", *arguments, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "checkpoints"])
def test_a_workdir_that_holds_something_else_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"format_version": 1}))
    before = snapshot(tmp_path)
    assert "holds something else" in refusal("pretrain", "digits", "--workdir", tmp_path)
    assert "is a file" in refusal("pretrain", "digits", "--workdir", tmp_path / name)
    assert "not a run folder" in refusal("ledger", tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_several_ledgers_add_up_in_a_table_and_in_csv(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / '=a, "b" [red]')
    one, other, total = csv.DictReader(ocl("ledger", finished, copy, "--csv").stdout.splitlines())
    assert (other["workdir"], total["images_seen"]) == (str(copy), "640")
    assert float(total["wall_hours"]) == pytest.approx(2 * float(one["wall_hours"]))
    assert str(copy) in ocl("ledger", finished, copy).stdout
    assert "GPU-hours none" in " ".join(ocl("ledger", copy).stdout.split())
    assert ocl("status", copy).stdout.split()[:2] == ["State", "done"]
    assert "Nothing is running" in ocl("cancel", copy).stdout
