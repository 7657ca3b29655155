"""Carrying out a command's request to run as a job."""

from collections.abc import Sequence
from typing import Any

from ocl.config.settings import Settings
from ocl.launch.placement import JobRequest, choose, save_profile
from ocl.launch.submit import Submission, follow
from ocl.runs.console import log
from ocl.runs.folder import RunFolder
from ocl.runs.summary import summarise
from ocl.train import preflight


def submit_job(
    job: JobRequest,
    settings: Settings,
    run: RunFolder,
    recipe: str | None = None,
    overrides: Sequence[str] = (),
    fork: str | None = None,
) -> dict[str, Any]:
    """Checks a run and submits it. Without a `recipe`, the job gets the `settings` as they are.

    Returns the scripts for a dry run, the run's result if the run has finished, and otherwise the job's name.
    """
    placement = choose(job.flags, job.profile)
    submission = Submission(recipe, [*overrides, *([f"--fork={fork}"] if fork else [])], settings, run, placement)
    has_work = preflight.check_before_queueing(settings, run, fork, job.check_data)
    if job.save_profile:
        log.info("Saved the profile %s.", save_profile(job.save_profile, placement))
    if not has_work:
        log.info("The run in %s is already finished: there is nothing to do.", run)
        return summarise(run)
    if job.dry_run:
        return {"would_run": submission.describe()}
    rank_log = run.logs / "rank-0.log"
    log_start = rank_log.stat().st_size if rank_log.exists() else 0
    name = submission.start(fork or settings.init)
    log.info("Submitted %s. `ocl status` follows it, and its logs are in %s.", name, run.logs)
    if not job.wait:
        return {"workdir": str(run), "job": name, "logs": str(run.logs)}
    follow(run, log_start)
    return summarise(run)
