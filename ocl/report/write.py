"""`ocl report`: gathering what a page shows, and writing the files."""

import dataclasses
from datetime import datetime
from pathlib import Path
from typing import Any

from ocl.cluster.status import status
from ocl.report import audit, run_figures, tables
from ocl.report.page import drawing, render, saved, write_files
from ocl.report.study_figures import study_figures
from ocl.runs import cost, scores
from ocl.runs.files import read_rows
from ocl.runs.folder import RunFolder
from ocl.study import findings
from ocl.study.design import label
from ocl.study.folder import Study, StudyFolder
from ocl.study.results import METRICS, metrics_of, read_results

_PAGE = "report.html"


def write_report(workdir: str, out: Path | None) -> dict[str, Any]:
    folder = StudyFolder(workdir)
    with drawing():
        files, facts = (
            _study_report(folder, study) if (study := folder.read()) else _run_report(RunFolder.existing(workdir))
        )
    place = out.expanduser().resolve() if out else folder.path
    write_files(place, files)
    return {"report": str(place / _PAGE), "files": [name for name in files if name != _PAGE], **facts}


def _study_report(folder: StudyFolder, study: Study) -> tuple[dict[str, bytes], dict[str, Any]]:
    analysis, metrics = findings.Analysis.of(study, read_results(folder, study)), metrics_of(study)
    figures, total = study_figures(analysis), cost.combined(folder.all_runs())
    facts: dict[str, Any] = {
        "cautions": analysis.cautions(),
        "findings": {metric: analysis.findings(metric) for metric in metrics},
        "cells": analysis.cells,
        "anova": {metric: analysis.anova(metric) for metric in metrics},
        "cost": {name: total[name] for name in ("wall_hours", "device_hours", "gpu_hours", "device_kinds")},
    }
    template, more, limits = "study.html.j2", {}, folder.read_audit()
    if limits:
        facts["cells"] = rows = audit.audit_rows(analysis, limits)
        facts["verdicts"], figures["loss"] = audit.verdicts(rows), audit.loss_against_transfer(rows)
        template, more = "audit.html.j2", {"examples": audit.examples(folder, rows), "distinct": audit.distinct}
    page = render(
        template,
        title=folder.path.name,
        analysis=analysis,
        figures=figures,
        names={metric: METRICS[metric] for metric in metrics},
        settings=_study_settings(analysis),
        words=findings,
        spread=tables.mean_and_deviation,
        **facts,
        **more,
    )
    files = {
        _PAGE: page,
        "results.csv": tables.results_csv(analysis, limits),
        "effects.csv": tables.effects_csv(analysis),
    }
    files |= {"table.tex": tables.latex_table(analysis)}
    files |= {f"{name}.pdf": saved(figure, "pdf") for name, figure in figures.items()}
    effects = [
        dataclasses.asdict(each) | {"factor": each.factor, "contrast": each.contrast} for each in analysis.effects
    ]
    return files, facts | {"effects": effects}


def _study_settings(analysis: findings.Analysis) -> dict[str, str]:
    """Each objective has defaults of its own, so where that is a factor, its settings are read from the runs."""
    study = analysis.study
    settings = dict(study.settings)
    if "objective.name" in study.factors:
        records = {
            run.cell.levels["objective.name"]: record for run in analysis.results if (record := run.run.record())
        }
        used = {name: record.settings.used() for name, record in records.items()}
        for key in [key for key in settings if key.startswith("objective.")]:
            settings[key] = " / ".join(
                f"{name}: {label(values[key])}" for name, values in used.items() if key in values
            )
    settings |= {key: " / ".join(levels) for key, levels in study.factors.items()}
    return {key: value for key, value in settings.items() if value}


def _run_report(run: RunFolder) -> tuple[dict[str, bytes], dict[str, Any]]:
    record, rows, account = run.record(), read_rows(run.metrics), cost.account(run)
    attempts = [
        attempt | {"started": f"{datetime.fromtimestamp(attempt['started']):%Y-%m-%d %H:%M}"}
        for attempt in account["attempt_details"]
    ]
    page = render(
        "run.html.j2",
        title=run.path.name,
        status=status(run),
        account=account,
        attempts=attempts,
        scores=_scores(run, rows, attempts[-1]["scored_split"] if attempts else None),
        curves=run_figures.curves(rows),
        time_spent=run_figures.time_spent(account["hours_by_phase"]),
        damaged=read_rows(run.damaged),
        settings={key: label(value) for key, value in record.settings.used().items()} if record else {},
    )
    return {_PAGE: page}, {}


def _scores(run: RunFolder, rows: list[dict[str, Any]], split: str | None) -> list[dict[str, Any]]:
    """The run's own first and latest scores, then those of `ocl eval`."""
    listed = []
    for name, protocol in {"knn_top1": "knn", "linear_top1": "linear", "top1": "classifier"}.items():
        scored = [row for row in rows if name in row]
        for row in scored[:1] * (len(scored) > 1) + scored[-1:]:
            figures = scores.logged(row, name) if "examples" in row else {"top1": row[name]}
            listed.append(
                {"protocol": protocol, "step": row["step"], "data": "the run's own", "split": split, **figures}
            )
    return listed + scores.kept(run)
