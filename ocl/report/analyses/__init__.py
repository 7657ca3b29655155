"""Writing an analysis as a page, JSON and CSV. Each module here says what its analysis found, and draws it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ocl.report.analyses import attention, robustness, soap, subspaces, views
from ocl.report.measures import Result
from ocl.report.page import drawing, render, write_files
from ocl.report.tables import as_csv

_STORIES = {
    "views": views.story,
    "subspaces": subspaces.story,
    "attention": attention.story,
    "robustness": robustness.story,
    "soap": soap.story,
}


def write_analysis(name: str, results: Sequence[Result], context: dict[str, Any], out: Path) -> dict[str, Any]:
    """Returns what the JSON file holds. The files have the analysis's name, so that all five can share a folder."""
    files = {}
    for number, result in enumerate(results, 1):
        if "projection" in result.files and not result.is_control:
            file = f"{name}{f'-{number}' * (number > 1)}.safetensors"
            files[file], result.facts["projection"] = result.files["projection"], str(out / file)
    with drawing():
        story = _STORIES[name](results)
        data = Path(context["data"]).name
        page = render("analysis.html.j2", title=story.title, story=story, results=results, source=data, **context)
    listed = [result.as_json() for result in results]
    whole = {"analysis": name, **context, **listed[0], "cautions": story.cautions, "findings": story.findings}
    whole |= {"report": str(out / f"{name}.html"), "files": [f"{name}.json", f"{name}.csv", *files], "results": listed}
    files |= {f"{name}.json": (json.dumps(whole, indent=2) + "\n").encode(), f"{name}.csv": _csv(results)}
    write_files(out, files | {f"{name}.html": page})
    return whole


def _csv(results: Sequence[Result]) -> bytes:
    """A row for each figure."""
    axes = list(dict.fromkeys(axis for result in results for each in result.measures for axis in each.at))
    rows = [
        [
            result.label,
            *result.setting.values(),
            each.name,
            *map(each.at.get, axes),
            each.value,
            each.low,
            each.high,
            each.images,
        ]
        for result in results
        for each in result.measures
    ]
    return as_csv([["encoder", *results[0].setting, "measure", *axes, "value", "low", "high", "images"], *rows])
