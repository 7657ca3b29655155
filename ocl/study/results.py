"""What a study's runs have come to so far."""

import collections
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ocl.cluster.cancel import ask_to_cancel, cancel
from ocl.cluster.status import LIVE, status
from ocl.runs import cost, ledger, lock
from ocl.runs.files import read_rows
from ocl.runs.folder import RunFolder
from ocl.study.folder import Cell, Study, StudyFolder

METRICS = {"knn_top1": "kNN", "linear_top1": "linear probe", "finetune_top1": "fine-tuning"}
PENDING = "pending"


@dataclass(frozen=True)
class Result:
    """One run of one cell. Only a finished one has `scores`."""

    cell: Cell
    seed: int
    run: RunFolder
    status: str
    error: str | None
    scores: dict[str, float]
    loss: float | None
    dtype: str | None
    cost: dict[str, Any]  # of the pretraining, with its probes
    finetune_status: str | None = None
    finetune_device_hours: float | None = None


def metrics_of(study: Study) -> list[str]:
    return [name for name in METRICS if study.finetune is not None or name != "finetune_top1"]


def read_results(folder: StudyFolder, study: Study) -> list[Result]:
    return [_result(folder, study, cell, seed) for cell in study.cells for seed in study.seeds]


def _result(folder: StudyFolder, study: Study, cell: Cell, seed: int) -> Result:
    run = folder.run(cell, seed)
    state, error, last = _ending(run)
    scores = {name: last[name] for name in METRICS if name in last and "linear_top1" in last}
    tuning: tuple[Any, ...] = ()
    if study.finetune is not None:
        tuned = folder.run(cell, seed, "finetunes")
        tuned_state, tuned_error, tuned_last = _ending(tuned)
        scores |= {"finetune_top1": tuned_last["top1"]} if "top1" in tuned_last else {}
        error, tuning = error or tuned_error, (tuned_state, cost.own_cost(ledger.read(tuned))["device_hours"])
    work = list(cost.work_of(ledger.read(run)))
    spent = cost.totals(work) | {
        "step_device_hours": sum(item.kept_seconds * item.attempt.devices for item in work) / 3600,
        "compile_device_hours": sum(item.attempt.seconds["compiling"] * item.attempt.devices for item in work) / 3600,
    }
    dtype = record.settings.model.dtype if scores and (record := run.record()) else None
    return Result(cell, seed, run, state, error, scores, last.get("loss"), dtype, spent, *tuning)


def _ending(run: RunFolder) -> tuple[str, str | None, dict[str, Any]]:
    """A run's state, why it is not done, and its last metrics if it is."""
    if not run.is_run():
        return PENDING, None, {}
    found = status(run)
    if found["state"] == "done":
        return "done", None, read_rows(run.metrics)[-1]
    return found["state"], None if found["state"] in LIVE else found["detail"], {}


def summarise_cells(study: Study, results: Sequence[Result]) -> list[dict[str, Any]]:
    """Each cell's mean, deviation and number of seeds, for each score, the loss and the costs."""
    values: dict[str, dict[str, list[Any]]] = {cell.name: collections.defaultdict(list) for cell in study.cells}
    hours = ("wall_hours", "device_hours", "step_device_hours", "compile_device_hours")
    for result in results:
        if result.scores:
            measured = result.scores | {"loss": result.loss} | {name: result.cost[name] for name in hours}
            for name, value in measured.items():
                values[result.cell.name][name].append(value)
    names = [*metrics_of(study), "loss", *hours]
    return [
        {"levels": cell.levels} | {name: _spread(values[cell.name][name]) for name in names} for cell in study.cells
    ]


def _spread(values: list[float]) -> dict[str, Any]:
    mean, std = statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None
    return {"mean": mean, "std": std, "seeds": len(values)}


def study_status(folder: StudyFolder, study: Study, results: Sequence[Result], sweeping: bool) -> dict[str, Any]:
    """The study's state is that of its least settled run."""
    states = [state for result in results for state in (result.status, result.finetune_status) if state]
    order = ("running", "stalled", "queued", "failed", "preempted", "diverged", PENDING, "done")
    state = "running" if sweeping else next(state for state in order if state in states)
    total = cost.combined(folder.all_runs())
    return {
        "workdir": str(folder),
        "state": "preempted" if state == PENDING else state,
        "counts": {name: states.count(name) for name in order if name in states},
        "runs": [
            {"workdir": str(result.run), "levels": result.cell.levels, "seed": result.seed, "state": result.status}
            | ({"finetune_state": result.finetune_status} if result.finetune_status else {})
            | {"last_error": result.error, **result.scores}
            for result in results
        ],
        **{name: total[name] for name in ("attempts", "wall_hours", "device_hours", "gpu_hours")},
    }


def current_status(folder: StudyFolder, study: Study) -> dict[str, Any]:
    return study_status(folder, study, read_results(folder, study), bool(lock.is_held(folder.lock)))


def cancel_study(folder: StudyFolder) -> int:
    """Stops the sweep and every live run, which save first. Returns how many runs were live."""
    folder.stop_request.touch()
    live = [run for run in folder.all_runs() if status(run)["state"] in LIVE]
    for run in live:
        ask_to_cancel(run)
    for run in live:
        cancel(run)
    return len(live)
