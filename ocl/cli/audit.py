"""`ocl audit`."""

import os
from typing import Annotated, Any

import typer

from ocl.cli.arguments import Json, Overrides, listed, positive
from ocl.cli.job_options import JobOptions, takes_job_options
from ocl.cli.output import standard_output_kept_clear
from ocl.cli.studies import Gpus, StudyWorkdir, conclude, run_study
from ocl.errors import InputError

_MOST_AT_ONCE = 8


def _levels(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


@takes_job_options
def audit(
    workdir: StudyWorkdir,
    overrides: Overrides = None,
    texture: Annotated[list[str] | None, _levels("A,B", "Correlations between patches. Default: 0,0.8.")] = None,
    redundancy: Annotated[list[str] | None, _levels("A,B", "Patches that hold the label. Default: 1,4.")] = None,
    mask: Annotated[list[str] | None, _levels("A,B", "Default: independent,block.")] = None,
    objective: Annotated[list[str] | None, _levels("A,B", "Default: ocl,mae-small,mae-large.")] = None,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each cell.")] = 2,
    gpus: Gpus = None,
    max_parallel: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Runs at once. Default: as in a sweep, or one a core up to 8."),
    ] = None,
    json: Json = False,
    *,
    job: JobOptions,
) -> None:
    """Test on synthetic images whether a low pretext loss means useful features. The same command resumes it."""
    from ocl.analysis.audit import FACTORS, Audit
    from ocl.cluster.backends.local import visible_gpus
    from ocl.study.folder import StudyFolder

    def one_of(factor: str) -> Any:
        def parse(text: str) -> str:
            if text.lower() not in FACTORS[factor]:
                raise InputError(f"{text!r} is not one of {', '.join(FACTORS[factor])}.")
            return text.lower()

        return parse

    given: dict[str, list[Any]] = {
        "texture": listed(texture, "--texture", _correlation),
        "redundancy": listed(redundancy, "--redundancy", positive),
        "mask": listed(mask, "--mask", one_of("mask")),
        "objective": listed(objective, "--objective", one_of("objective")),
    }
    folder = StudyFolder(workdir)
    planned = Audit(folder, {name: given[name] or usual for name, usual in FACTORS.items()}, seeds, overrides or [])
    if not (max_parallel or job.on or job.profile or visible_gpus()):
        max_parallel = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1, _MOST_AT_ONCE)

    def record(tasks: Any) -> None:
        import jax

        jax.config.update("jax_platforms", "cpu")  # the GPUs are for the runs
        planned.record(tasks)

    ended = run_study(
        folder, planned.dry_plan if job.dry_run else planned.plan, job, gpus, max_parallel, json, before=record
    )
    if ended:
        from ocl.report.write import write_report

        with standard_output_kept_clear():
            written = write_report(workdir, None)
        conclude(folder, *ended, json, written)


def _correlation(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return abs(float(text))
    except ValueError:
        pass
    raise InputError(f"{text!r} is not a correlation from 0 to 1.")
