"""Rank 0's side of an attempt. It alone writes to the run folder."""

import contextlib
import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ocl import preflight
from ocl.cluster.status import job_state
from ocl.cluster.team import Team
from ocl.config.settings import FINETUNE, LINEAR, Settings
from ocl.data.pixels import PixelFormat
from ocl.errors import DivergedError, InputError, OclError, StoppedError
from ocl.runs import cost, lock
from ocl.runs.clock import Clock
from ocl.runs.console import ProgressDisplay, also_logging_to, counted, log
from ocl.runs.damaged import DamageLog
from ocl.runs.folder import Record, RunFolder
from ocl.runs.ledger import Recorder
from ocl.runs.metrics import MetricsLog
from ocl.runs.stopping import OVER_BUDGET, TOO_DAMAGED, StopRequest, requested_stop
from ocl.runs.versions import versions

if TYPE_CHECKING:
    from ocl.session.trainer import Trainer

_STEPS_AHEAD = 3  # batches are taken before the steps in flight have finished


class Leader:
    def __init__(
        self,
        settings: Settings,
        run: RunFolder,
        team: Team,
        clock: Clock,
        stop: StopRequest,
        held: contextlib.ExitStack,
    ) -> None:
        self._settings, self._run, self._team, self._clock, self._stop = settings, run, team, clock, stop
        self._held = held
        self._recorder: Recorder | None = None
        self._accepted = False
        self._damage = DamageLog(run)
        self._folder_existed, self._folder_was_ours = run.path.exists(), run.lock.exists()

    def open(self, record: Record | None, fork: str | None) -> None:
        """Takes the folder, starts the ledger, and opens the data and the checkpoint."""
        run, settings = self._run, self._settings
        if not self._team.member.job and job_state(run):  # it may be in the queue, or between two attempts
            raise lock.in_use(run)
        self._held.enter_context(lock.claim(run))
        preflight.check_budget(settings, run)
        if record and record.parent and record.parent.kind == "init" and not run.checkpoints.steps():
            record = None  # it never got its weights, and a live parent may have pruned that checkpoint since
        # A resume's data is checked before anything is written. Listing new data and verifying a checkpoint can
        # take minutes, and that time belongs in the ledger.
        checked = preflight.Inputs.resume(settings, run, record) if record else None
        self._clock.step = run.checkpoints.latest() or 0
        self._recorder = Recorder(run, self._clock, settings.train.batch_size)
        self._inputs, self._is_new = checked or preflight.Inputs.start(settings, fork), record is None
        self._parent = self._inputs.parent
        self._checkpoint = run.checkpoints.newest_whole()
        beginning = self._parent.first_step if self._parent else 0
        self._recorder.start_at(beginning if self._checkpoint is None else self._checkpoint)
        if not self._team.member.job:  # a job's supervisor clears the request itself
            run.stop_request.unlink(missing_ok=True)
        self._stop.poll(self._reason_to_stop)

    def train(self) -> OclError | None:
        """Returns why the run ended early, if it did so in good order."""
        from ocl.session.trainer import Trainer, connect
        from ocl.train.compile_cache import discard_unfinished

        assert self._recorder is not None
        inputs, attempt = self._inputs, self._recorder.attempt
        attempt.hosts, attempt.versions = self._team.hosts(), versions()
        self._team.share(attempt.id)
        self._team.gather(None)  # every rank sees the folder
        devices = connect(self._team.member, self._settings)
        attempt.devices, attempt.device_kind, attempt.platform = devices.count, devices.kind, devices.platform
        trainer = Trainer(inputs, devices, attempt.hosts, self._clock, self._stop, self._note)
        self._team.on_note = self._note
        record = Record(trainer.settings, inputs.schedule, inputs.fingerprint, attempt.versions, self._parent)
        discard_unfinished(self._run.compiled)
        self._brief_followers(record)
        self._accept(record, trainer)
        try:
            self._run_loop(record, trainer)
            ending = self._stopped(record) if self._clock.step < record.schedule.steps else None
        except DivergedError as error:
            raise self._diverged(error) from None
        self._recorder.close(ending)
        return ending

    def fail(self, error: OclError) -> None:
        """Records a failure, or takes back every trace of a start that was refused."""
        if self._recorder is None:
            return
        if self._accepted or not isinstance(error, InputError):
            self._recorder.close(error)
            return
        self._recorder.withdraw()
        if not self._folder_was_ours and not self._run.config.exists():
            shutil.rmtree(self._run.indexes, ignore_errors=True)
            self._run.lock.unlink()
            with contextlib.suppress(OSError):
                if not self._folder_existed:
                    self._run.path.rmdir()

    def _note(self, use: str, damaged: Iterable[Sequence[str]]) -> None:
        """Any rank's damaged files. The other ranks' arrive on the threads of their links."""
        self._damage.note(use, damaged)
        assert self._recorder is not None
        attempt, examples = self._recorder.attempt, self._inputs.schedule.examples
        read = (self._clock.step + _STEPS_AHEAD - attempt.first_step) * attempt.batch_size
        if self._damage.too_many(self._settings.data.max_damaged, examples, read):
            self._stop.reason = self._stop.reason or TOO_DAMAGED

    def _reason_to_stop(self) -> str | None:
        assert self._recorder is not None
        spent = preflight.over_budget(self._settings, self._recorder.attempts())
        return requested_stop(self._run) or (OVER_BUDGET if spent else None)

    def _brief_followers(self, record: Record) -> None:
        inputs, run = self._inputs, self._run
        if self._is_new:
            run.write_index("data", inputs.dataset.source.index)
        if inputs.eval_index:
            run.write_index("eval", inputs.eval_index)
        self._team.share({"record": record.to_json(), "checkpoint": self._checkpoint, "hosts": self._team.hosts()})
        with self._clock.waiting_for_peers():
            self._team.gather(None)  # every rank has the same data

    def _accept(self, record: Record, trainer: "Trainer") -> None:
        """Every check has passed: from here on the attempt counts."""
        assert self._recorder is not None
        self._accepted, run, attempt, probe = True, self._run, self._recorder.attempt, self._inputs.probe
        if self._is_new:
            run.write_record(record)
        self._held.enter_context(also_logging_to(run.logs / "train.log"))
        run.checkpoints.clear_after(self._checkpoint)
        attempt.peak_tflops = trainer.peak_tflops
        attempt.nominal_flops_per_step, attempt.executed_flops_per_step = trainer.flops
        attempt.scored_split = probe.split if probe and probe.bank else None
        attempt.batch_size = record.settings.train.batch_size
        self._introduce(record, trainer)

    def _introduce(self, record: Record, trainer: "Trainer") -> None:
        assert self._recorder is not None
        attempt, probe = self._recorder.attempt, self._inputs.probe
        settings, shape = record.settings, trainer.backbone.shape
        log.info(
            "%s a ViT of %s parameters on %s of %s (%s, %s) for %s of %d.",
            {FINETUNE: "Fine-tuning", LINEAR: "Training a linear probe of"}.get(settings.objective.name, "Training"),
            f"{shape.parameters:,}",
            counted(record.schedule.examples, "image"),
            settings.data.source,
            f"split {settings.data.split}",
            PixelFormat.of(settings.data),
            counted(record.schedule.steps, "step"),
            settings.train.batch_size,
        )
        devices = counted(attempt.devices, f"{attempt.device_kind} device")
        log.info("Using %s in %s, with %s.", devices, counted(len(attempt.hosts), "process"), settings.model.dtype)
        for warning in preflight.idle_options(settings):
            log.warning("%s", warning)
        if classes := record.data.get("classes"):
            log.info("There are %d classes: %s%s.", len(classes), ", ".join(classes[:10]), ", …" * (len(classes) > 10))
        if settings.supervised and probe:
            log.info("The last step is scored on %s (split %s).", counted(len(probe.whole), "image"), probe.split)
        elif settings.supervised:
            log.warning("No labelled held-out split, so no score: start with data.holdout=0.2 to get one.")
        elif probe and probe.bank:
            source = settings.eval.source or settings.data.source
            scored = counted(len(probe.queries), "image")
            log.info(
                "kNN is scored on %s of %s (split %s), with a bank of %d.", scored, source, probe.split, len(probe.bank)
            )
        elif probe:
            log.info("No labelled held-out split, so no kNN: set data.holdout or eval.source to get it.")
        if self._checkpoint is not None:
            log.info("Resuming from the checkpoint at step %d.", self._checkpoint)
        elif not self._is_new:
            log.info("There is no checkpoint to resume from: starting at step %d.", record.first_step)

    def _run_loop(self, record: Record, trainer: "Trainer") -> None:
        from ocl.train.reporter import Reporter
        from ocl.train.storage import Saver

        recorder, run, step, steps = self._recorder, self._run, self._clock.step, record.schedule.steps
        assert recorder is not None
        metrics = MetricsLog(run, first_new=0 if step == record.first_step else step + 1)
        saver = Saver(
            run.checkpoints,
            record.settings.checkpoint,
            lambda: cost.cost_with_inheritance(recorder.attempts(), record.parent),
        )
        (run.logs / "parameters.txt").write_text(trainer.parameter_overview())
        with contextlib.closing(saver), ProgressDisplay(step, steps) as display:
            reporter = Reporter(record.settings, steps, self._clock, metrics, display)
            trainer.run(run, record, self._checkpoint, saver, reporter)

    def _stopped(self, record: Record) -> OclError:
        reason = self._stop.reason or "another rank received a signal"
        stopped = f"Saved and stopped at step {self._clock.step} of {record.schedule.steps}, because {reason}"
        if reason == TOO_DAMAGED:
            return InputError(
                f"{stopped} ({self._settings.data.max_damaged:g}): {len(self._damage.replaced):,} were met, which "
                f"{self._run.damaged} names. Repair them or raise that setting, and run the same command again."
            )
        then = "Raise that to continue" if reason == OVER_BUDGET else "The same command continues it"
        return StoppedError(f"{stopped}. {then}.")

    def _diverged(self, error: DivergedError) -> DivergedError:
        good = self._run.checkpoints.latest()
        remedy = (
            "Start again in a new workdir" if good is None else f"Try --fork {self._run}@{good}, or an earlier step,"
        )
        return DivergedError(f"The run diverged. {error} {remedy} with a lower train.base_learning_rate.")
