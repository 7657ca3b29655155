"""A run's result, with its cost beside it."""

from typing import Any

from ocl.runs import cost, ledger
from ocl.runs.files import read_rows
from ocl.runs.folder import RunFolder


def summarise(run: RunFolder) -> dict[str, Any]:
    record, rows = run.record(), read_rows(run.metrics)
    assert record is not None
    first, last = (rows[0], rows[-1]) if rows else ({}, {})
    attempts = ledger.read(run)
    totals = cost.own_cost(attempts)
    return {
        "workdir": str(run),
        "step": run.checkpoints.latest(),
        **{name: last.get(name) for name in ("loss", "knn_top1", "rankme")},
        "initial_knn_top1": first.get("knn_top1") if first.get("step") == record.first_step else None,
        "knn_split": attempts[-1].knn_split if attempts else None,
        **{name: totals[name] for name in ("attempts", "images_seen", "wall_hours", "device_hours", "gpu_hours")},
        "device_kinds": totals["device_kinds"],
        "inherited": record.parent.cost if record.parent else None,
    }
