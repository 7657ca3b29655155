"""`pretrain`: from a recipe to a finished run, up to the point where JAX is needed."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from ocl import preflight
from ocl.cluster import agreement
from ocl.cluster.member import Member
from ocl.cluster.watchdog import Watchdog
from ocl.config.recipes import load_recipe
from ocl.config.settings import Settings
from ocl.config.validate import resolve
from ocl.errors import OclError, from_status
from ocl.runs.clock import Clock
from ocl.runs.console import log
from ocl.runs.folder import RunFolder
from ocl.runs.stopping import StopRequest
from ocl.runs.summary import summarise
from ocl.session.follower import Follower
from ocl.session.leader import Leader


def pretrain(
    config: ConfigDict | Mapping[str, Any] | str | os.PathLike[str],
    workdir: str | os.PathLike[str],
    *,
    fork: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Trains, or resumes, the run in `workdir`, and returns what `ocl pretrain --json` prints.

    `config` comes from `load_recipe`, or is a recipe's name. Raises the errors in `ocl.errors`.
    """
    settings = resolve(load_recipe(config) if isinstance(config, str | os.PathLike) else config)
    return run_attempt(settings, RunFolder(workdir), None if fork is None else str(fork), Clock())


def run_attempt(settings: Settings, run: RunFolder, fork: str | None, clock: Clock) -> dict[str, Any]:
    member = Member.from_environment()
    with (
        StopRequest() as stop,
        contextlib.ExitStack() as held,
        Watchdog(member, settings.watchdog, clock, stop) as watchdog,
    ):
        team = watchdog.team
        session: Leader | Follower = Follower(settings, run, team, clock, stop)
        finished = False
        if member.leads:
            record = run.record()
            resumed = preflight.resumed_settings(settings, record, fork)
            finished = preflight.is_finished(resumed, run, record)
            if not finished:
                session = leader = Leader(resumed, run, team, clock, stop, held)
                watchdog.on_failure = leader.fail
                leader.open(record, fork)
        with clock.waiting_for_peers():
            agreement.check_same_program(team, settings)
            finished = team.share(finished)
        ending: OclError | None = None
        if not finished:
            ending = session.train()
            report = team.share(ending and (ending.status, str(ending)))
            ending = from_status(*report) if report else None
        elif member.leads:
            log.info("The run in %s is already finished: there is nothing to do.", run)
        summary = team.share(summarise(run) if member.leads else None)
    if ending:
        raise ending
    return summary
