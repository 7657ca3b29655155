"""A run's result, with its cost beside it."""

from typing import Any

from ocl.config.settings import LINEAR
from ocl.runs import cost, ledger
from ocl.runs.files import read_rows
from ocl.runs.folder import Record, RunFolder
from ocl.runs.scores import logged


def summarise(run: RunFolder) -> dict[str, Any]:
    record, rows = run.record(), read_rows(run.metrics)
    assert record is not None
    first, last = (rows[0], rows[-1]) if rows else ({}, {})
    attempts = ledger.read(run)
    totals = cost.own_cost(attempts)
    split = attempts[-1].scored_split if attempts else None
    if record.settings.supervised:
        results = _classifier_results(record, last) | {"split": split}
    else:
        initial = first.get("knn_top1") if first.get("step") == record.first_step else None
        results = {name: last.get(name) for name in ("knn_top1", "linear_top1", "rankme")}
        results |= {"initial_knn_top1": initial, "knn_split": split}
    return {
        "workdir": str(run),
        "step": run.checkpoints.latest(),
        "loss": last.get("loss"),
        **results,
        "damaged_files": len(read_rows(run.damaged)),
        **{name: totals[name] for name in ("attempts", "images_seen", "wall_hours", "device_hours", "gpu_hours")},
        "device_kinds": totals["device_kinds"],
        "inherited": record.parent.cost if record.parent else None,
    }


def _classifier_results(record: Record, row: dict[str, Any]) -> dict[str, Any]:
    score = logged(row, "top1") if "top1" in row else {"top1": None, "interval": None, "examples": 0}
    settings, classes = record.settings, len(record.data["classes"])
    capacity = {"trains": "a linear layer" if settings.objective.name == LINEAR else "the whole model"}
    return {
        "protocol": settings.objective.name,
        **score,
        "data": settings.data.source,
        "train_split": settings.data.split,
        "train_examples": record.schedule.examples,
        "labels_per_class": settings.data.labels_per_class,
        "classes": classes,
        "capacity": capacity | {"head_parameters": (settings.model.width + 1) * classes},
    }
