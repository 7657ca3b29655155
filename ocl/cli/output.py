"""Printing results to standard output."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, never wrapped or cut, so that paths can be copied and logs searched."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def hours(value: float) -> str:
    return f"{value:,.1f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 else f"{value:.4f}"


def cost_in_words(cost: dict[str, Any]) -> str:
    names = {"wall_hours": "wall-clock hours", "device_hours": "device-hours", "gpu_hours": "GPU-hours"}
    return ", ".join(f"{hours(cost[key])} {name}" for key, name in names.items() if cost[key] or key != "gpu_hours")


@contextlib.contextmanager
def standard_output_kept_clear() -> Iterator[None]:
    """Sends what recipes and libraries print to standard error. Gloo, for one, greets every peer."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def print_result(result: dict[str, Any]) -> None:
    rows = [("Finished", f"step {result['step']}, in {result['workdir']}")]
    if result["knn_top1"] is not None:
        before = "" if result["initial_knn_top1"] is None else f"{result['initial_knn_top1']:.1f}% before, "
        rows.append(("kNN", f"{before}{result['knn_top1']:.1f}% after (top-1 on the {result['knn_split']} split)"))
    rows.append(("Cost", f"{cost_in_words(result)}, on {' and '.join(result['device_kinds'])}"))
    if result["inherited"]:
        rows.append(("Inherited", cost_in_words(result["inherited"])))
    print_table(rows)
