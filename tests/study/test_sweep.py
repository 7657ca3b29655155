import csv
import json
import shutil
import signal

import pytest

from ocl.errors import InputError
from tests.support.browser import open_offline
from tests.support.commands import TINY, attempts, checkpoints, here, ocl, ocl_json, reach, snapshot, until
from tests.support.commands import Background as Process

pytestmark = pytest.mark.slow

OWN_CACHE = {"JAX_COMPILATION_CACHE_DIR": ""}
HOSTILE = ['=1+1</td><script>console.error("ran")</script>', '$x^$ 50% & \\input{a}_# <img src="http://127.0.0.1:9/">']


def sweep(folder, *more):
    settings = [*TINY, "train.steps=10", "monitor.every_steps=5", "monitor.bank_size=50"]
    return ["sweep", "digits", "--workdir", folder, *settings, "--factor", "objective.mask_ratio=0,0.5", *more]


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A study of one seed that is killed in its second run, run again, and then given another seed."""
    folder = tmp_path_factory.mktemp("study") / "it's $(mine)"
    first, second = (folder / f"runs/mask_ratio-{level}_seed-0" for level in (0, 0.5))
    killed = Process(*sweep(folder, "--seeds", "1"), env=OWN_CACHE)
    try:
        until(lambda: attempts(second))
    finally:
        killed.end()
    seen = {"first": snapshot(first), "again": ocl(*sweep(folder, "--seeds", "1"), env=OWN_CACHE)}
    seen |= {"compiled": set(folder.glob("compiled/*")), "second": snapshot(second)}
    return folder, seen | {"grown": ocl_json(*sweep(folder, "--seeds", "2", "--max-parallel", "2"), env=OWN_CACHE)}


def test_no_finished_run_is_repeated_and_a_new_seed_compiles_nothing(story):
    folder, seen = story
    assert "one seed gives no interval" in seen["again"].stdout
    assert seen["first"] | seen["second"] == {
        path: value for path, value in snapshot(folder / "runs").items() if "seed-0" in str(path.relative_to(folder))
    }
    assert [len(attempts(run)) for run in folder.glob("runs/*")] == [1] * 4
    assert (seen["grown"]["state"], seen["grown"]["counts"]) == ("done", {"done": 4})
    assert len([path for path in seen["compiled"] if "jit_step" in path.name]) == 2
    assert set(folder.glob("compiled/*")) == seen["compiled"]


def test_a_runs_scores_are_those_of_ocl_eval(story, tmp_path):
    run = story[1]["grown"]["runs"][3]
    copy = shutil.copytree(run["workdir"], tmp_path / "copy")
    knn, linear = here("eval", copy, "--data", "digits", "--protocol", "knn,linear")["results"]
    assert (run["levels"], run["seed"]) == ({"objective.mask_ratio": "0.5"}, 1)
    assert (run["knn_top1"], run["linear_top1"]) == (pytest.approx(knn["top1"]), pytest.approx(linear["top1"], abs=0.5))


def test_status_and_ledger_cover_a_study_and_its_copy(story, tmp_path):
    copy = shutil.copytree(story[0], tmp_path / "copy")
    total = here("ledger", copy)
    assert (total["attempts"], total["images_seen"]) == (4, 4 * 10 * 16)
    assert here("status", copy)["device_hours"] == total["device_hours"]
    shutil.rmtree(copy / "runs/mask_ratio-0_seed-1")
    assert "3 done" in (shown := ocl("status", copy).stdout)
    assert "pending" in shown
    plan = here(*sweep(copy)[:-2], "--factor", "objective.mask_ratio=0.25,0,0.5", "--seeds", 2, "--dry-run")
    assert (plan["runs"], plan["runs_to_do"]) == (6, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["objective.kappa=2"], "objective.kappa was 0.015625 and is now 2"),
        (["--rate-rule", "sqrt"], "--rate-rule was linear and is now sqrt"),
        (["--factor", "data.flip=true,false"], "the list of factors"),
        (["eval.source=photos"], "images to train or to score on have changed"),
    ],
)
def test_a_study_that_has_begun_keeps_its_terms(story, photos, monkeypatch, change, message):
    monkeypatch.chdir(photos.parent)
    before = snapshot(story[0])
    with pytest.raises(InputError, match=message):
        here(*sweep(story[0])[:-1], "objective.mask_ratio=0.25,0.4", *change)  # only new cells
    assert snapshot(story[0]) == before


def test_the_report_has_the_findings_and_the_tables(story, tmp_path):
    written = here("report", story[0], "--out", tmp_path)
    runs, effects = table(tmp_path / "results.csv"), table(tmp_path / "effects.csv")
    assert [(run["objective.mask_ratio"], run["seed"], run["status"]) for run in runs] == [
        (level, seed, "done") for level in ("0", "0.5") for seed in "01"
    ]
    assert {(run["updates"], run["images_seen"]) for run in runs} == {("10", "160")}
    assert all(0 < float(run["step_device_hours"]) < float(run["device_hours"]) for run in runs)
    text, images = open_offline(tmp_path / "report.html")
    for effect, metric in zip(effects, ("knn_top1", "linear_top1"), strict=True):
        scores = [float(run[metric]) for run in runs]
        estimate = (sum(scores[2:]) - sum(scores[:2])) / 2
        assert (effect["metric"], effect["contrast"], float(effect["estimate"])) == (
            metric,
            "0.5 - 0",
            pytest.approx(estimate),
        )
        interval = f"{float(effect['low']):z.1f} to {float(effect['high']):z.1f}"
        assert f"mask_ratio 0.5 against 0: {estimate:+z.1f} points ({interval})" in text.partition("Heat map")[0]
    assert "these moved too: tokens per view (3 / 2)" in text
    assert images == 5
    assert [(tmp_path / name).read_bytes()[:4] for name in written["files"] if name.endswith(".pdf")] == [b"%PDF"] * 5
    for stated in (
        "standard deviation",
        "497 images of the split test",
        "logistic",
        "updates (10 a run)",
        "proportional",
    ):
        assert stated in (tmp_path / "table.tex").read_text()


def test_names_and_values_stay_text(story, tmp_path):
    copy = shutil.copytree(story[0], tmp_path / "<b>copy")
    saved = json.loads((copy / "study.json").read_text())
    saved["factors"] = {"data.source": HOSTILE}
    for cell, level in zip(saved["cells"], HOSTILE, strict=True):
        cell["levels"] = {"data.source": level}
    (copy / "study.json").write_text(json.dumps(saved))
    here("report", copy)
    text, _ = open_offline(copy / "report.html")
    assert f"source {HOSTILE[1]} against {HOSTILE[0]}" in text
    assert text.startswith("<b>copy")
    assert [run["data.source"] for run in table(copy / "results.csv")[1:3]] == [f"'{HOSTILE[0]}", HOSTILE[1]]
    assert r"\$x\textasciicircum{}\$ 50\% \& \textbackslash{}input\{a\}\_\#" in (copy / "table.tex").read_text()


def test_a_runs_report_has_its_curves_time_attempts_and_scores(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "<i>run")
    score = here("eval", run, "--data", "digits", "--protocol", "linear")
    assert here("report", run)["report"] == str(run / "report.html")
    text, images = open_offline(run / "report.html")
    assert images == 2
    for expected in ("<i>run", "Done, at step 20 of 20", f"{score['top1']:.1f}% top-1", "0 to 20", "1 x cpu"):
        assert expected in text


def test_a_failed_cell_is_marked_and_the_rest_are_fine_tuned(workdir):
    command = [*sweep(workdir)[:-2], "--factor", "train.base_learning_rate=1e30,0.004", "--seeds", "1"]
    command += ["--finetune-setting", "train.steps=5", "data.labels_per_class=2"]
    bad, good = ocl_json(*command, status=3)["runs"]
    assert (bad["state"], good["state"], good["finetune_state"]) == ("diverged", "done", "done")
    assert "not finite" in bad["last_error"]
    assert 0 < good["finetune_top1"] < 100
    workdir = workdir.rename(workdir.with_name("moved"))
    assert here(*command, "--workdir", workdir, "--dry-run")["runs_to_do"] == 0
    findings, cautions = map(here("report", workdir).get, ("findings", "cautions"))
    assert [sentence.rpartition(": ")[2] for sentence in cautions] == ["1 diverged.", "1 pending."]
    assert "no finished run with train.base_learning_rate=1e+30" in findings["finetune_top1"][0]
    assert [run["status"] for run in table(workdir / "results.csv")] == ["diverged", "done"]
    assert table(workdir / "effects.csv") == []


def test_a_study_is_stopped_by_a_signal_or_by_cancel_and_saves(start, workdir):
    command, run = sweep(workdir, "train.steps=1000000", "monitor.every_steps=0"), workdir / "runs/mask_ratio-0_seed-0"
    running = start(*command)
    reach(run, 5)
    assert "in use" in ocl(*command, status=2).stderr
    assert here("status", workdir)["counts"] == {"running": 1, "pending": 5}
    running.signal(signal.SIGINT)
    assert "The same command continues the study" in running.ends_with(75)
    (saved,) = checkpoints(run)

    running = start(*command)
    reach(run, saved + 5)
    assert here("cancel", workdir)["runs_stopped"] == 1
    running.ends_with(75)
    assert [attempt["first_step"] for attempt in attempts(run)] == [0, saved]
    assert here("status", workdir)["counts"] == {"preempted": 1, "pending": 5}
