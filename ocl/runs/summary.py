"""A run's result, with its cost beside it."""

from typing import Any

from ocl.runs import cost, ledger
from ocl.runs.damaged import damaged_files
from ocl.runs.folder import RunFolder, RunMetadata
from ocl.runs.metrics import read_metrics, row_at
from ocl.runs.scores import logged


def summarise(run: RunFolder) -> dict[str, Any]:
    """What `ocl pretrain --json` prints: the last step, its scores, and the cost."""
    metadata, rows = run.metadata(), read_metrics(run)
    assert metadata is not None
    step = run.checkpoints.latest()
    first, last = (rows[0], rows[-1]) if rows else ({}, {})
    if step == metadata.schedule.steps:  # If the last row is lost, an earlier one must not stand in for it.
        last = row_at(rows, step)
    attempts = ledger.read(run)
    totals = cost.own_cost(attempts)
    split = attempts[-1].scored_split if attempts else None
    if metadata.settings.supervised:
        results = _classifier_results(metadata, last) | {"split": split}
    else:
        initial = first.get("knn_top1") if first.get("step") == metadata.first_step else None
        results = {name: last.get(name) for name in ("knn_top1", "linear_top1", "rankme")}
        results |= {"initial_knn_top1": initial, "knn_split": split}
    return {
        "workdir": str(run),
        "step": step,
        "stopped_early": step != metadata.schedule.steps,
        "loss": last.get("loss"),
        **results,
        "damaged_files": len(damaged_files(run)),
        **{name: totals[name] for name in ("attempts", "images_seen", "wall_hours", "device_hours", "gpu_hours")},
        "device_kinds": totals["device_kinds"],
        "inherited": metadata.parent.cost if metadata.parent else None,
    }


def _classifier_results(metadata: RunMetadata, row: dict[str, Any]) -> dict[str, Any]:
    score = logged(row, "top1") if "top1" in row else {"top1": None, "interval": None, "examples": 0}
    settings, classes = metadata.settings, len(metadata.data["classes"])
    capacity = {"trains": "the whole model" if settings.traits.trains_encoder else "a linear layer"}
    return {
        "protocol": settings.objective.name,
        **score,
        "data": settings.data.source,
        "train_split": settings.data.split,
        "train_examples": metadata.schedule.examples,
        "labels_per_class": settings.data.labels_per_class,
        "classes": classes,
        "capacity": capacity | {"head_parameters": (settings.model.width + 1) * classes},
    }
