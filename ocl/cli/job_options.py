"""The options that make a run a job, for every command that trains."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ocl.cli.arguments import takes_options
from ocl.cli.output import print_json, print_result, standard_output_kept_clear

if TYPE_CHECKING:
    from ocl.config.settings import Settings
    from ocl.runs.folder import RunFolder


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


@dataclass(frozen=True)
class JobOptions:
    on: Annotated[str | None, _flag("local|ssh|slurm|tpu", "Where the job runs.")] = None
    profile: Annotated[str | None, _flag("NAME", "Saved options, by name or as a .toml file. Flags win.")] = None
    save_profile: Annotated[str | None, _flag("NAME", "Save this command's options as a profile.")] = None
    wait: Annotated[bool, typer.Option("--wait", help="Follow the job, and exit with its status.")] = False
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and print what would run.")] = False
    check_data: Annotated[bool, typer.Option(help="Open the data here first. Turn off if only the hosts have it.")] = (
        True
    )
    setup: Annotated[list[str] | None, _flag("LINE", "A shell line that each process runs first. Repeatable.")] = None
    python: Annotated[str | None, _flag("PATH", "The hosts' Python. Default: this one, or python3 on a TPU.")] = None
    port: Annotated[int | None, _flag("N", "Rank 0's port. Default: one from 20000 to 29999.")] = None
    max_restarts: Annotated[int | None, _flag("N", "Restarts in a row with no new checkpoint. Default: 2.")] = None
    processes: Annotated[int | None, _flag("N", "local: processes, which share out the GPUs. Default: 1.")] = None
    hosts: Annotated[list[str] | None, _flag("A,B", "ssh: the hosts. The first is rank 0.")] = None
    ssh_option: Annotated[list[str] | None, _flag("KEY=VALUE", "ssh: an option for ssh -o. Repeatable.")] = None
    nodes: Annotated[int | None, _flag("N", "slurm: nodes. Default: 1.")] = None
    gpus_per_node: Annotated[int | None, _flag("N", "slurm: default: all of a node's.")] = None
    cpus_per_gpu: Annotated[int | None, _flag("N", "slurm: default: a GPU's share of a node, up to 16.")] = None
    mem_per_gpu: Annotated[str | None, _flag("SIZE", "slurm: default: a GPU's share of a node, up to 64G.")] = None
    partition: Annotated[str | None, _flag("NAME", "slurm: the partition.")] = None
    account: Annotated[str | None, _flag("NAME", "slurm: the account.")] = None
    time: Annotated[str | None, _flag("HH:MM:SS", "slurm: the time limit of each turn in the queue.")] = None
    save_seconds: Annotated[int | None, _flag("N", "slurm: save this long before the limit. Default: 180.")] = None
    sbatch: Annotated[list[str] | None, _flag("OPTION", "slurm: any other, as --sbatch=--qos=high. Repeatable.")] = None
    tpu: Annotated[str | None, _flag("NAME", "tpu: the slice.")] = None
    zone: Annotated[str | None, _flag("NAME", "tpu: its zone. Default: gcloud's.")] = None
    project: Annotated[str | None, _flag("NAME", "tpu: its project. Default: gcloud's.")] = None

    @property
    def asked_for(self) -> bool:
        return self != JobOptions()


takes_job_options = takes_options(JobOptions, "job")


def submit_job(
    job: JobOptions,
    settings: "Settings",
    run: "RunFolder",
    json: bool,
    recipe: str | None = None,
    overrides: Sequence[str] = (),
    fork: str | None = None,
) -> None:
    """Without a `recipe`, the job gets the `settings` as they are."""
    from ocl import preflight
    from ocl.cluster import placement as placements
    from ocl.cluster.submit import Submission, follow
    from ocl.runs.console import log
    from ocl.runs.summary import summarise

    placement = placements.choose(dataclasses.asdict(job), job.profile)
    with standard_output_kept_clear():
        submission = Submission(recipe, [*overrides, *([f"--fork={fork}"] if fork else [])], settings, run, placement)
        has_work = preflight.check_before_queueing(settings, run, fork, job.check_data)
    if job.save_profile:
        log.info("Saved the profile %s.", placements.save_profile(job.save_profile, placement))
    if not has_work:
        log.info("The run in %s is already finished: there is nothing to do.", run)
    elif job.dry_run:
        return print_json({"would_run": submission.describe()}) if json else print(submission.describe())
    else:
        rank_log = run.logs / "rank-0.log"
        log_start = rank_log.stat().st_size if rank_log.exists() else 0
        name = submission.start()
        log.info("Submitted %s. `ocl status` follows it, and its logs are in %s.", name, run.logs)
        if not job.wait:
            return print_json({"workdir": str(run), "job": name, "logs": str(run.logs)}) if json else None
        follow(run, log_start)
    print_json(summarise(run)) if json else print_result(summarise(run))
