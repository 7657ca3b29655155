"""What a user does with a release's files. The release does it once, and the tests do it again and compare.

Every command runs in a copy of the frozen files, and nothing here knows how ocl is laid out inside.
"""

import contextlib
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.commands import here, metrics

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("format*/recorded"))
# These stand for the folder, the interpreter and the host that wrote the files.
ROOT, PYTHON, HOST = "/frozen", "/frozen/bin/python", "frozen-host"
OBJECTIVES = ("ocl", "ocl_plus", "mae", "finetune", "linear")
LAYOUTS = {"timm": "timm", "transformers": "transformers", "mae": "mae.pth"}
CLASSIFIER_LAYOUTS = ("timm", "transformers")

SHORT = "train.steps=8 train.batch_size=12 train.warmup_fraction=0.25 log.every_steps=1 monitor.every_steps=0"
PRETRAIN = "pretrain recipe.py --workdir"
FINETUNE = (
    f"finetune run --data images {SHORT} train.min_steps=none train.base_learning_rate=0.1 finetune.mixup=0.8 "
    "finetune.cutmix=1 finetune.rand_augment=9 finetune.erase=0.25 finetune.drop_path=0.1 --workdir"
)
SWEEP = "sweep recipe.py model.width=8 model.depth=1 train.steps=4 --factor objective.mask_ratio=0.25,0.5"
STUDY = f"{SWEEP} --seeds 2 --finetune --finetune-setting train.steps=2 --finetune-setting train.batch_size=12"
PACK = "data pack images --shard-images 20 --out"
ANALYZE = "run --data images --images 12 --out"
# The warm-up starts at a rate of zero, so the checkpoint of step 1 holds the first weights.
FIRST_TOO = "checkpoint.milestone_every_steps=1"


class Use(NamedTuple):
    command: str
    copy: str = ""  # A frozen folder that the command changes. It gets its own copy, in place of {out}.


# In a command, {out} is a new path that is named after the use.
USES = {
    "ocl": Use(f"{PRETRAIN} {{out}} {FIRST_TOO}"),
    "ocl_plus": Use(
        f"{PRETRAIN} {{out}} {FIRST_TOO} objective.name=ocl_plus objective.head_width=32 objective.head_output=8 seed=1"
    ),
    "mae": Use(f"{PRETRAIN} {{out}} {FIRST_TOO} objective.name=mae objective.decoder_width=16 seed=2"),
    "finetune": Use(f"{FINETUNE} {{out}} {FIRST_TOO}"),
    "linear": Use(
        f"eval run --data images --protocol linear --full --workdir {{out}} {SHORT} {FIRST_TOO} "
        "train.min_steps=none train.base_learning_rate=100"
    ),
    "resume": Use(f"{PRETRAIN} {{out}}", copy="run"),
    "resume-finetune": Use(f"{FINETUNE} {{out}}", copy="half-tuned"),
    "fork": Use(f"{PRETRAIN} {{out}} --fork run@4 seed=5"),
    "init-run": Use(f"{PRETRAIN} {{out}} init=run"),
    "init-export": Use(f"{PRETRAIN} {{out}} init=exports/timm"),
    "train-packed": Use(f"{PRETRAIN} {{out}} data.source=packed"),
    "continue-packing": Use(f"{PACK} {{out}}", copy="half-packed"),
    "check-packed": Use("data check packed"),
    "embed-packed": Use("embed run --data packed --split val --out {out}.npz"),
    "embed-run": Use("embed run --data images --split val --out {out}.npz"),
    "embed-tuned": Use("embed tuned --data images --split val --pool mean --out {out}.npz"),
    "embed-soap": Use("embed run --data images --split val --pool mean --soap soap.safetensors --out {out}.npz"),
    **{
        f"embed-{layout}": Use(f"embed exports/{name} --data images --split val --out {{out}}.npz")
        for layout, name in LAYOUTS.items()
    },
    "export-timm": Use("export run --to timm --out {out}"),
    "export-transformers": Use("export run --to transformers --out {out}"),
    "export-mae": Use("export run --to mae --out {out}.pth"),
    "export-soap": Use("export run --to timm --soap soap.safetensors --out {out}"),
    **{f"export-{to}-head": Use(f"export tuned --to {to} --with-head --out {{out}}") for to in CLASSIFIER_LAYOUTS},
    **{
        f"classify-{layout}": Use(f"eval exports/{layout}-head --data images --protocol classifier")
        for layout in CLASSIFIER_LAYOUTS
    },
    "classify-tuned": Use("eval {out} --data images --protocol classifier", copy="tuned"),
    "eval": Use("eval {out} --data images --protocol knn,linear --neighbours 5", copy="run"),
    "segment": Use("eval exports/timm --data scenes --protocol segment"),
    "status-run": Use("status run"),
    "ledger-run": Use("ledger run"),
    "ledger-tuned": Use("ledger tuned"),
    "cancel-run": Use("cancel {out}", copy="run"),
    "report-run": Use("report run --out {out}"),
    "status-study": Use("status study"),
    "ledger-study": Use("ledger study"),
    "cancel-study": Use("cancel {out}", copy="study"),
    "report-study": Use("report study --out {out}"),
    "repeat-study": Use(f"{STUDY} --workdir {{out}}", copy="study"),
    "plan-study": Use(f"{SWEEP} --seeds 3 --workdir {{out}} --dry-run", copy="study"),
    "extend-study": Use(f"{SWEEP},0.75 --seeds 1 --workdir {{out}}", copy="study"),
    "recipes": Use("recipes"),
    "plan": Use("plan recipe.py --gpus 4"),
    "bench": Use("bench recipe.py --seconds 0"),
    "preview": Use("preview recipe.py --count 2 --out {out}.png"),
    "plan-job": Use("submit recipe.py --workdir {out} --on local --dry-run"),
    # Only the answer to the submission is wanted, so its set-up line ends the job at once.
    "submit": Use("submit recipe.py --workdir {out} --on local --setup false --max-restarts 0"),
    "plan-audit": Use("audit --workdir {out} --texture 0 --redundancy 1 --mask block --objective ocl --dry-run"),
    "analyze-views": Use(f"analyze views {ANALYZE} {{out}} --draws 2 --mask-ratio 0.5"),
    "analyze-subspaces": Use(f"analyze subspaces {ANALYZE} {{out}} --k 2"),
    "analyze-attention": Use(f"analyze attention {ANALYZE} {{out}}"),
    "analyze-robustness": Use(f"analyze robustness {ANALYZE} {{out}} --k 2"),
    "analyze-soap": Use(f"analyze soap {ANALYZE} {{out}} --remove 2"),
}

# The values of these JSON keys follow from the files alone, and not from the clock or the devices.
_STEADY = {
    "state", "step", "steps", "checkpoint", "images_seen", "nominal_flops", "parameters", "trained_parameters",
    "loss", "top1", "knn_top1", "linear_top1", "miou", "examples", "updates", "runs_to_do", "flops_to_do",
}  # fmt: skip
# The keys inside these are the names of settings and of libraries, and not the command's own.
_OPAQUE = {"settings", "versions"}


class Workspace:
    """A copy of a release's files, in which each use runs at most once."""

    def __init__(self, release, folder):
        self.release, self.folder, self._printed = release, folder, {}
        shutil.copytree(release / "files", folder, dirs_exist_ok=True)
        backdate(folder / "images")

    def out(self, name):
        return self.folder / "out" / name

    def printed(self, name):
        if name not in self._printed:
            use = USES[name]
            self.out(name).parent.mkdir(exist_ok=True)
            if use.copy:
                shutil.copytree(self.folder / use.copy, self.out(name), dirs_exist_ok=True)
            with contextlib.chdir(self.folder), _without_loading_back():
                self._printed[name] = here(*use.command.format(out=f"out/{name}").split())
        return self._printed[name]

    def outcome(self, name):
        """The keys that a use prints, and the numbers that it prints and writes."""
        found, out = list(leaves(self.printed(name))), self.out(name)
        general = [["[]" if isinstance(part, int) else part for part in path] for path, _ in found]
        keys = {".".join(path[:length]) for path in general for length in range(1, len(path) + 1)}
        values = {".".join(map(str, path)): value for path, value in found if _is_steady(path)}
        if (out / "metrics.jsonl").exists():
            values |= curves(out)
        if (out / "study.json").exists():
            values |= {f"{run.name}.{key}": row for run in out.glob("runs/*") for key, row in curves(run).items()}
        if (out / "effects.csv").exists():
            with (out / "effects.csv").open(newline="") as file:
                for row in csv.DictReader(file):
                    effect = f"{row['metric']}: {row['factor']} {row['contrast']}"
                    values[effect] = [float(row[key]) for key in ("estimate", "low", "high")]
        if out.with_suffix(".npz").exists():
            with np.load(out.with_suffix(".npz")) as arrays:
                values |= {f"npz.{key}": array.ravel().tolist() for key, array in arrays.items()}
        if name == "linear":
            # LARS moves the head too little in a few steps for the losses to show a change in it.
            first, last = (self.weights(name, step)["head.kernel"] for step in (1, 8))
            values["head.kernel.change"] = ((last - first) / np.linalg.norm(first)).ravel().tolist()
        return {"keys": sorted(keys), "values": values}

    def first_weights(self, objective):
        return self.weights(objective, 1)

    def weights(self, objective, step):
        """By the names under which a checkpoint stores them, whether those are nested or have dots."""
        import orbax.checkpoint as ocp

        self.printed(objective)
        state = ocp.PyTreeCheckpointer().restore(self.out(objective) / "checkpoints" / str(step) / "state")
        weights = {".".join(map(str, path)): np.asarray(weight) for path, weight in leaves(state["params"])}
        # The linear probe's running statistics are no weights, and have moved by step 1 whatever the rate.
        return {name: weight for name, weight in weights.items() if not name.startswith("batch_norm.")}

    def start_queued_job(self):
        """Runs the supervisor as a scheduler does when the job's turn comes, and returns the run's folder."""
        run = self.folder / "queued"
        for path in (run / "job").iterdir():
            path.write_text(path.read_text().replace(PYTHON, sys.executable).replace(ROOT, str(self.folder)))
        (run / "logs").mkdir(exist_ok=True)
        command = [sys.executable, "-P", "-m", "ocl.cluster.supervisor", str(run)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return run


def recorded(release, name):
    return json.loads((release / "recorded" / f"{name}.json").read_text())


def curves(run):
    rows = [row for row in metrics(run) if "loss" in row]
    return {f"curve.{key}": [row[key] for row in rows] for key in ("step", "loss", "grad_norm", "learning_rate")}


def leaves(value, path=()):
    """Each value inside nested dicts and lists, with the keys and indices that lead to it."""
    if isinstance(value, dict | list) and value and not _OPAQUE.intersection(path):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def _is_steady(path):
    return path[-1] in _STEADY and not {"hours_by_phase", "seconds"}.intersection(path)


def backdate(folder):
    """Packing knows its source by the files' times, which git does not keep."""
    for path in folder.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))


@contextlib.contextmanager
def _without_loading_back():
    """An export is loaded back wherever timm or transformers is installed, and they take many seconds to import."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("timm", "transformers"):
            patch.setitem(sys.modules, name, None)
        yield
