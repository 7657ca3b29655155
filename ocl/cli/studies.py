"""`ocl sweep` and `report`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ocl.cli.arguments import Json, Overrides, Recipe
from ocl.cli.job_options import JobOptions, takes_job_options
from ocl.cli.output import print_json, print_table, printable, standard_output_kept_clear
from ocl.errors import DivergedError, InputError, OclError, StoppedError

if TYPE_CHECKING:
    from ocl.study.cells import Task
    from ocl.study.folder import Study, StudyFolder

StudyWorkdir = Annotated[
    str, typer.Option(metavar="DIR", help="The study's folder: new, empty, or the one to go on with.")
]
Gpus = Annotated[str | None, typer.Option(metavar="0,1", help="The ids of the GPUs here. Default: all.")]


@takes_job_options
def sweep(
    recipe: Recipe,
    workdir: StudyWorkdir,
    overrides: Overrides = None,
    factor: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="A setting and its levels. Repeatable.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Runs of each cell. Default: 3.")] = None,
    hold: Annotated[
        Literal["epochs", "updates", "flops"] | None,
        typer.Option(case_sensitive=False, help="What all cells get equally much of. Default: as the recipe counts."),
    ] = None,
    rate_rule: Annotated[
        Literal["linear", "sqrt", "fixed"] | None,
        typer.Option(case_sensitive=False, help="How the learning rate follows the batch. Default: linear."),
    ] = None,
    finetune: Annotated[bool, typer.Option("--finetune", help="Also score each encoder by fine-tuning.")] = False,
    finetune_setting: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A setting of those fine-tunes. Repeatable.")
    ] = None,
    gpus: Gpus = None,
    max_parallel: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Runs at once. Default: one a GPU, 8 on Slurm, or else 1.")
    ] = None,
    json: Json = False,
    *,
    job: JobOptions,
) -> None:
    """Run every combination of some settings, with several seeds. The same command finishes what is missing."""
    from ocl.config.recipes import find_recipe, shipped_recipes
    from ocl.study.cells import Planner
    from ocl.study.design import read_design
    from ocl.study.folder import StudyFolder

    folder, tuning = StudyFolder(workdir), finetune_setting or ([] if finetune else None)
    if folder.read_audit() is not None:
        raise InputError(f"The workdir {folder} holds an audit. `ocl audit` goes on with it.")

    def plan() -> "tuple[Study, list[Task]]":
        path = find_recipe(recipe, shipped_recipes() | shipped_recipes("studies"))
        design = read_design(path, factor or [], seeds=seeds, hold=hold, rate_rule=rate_rule)
        return Planner(path, overrides or [], design, needs_data=not job.dry_run).plan(folder, tuning)

    if ended := run_study(folder, plan, job, gpus, max_parallel, json):
        conclude(folder, *ended, json)


def run_study(
    folder: "StudyFolder",
    plan: "Callable[[], tuple[Study, list[Task]]]",
    job: JobOptions,
    gpus: str | None,
    max_parallel: int | None,
    json: bool,
    before: "Callable[[list[Task]], None]" = lambda tasks: None,
) -> "tuple[Study, str | None] | None":
    """Runs what is missing, and returns the study and why it stopped early, if it did. A dry run prints its plan."""
    from ocl.cluster import placement as placements
    from ocl.study.cells import check_continues
    from ocl.study.slots import make_slots
    from ocl.study.sweep import Sweep, check_placement, is_over

    if not job.check_data:
        raise InputError("A study counts its images to set each cell's budget, so it cannot take --no-check-data.")
    placed = dataclasses.replace(job, wait=False, dry_run=False).asked_for
    placement = placements.choose(dataclasses.asdict(job), job.profile) if placed else None
    with standard_output_kept_clear():
        study, tasks = plan()
        check_continues(folder, study, tasks)
        missing = [task for task in tasks if not is_over(task.run)]
        slots = make_slots(placement, gpus, max_parallel, len(missing) or 1, folder.compiled)
        check_placement(tasks, slots[0], study)
        _warn_of_confounding(study)
        if placement and job.save_profile:
            placements.save_profile(job.save_profile, placement)
        if not job.dry_run:
            before(tasks)
            return study, Sweep(folder, study, tasks, slots).run()
    _print_plan(study, missing, json)
    return None


def report(
    workdir: Annotated[str, typer.Argument(metavar="DIR", help="A run's or a study's folder.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: in that folder.")] = None,
    json: Json = False,
) -> None:
    """Write report.html, which opens offline. For a study, also CSV, LaTeX and PDF."""
    from ocl.report.write import write_report

    written = write_report(workdir, out)
    if json:
        return print_json(written)
    _print_findings([*written.get("cautions", []), *written.get("verdicts", [])], written.get("findings", {}))
    print(
        f"Wrote {written['report']}" + (f", and beside it {', '.join(written['files'])}." if written["files"] else "")
    )


def _warn_of_confounding(study: "Study") -> None:
    import math

    from ocl.runs.console import log

    if len(study.cells) < math.prod(map(len, study.factors.values())):
        from ocl.study.findings import confounding

        for sentence in confounding(study):
            log.warning("%s", sentence)


def _print_plan(study: "Study", missing: list["Task"], json: bool) -> None:
    from ocl.runs.console import counted
    from ocl.study.findings import QUANTITIES, controls, quantity, what_else_moved

    pretraining = [task for task in missing if not task.after]
    runs, flops = len(study.cells) * len(study.seeds), sum(task.cell.flops for task in pretraining)
    if json:
        listed = {name: value for name, value in dataclasses.asdict(study).items() if name not in ("settings", "data")}
        return print_json(listed | {"runs": runs, "runs_to_do": len(pretraining), "flops_to_do": flops})
    header = [*study.factors, *(words for words, _ in QUANTITIES.values())]
    rows = [
        [*map(printable, cell.levels.values()), *(quantity(cell, name) for name in QUANTITIES)] for cell in study.cells
    ]
    print_table([header, *rows])
    print("", controls(study), *what_else_moved(study), "", sep="\n")
    size = f"{counted(len(study.cells), 'cell')} x {counted(len(study.seeds), 'seed')}"
    tuning = f", and {counted(len(missing) - len(pretraining), 'fine-tune')}" * (study.finetune is not None)
    print(f"{size}: {len(pretraining)} of {counted(runs, 'run')} to do, with {flops:.3g} nominal FLOPs{tuning}.")


def conclude(
    folder: "StudyFolder", study: "Study", stopped: str | None, json: bool, written: dict[str, Any] | None = None
) -> None:
    """`written` is the report, if the command has written it."""
    from ocl.runs.console import cost_in_words
    from ocl.study.findings import Analysis
    from ocl.study.results import metrics_of, read_results, study_status

    results = read_results(folder, study)
    found, analysis = study_status(folder, study, results, sweeping=False), Analysis.of(study, results)
    findings = {metric: analysis.findings(metric) for metric in metrics_of(study)}
    if json:
        print_json(
            found | {"cells": analysis.cells, "cautions": analysis.cautions(), "findings": findings} | (written or {})
        )
    else:
        _print_findings([*analysis.cautions(), *(written or {}).get("verdicts", [])], findings)
        more = f"Wrote {written['report']}." if written else f"`ocl report {folder}` writes the tables and figures."
        print(f"Cost: {cost_in_words(found)}. {more}")
    counts = ", ".join(f"{count} {state}" for state, count in found["counts"].items())
    if stopped and found["state"] != "done":
        raise StoppedError(f"Stopped, because {stopped}. The same command continues the study ({counts}).")
    if found["state"] != "done":
        kind: Any = {"diverged": DivergedError, "preempted": StoppedError}.get(found["state"], OclError)
        raise kind(f"Not every run finished ({counts}). `ocl status {folder}` gives the reasons.")


def _print_findings(cautions: list[str], findings: dict[str, list[str]]) -> None:
    from ocl.study.results import METRICS

    for sentence in cautions:
        print(sentence)
    for metric, sentences in findings.items():
        print(f"{METRICS[metric]}:", *(f"  {printable(sentence)}" for sentence in sentences), sep="\n")
