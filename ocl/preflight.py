"""Everything that can be checked about a run before JAX is imported."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ocl.config.schedule import Schedule
from ocl.config.settings import FINETUNE, MAE, NORM_EPSILON, Settings
from ocl.config.validate import continue_from, differences, with_fitting_batch
from ocl.data.dataset import Dataset, Probe
from ocl.data.examples import Index
from ocl.data.pixels import PixelFormat
from ocl.data.sources import locate, open_source
from ocl.data.survey import check_fit
from ocl.encoders.find import find_model
from ocl.encoders.model import Model
from ocl.errors import InputError, StoppedError
from ocl.runs import cost, ledger
from ocl.runs.console import log
from ocl.runs.damaged import damaged_paths
from ocl.runs.folder import Parent, Record, RunFolder, find_checkpoint, split_checkpoint_name
from ocl.runs.stopping import OVER_BUDGET

_SHAPE = ("model.width", "model.depth", "model.heads", "model.patch_size", "data.channels", "data.pixels")
_FOLLOWED = ("data.pixels", "data.channels", "data.mean", "data.std", "data.nodata", "data.white_level")


@dataclass(frozen=True)
class Inputs:
    dataset: Dataset
    fingerprint: dict[str, Any]
    schedule: Schedule
    parent: Parent | None
    probe: Probe | None = None  # None when nothing is scored
    eval_index: Index | None = None  # of a separate `eval.source`, if that has just been listed

    @classmethod
    def start(cls, settings: Settings, fork: str | None = None) -> "Inputs":
        """The inputs of a new run, with every automatic choice made that needs no device."""
        locate(settings.data.source)
        forked = None if fork is None else find_checkpoint(fork)
        name = settings.init if fork is None else fork
        origin = None if name is None else find_model(name, settings.model.heads)
        dataset = Dataset.open(_following(settings, origin, name))
        check_fit(PixelFormat.of(dataset.settings.data), dataset.train)
        fingerprint, wanted = dataset.fingerprint(), dataset.settings
        if forked:
            wanted = _as_its_parent(wanted, settings, forked[1], same_data=fingerprint == forked[1].data)
        settings = with_fitting_batch(wanted, len(dataset.train))
        if settings != wanted:
            log.info("With %d images to train on, the batch is %d.", len(dataset.train), settings.train.batch_size)
        schedule = Schedule.of(settings, len(dataset.train))
        parent = None
        if origin:
            parent = Parent("init" if fork is None else "fork", origin.name, origin.step, origin.cost)
            if forked:
                _check_fork(*forked, settings, schedule, dataset)
        return cls(Dataset(settings, dataset.source), fingerprint, schedule, parent)._with_probe(None)

    @classmethod
    def resume(cls, settings: Settings, run: RunFolder, record: Record, eval_index: Index | None = None) -> "Inputs":
        """The inputs of a run that has begun, if the data is what it began with. Nothing is listed again."""
        locate(settings.data.source)
        try:
            dataset = Dataset.open(settings, run.read_index("data"), surveyed=True)
            dataset.check_unchanged(record.data, damaged_paths(run))
        except InputError as error:
            raise InputError(f"The data in {settings.data.source} is not what this run trains on. {error}") from error
        inputs = cls(dataset, record.data, Schedule.of(settings, len(dataset.train)), record.parent)
        return inputs._with_probe(eval_index, run)

    def _with_probe(self, index: Index | None, run: RunFolder | None = None) -> "Inputs":
        """Without an `index`, the run's own serves for as long as `eval.source` names the same folder."""
        dataset, settings = self.dataset, self.dataset.settings
        if not (self.schedule.monitor_every or settings.supervised or settings.eval.at_end):
            return self
        other = new_index = None
        if name := dataset.separate_eval_source:
            if settings.supervised:
                raise InputError("eval.source is for pretraining. `ocl eval --protocol classifier` scores other data.")
            place, saved = np.array(str(locate(name))), None if index or not run else run.read_index("eval")
            index = saved if saved and saved.get("place") == place else index
            other = open_source(name, index)
            new_index = None if index else {**other.index, "place": place}
        probe = dataset.probe(other)
        if run is None or new_index:
            check_fit(PixelFormat.of(settings.data), probe.queries)
        return dataclasses.replace(
            self, probe=None if settings.supervised and not probe.bank else probe, eval_index=new_index
        )


def idle_options(settings: Settings) -> list[str]:
    """Warnings, and no errors, because a study gives the same overrides to every objective that it compares."""
    objective, said = settings.objective, []
    if idle := objective.idle():
        head = f" with objective.head_depth={objective.head_depth}" * (
            settings.contrastive and "head_" in "".join(idle)
        )
        said.append(f"{objective.name}{head} does not use {', '.join(idle)}.")
    if settings.crops_each_view and not settings.data.crop:
        said.append("data.crop is off, so objective.separate_crops gives the views no crops of their own.")
    return said


def _as_its_parent(chosen: Settings, given: Settings, record: Record, same_data: bool) -> Settings:
    """A fork keeps the automatic choices that change the numbers, unless it is given others or has other data."""
    ours, theirs = given.flat(), record.settings.flat()
    keys = ["model.dtype", *["data.decode", "data.on_device"] * same_data]
    return chosen.replace({key: theirs[key] for key in keys if ours[key] is None})


def _following(settings: Settings, origin: Model | None, name: str | None) -> Settings:
    """What is left automatic follows the weights that the run starts from, which must fit the rest."""
    ours, theirs = settings.flat(), origin.settings() if origin else {}
    theirs = {"model.norm_epsilon": NORM_EPSILON, "model.positions": "sincos"} | theirs
    chosen = {
        key: theirs.get(key) for key in (*_FOLLOWED, "model.norm_epsilon", "model.positions") if ours[key] is None
    }
    if ours["model.positions"] is None and settings.objective.name == FINETUNE:
        chosen["model.positions"] = "learned"
    ours |= chosen
    if origin:
        keys = [*_SHAPE, *["model.positions"] * (theirs["model.positions"] == "learned")]
        if misfits := [
            f"{key} is {theirs[key]} there and {ours[key]} here" for key in keys if theirs[key] != ours[key]
        ]:
            raise InputError(f"The weights of {name} do not fit this model: {'; '.join(misfits)}.")
        if settings.supervised and settings.model.positions is None and origin.crop.size != settings.data.image_size:
            chosen["model.positions"] = "learned"  # which holds the stretched table
    return settings.replace(chosen)


def _check_fork(
    run: RunFolder, record: Record, step: int, settings: Settings, schedule: Schedule, dataset: Dataset
) -> None:
    """A fork takes the whole state, so all of it must keep its shape."""
    theirs, ours = record.settings.flat(), settings.flat()
    keys = ["objective.name", "model.positions", *["data.image_size"] * (settings.model.positions == "learned")]
    changed = [key for key in keys if theirs[key] != ours[key]]
    if settings.head_widths != record.settings.head_widths:
        changed.append("the projection head")
    if settings.objective.name == MAE and settings.decoder != record.settings.decoder:
        changed.append("the decoder")
    if settings.supervised and record.data.get("classes") != list(dataset.source.classes):
        changed.append("the classes")
    if changed:
        raise InputError(f"A fork cannot change {' or '.join(changed)}. Use init= to begin from the encoder alone.")
    if step >= schedule.steps:
        raise InputError(
            f"A fork carries on from step {step}, but this run ends at step {schedule.steps}. "
            "Make it longer, or use init= to begin a new schedule from these weights."
        )
    changes = "; ".join(differences(record.settings, settings)) or "no setting differs"
    log.info("Forking from step %d of %s: %s.", step, run, changes)


def resumed_settings(settings: Settings, record: Record | None, fork: str | None) -> Settings:
    """The settings to go on with, if the command is the one that started the run."""
    if record is None:
        return settings
    if fork is not None and not _may_be_fork_of(record.parent, fork):
        raise InputError(f"The workdir holds a run that was not forked from {fork}. A fork needs a new --workdir.")
    if settings.init and record.settings.init and _is_same_encoder(settings.init, record):
        settings = settings.replace({"init": record.settings.init})
    return continue_from(record.settings, with_fitting_batch(settings, record.schedule.examples))


def _is_same_encoder(name: str, record: Record) -> bool:
    """Whether `name` is another spelling of the place that the run's `init` named."""
    path, step = split_checkpoint_name(name)
    parent = record.parent
    return parent is not None and str(Path(path).expanduser().resolve()) == parent.path and step in (None, parent.step)


def _may_be_fork_of(parent: Parent | None, name: str) -> bool:
    """The parent may have moved or been pruned since. If its checkpoint is there, the cost in it identifies it."""
    path, step = split_checkpoint_name(name)
    if parent is None or parent.kind != "fork" or step not in (None, parent.step):
        return False
    return RunFolder(path).checkpoints.manifest(parent.first_step).get("cost", parent.cost) == parent.cost


def is_finished(settings: Settings, run: RunFolder, record: Record | None, with_data: bool = True) -> bool:
    """A finished run's result is no answer to a command that names other data."""
    if record is None or run.checkpoints.damage(record.schedule.steps):
        return False
    if with_data and settings.data.source != record.settings.data.source:
        Inputs.resume(settings, run, record)
    scored = [attempt.scored_split for attempt in ledger.read(run)][-1:]
    if settings.supervised and settings.eval.split and scored != [settings.eval.split.lower()]:
        raise InputError(
            f"The run in {run} is finished, and was not scored on {settings.eval.split}. "
            "`ocl eval --protocol classifier --split` scores it on any split."
        )
    return True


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
    if is_finished(settings, run, record, with_data):
        return False
    check_budget(settings, run)
    if with_data and record:
        Inputs.resume(settings, run, record)
    elif with_data:
        Inputs.start(settings, fork)
    return True
