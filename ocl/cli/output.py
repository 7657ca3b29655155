"""Printing results to standard output."""

import json
from collections.abc import Iterable, Sequence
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
    return ", ".join(
        f"{hours(cost[key])} {name}" for key, name in names.items() if cost[key] or key != "gpu_hours"
    )
