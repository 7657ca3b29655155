"""The part of an attempt that needs JAX: it builds the model, the step and the monitor, and runs the loop."""

import contextlib
import socket

import jax
import numpy as np
from clu import parameter_overview

from ocl.cluster.member import Member
from ocl.config.settings import Settings
from ocl.config.validate import check_devices
from ocl.data.resident import choose_on_device
from ocl.encoders.find import name_of
from ocl.encoders.load import load_model
from ocl.errors import InputError
from ocl.evaluate.monitor import ClassifierMonitor, EncoderMonitor, SharedPass
from ocl.model.flops import step_flops
from ocl.objectives.classify import Classifier
from ocl.objectives.table import objective_of
from ocl.preflight import Inputs
from ocl.runs.clock import Clock
from ocl.runs.console import counted, log
from ocl.runs.damaged import Note
from ocl.runs.folder import Record, RunFolder, find_checkpoint
from ocl.runs.stopping import StopRequest
from ocl.train import mesh, storage
from ocl.train.compile_cache import compiled_in
from ocl.train.feed import Feed
from ocl.train.loop import Loop, Monitor
from ocl.train.out_of_memory import advice_when_out_of_memory
from ocl.train.profiler import Profiler
from ocl.train.reporter import Reporter
from ocl.train.step import TrainState, compile_step


def connect(member: Member, settings: Settings) -> mesh.Devices:
    if member.size > 1:
        limits = settings.watchdog
        patience = limits.join_seconds + limits.silence_seconds + 60
        mesh.join_job(
            member.address(member.host), member.address(member.listen_host), member.size, member.rank, patience
        )
    devices = mesh.Devices()
    found = devices.count // devices.processes if devices.platform == "gpu" else 0
    if found < member.gpus:
        raise InputError(
            f"The job holds {counted(member.gpus, 'GPU')} for each process, but JAX finds {found}. "
            "Install ocl with its cuda extra, and check the driver with nvidia-smi."
        )
    return devices


class Trainer:
    def __init__(
        self, inputs: Inputs, devices: mesh.Devices, hosts: list[str], clock: Clock, stop: StopRequest, note: Note
    ) -> None:
        """Makes the choices that depend on the devices, and checks them. Nothing compiles yet."""
        self._inputs, self._devices, self._clock, self._stop, self._note = inputs, devices, clock, stop, note
        self._neighbours = hosts.count(socket.gethostname())
        check_devices(inputs.dataset.settings, devices.count)
        chosen = devices.with_choices(inputs.dataset.settings)
        on_device = choose_on_device(inputs.dataset.train, chosen, accelerated=devices.platform != "cpu")
        # The attention is chosen anew at each start, so it is not among the settings that the run records.
        self.settings = inputs.dataset.settings.replace(
            {"model.dtype": chosen.model.dtype, "data.on_device": on_device}
        )
        self._objective = objective_of(chosen, len(inputs.dataset.source.classes))
        self.backbone, self.flops = self._objective.backbone, step_flops(chosen)
        self.peak_tflops = chosen.log.peak_tflops or mesh.peak_tflops(devices.kind)

    def parameter_overview(self) -> str:
        shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in self.backbone.weight_shapes.items()}
        return parameter_overview.get_parameter_overview(shapes, include_stats=False) + "\n"

    def run(
        self,
        run: RunFolder,
        record: Record,
        checkpoint: int | None,
        saver: storage.Saver | None,
        reporter: Reporter | None,
    ) -> None:
        settings, devices, clock, inputs = self.settings, self._devices, self._clock, self._inputs
        steps, workers = range(clock.step, inputs.schedule.steps), devices.choose_workers(settings, self._neighbours)
        with contextlib.ExitStack() as held:
            held.enter_context(advice_when_out_of_memory(settings, devices))
            # The feed starts first, so that its workers start while the step compiles.
            feed = Feed(inputs.dataset.train, settings, steps, devices, workers, clock, self._note)
            held.callback(feed.close)
            if profiler := self._profiler(run, steps) if reporter else None:
                held.callback(profiler.close)
            state = self._first_state(run, record, checkpoint)
            if saver and record.parent and checkpoint is None:  # the parent may prune its checkpoint, or move
                with clock.during("saving"):
                    saver.save(state, clock.step, milestone=False)
            state = devices.place(state, devices.layout(state, settings.train.shard_weights))
            with clock.during("compiling"), compiled_in(run.compiled):
                step = compile_step(self._objective, devices, inputs.schedule, state)
                monitor = self._monitor(state, scores=reporter is not None)
            loop = Loop(
                settings, inputs.schedule, devices, step, feed, monitor, clock, self._stop, saver, reporter, profiler
            )
            has_baseline = bool(inputs.schedule.monitor_every) and not settings.supervised
            loop.run(state, monitor_first=has_baseline and clock.step == record.first_step)

    def _first_state(self, run: RunFolder, record: Record, checkpoint: int | None) -> TrainState:
        parent = record.parent
        if checkpoint is not None:
            return storage.read_state(run.checkpoints.state(checkpoint))
        if parent is None:
            return TrainState.fresh(self._objective.initial_params())
        if parent.kind == "fork":
            folder, _, step = find_checkpoint(f"{parent.path}@{parent.step}")
            return storage.read_state(folder.checkpoints.state(step))
        model = load_model(name_of(parent), self.settings.model.heads)
        return TrainState.fresh(self._objective.initial_params(model.weights_for(self.backbone.shape)))

    def _profiler(self, run: RunFolder, steps: range) -> Profiler | None:
        first = self.settings.log.profile_at_step
        if first and first - 1 not in steps:
            log.warning(
                "No trace: log.profile_at_step is %d, and steps %d to %d are left.", first, steps.start + 1, steps.stop
            )
        return Profiler(first, run.tensorboard) if first else None

    def _monitor(self, state: TrainState, scores: bool) -> Monitor | None:
        probe, objective = self._inputs.probe, self._objective
        if probe is None:
            return None
        context = state.params, self.settings, self._devices, self._clock, self._note
        if isinstance(objective, Classifier):
            return ClassifierMonitor(probe, SharedPass(objective.predict, *context), self._inputs.schedule.steps)
        embed = SharedPass(lambda params, images: self.backbone.embed(params["encoder"], images), *context)
        return EncoderMonitor(probe, embed, scores, self._inputs.schedule.steps if self.settings.eval.at_end else None)
