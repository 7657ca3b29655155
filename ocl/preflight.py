"""Everything that can be checked about a run before JAX is imported."""

from dataclasses import dataclass
from typing import Any

from ocl.config.schedule import Schedule
from ocl.config.settings import Settings
from ocl.config.validate import continue_from, differences
from ocl.data.dataset import Dataset, Probe
from ocl.data.examples import Index, Source
from ocl.data.sources import locate, open_source
from ocl.errors import InputError, StoppedError
from ocl.runs import cost, ledger
from ocl.runs.console import log
from ocl.runs.folder import Parent, Record, RunFolder, find_checkpoint, split_checkpoint_name
from ocl.runs.stopping import OVER_BUDGET

_SHAPE = ("model.width", "model.depth", "model.heads", "model.patch_size", "data.channels")


@dataclass(frozen=True)
class Inputs:
    dataset: Dataset
    fingerprint: dict[str, Any]
    schedule: Schedule
    eval_source: Source | None
    probe: Probe | None  # None when nothing is monitored

    @classmethod
    def open(
        cls,
        settings: Settings,
        index: Index | None = None,
        fingerprint: dict[str, Any] | None = None,
        eval_index: Index | None = None,
    ) -> "Inputs":
        """Opens the data. With a `fingerprint`, it must be the data that gave it."""
        locate(settings.data.source)
        try:
            dataset = Dataset.open(settings, index)
            if fingerprint:
                dataset.check_unchanged(fingerprint)
        except InputError as error:
            if fingerprint is None:
                raise
            raise InputError(f"The data in {settings.data.source} is not what this run trains on. {error}") from error
        schedule = Schedule.of(settings, len(dataset.train))
        eval_name = dataset.separate_eval_source if schedule.monitor_every else None
        eval_source = open_source(eval_name, eval_index) if eval_name else None
        probe = dataset.probe(eval_source) if schedule.monitor_every else None
        return cls(dataset, fingerprint or dataset.fingerprint(), schedule, eval_source, probe)

    @classmethod
    def of_run(cls, settings: Settings, run: RunFolder, record: Record | None) -> "Inputs":
        return cls.open(settings, run.read_index("data"), record.data) if record else cls.open(settings)


def resumed_settings(settings: Settings, record: Record | None, fork: str | None) -> Settings:
    """The settings to go on with, if the command is the one that started the run."""
    if record is None:
        return settings
    if fork is not None and not _may_be_fork_of(record.parent, fork):
        raise InputError(f"The workdir holds a run that was not forked from {fork}. A fork needs a new --workdir.")
    return continue_from(record.settings, settings)


def _may_be_fork_of(parent: Parent | None, name: str) -> bool:
    """The parent may have moved or been pruned since. If its checkpoint is there, the cost in it identifies it."""
    path, step = split_checkpoint_name(name)
    if parent is None or parent.kind != "fork" or step not in (None, parent.step):
        return False
    return RunFolder(path).checkpoints.manifest(parent.step).get("cost", parent.cost) == parent.cost


def is_finished(run: RunFolder, record: Record | None) -> bool:
    return record is not None and run.checkpoints.damage(record.schedule.steps) is None


def over_budget(settings: Settings, attempts: list[ledger.Attempt]) -> bool:
    budget = settings.train.max_device_hours
    return budget is not None and cost.own_cost(attempts)["device_hours"] >= budget


def check_budget(settings: Settings, run: RunFolder) -> None:
    if over_budget(settings, ledger.read(run)):
        raise StoppedError(f"The run cannot go on, because {OVER_BUDGET}. Raise that to continue.")


def check_before_queueing(settings: Settings, run: RunFolder, fork: str | None, with_data: bool) -> bool:
    """Makes the checks that the job will make again when it starts, and says whether it has work to do."""
    record = run.record()
    settings = resumed_settings(settings, record, fork)
    if is_finished(run, record):
        return False
    check_budget(settings, run)
    if with_data:
        inputs = Inputs.of_run(settings, run, record)
        if record is None:
            find_parent(inputs, fork)
    return True


def find_parent(inputs: Inputs, fork: str | None) -> Parent | None:
    """The checkpoint that a new run starts from, if its weights fit."""
    settings = inputs.dataset.settings
    kind, name = ("fork", fork) if fork is not None else ("init", settings.init)
    if name is None:
        return None
    run, record, step = find_checkpoint(name)
    theirs, ours = record.settings.flat(), settings.flat()
    if misfits := [f"{key} is {theirs[key]} there and {ours[key]} here" for key in _SHAPE if theirs[key] != ours[key]]:
        raise InputError(f"The weights of {name} do not fit this model: {'; '.join(misfits)}.")
    if kind == "fork":
        if step >= inputs.schedule.steps:
            raise InputError(
                f"A fork carries on from step {step}, but this run ends at step {inputs.schedule.steps}. "
                "Make it longer, or use init= to begin a new schedule from these weights."
            )
        compared = settings.replace({"model.dtype": settings.model.dtype or record.settings.model.dtype})
        changes = "; ".join(differences(record.settings, compared)) or "no setting differs"
        log.info("Forking from step %d of %s: %s.", step, run, changes)
    return Parent(kind, str(run), step, run.checkpoints.manifest(step)["cost"])
