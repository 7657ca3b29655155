"""The part of an attempt that needs JAX: it builds the model, the step and the monitor, and runs the loop."""

import contextlib
import socket
from typing import Any

import jax
import numpy as np
from clu import parameter_overview

from ocl.cluster.member import Member
from ocl.config.settings import Settings
from ocl.config.validate import check_devices
from ocl.data.loader import batches
from ocl.data.pixels import PixelFormat
from ocl.encoders.find import name_of
from ocl.encoders.load import load_model
from ocl.errors import InputError
from ocl.evaluate.monitor import ClassifierMonitor, EncoderMonitor, SharedPass
from ocl.model.backbone import Backbone
from ocl.model.flops import step_flops
from ocl.objectives.base import Batch
from ocl.objectives.classify import Classifier
from ocl.objectives.table import OBJECTIVES
from ocl.preflight import Inputs
from ocl.runs.clock import Clock
from ocl.runs.console import counted
from ocl.runs.damaged import Note
from ocl.runs.folder import Record, RunFolder, find_checkpoint
from ocl.runs.stopping import StopRequest
from ocl.train import mesh, storage
from ocl.train.feed import Feed
from ocl.train.loop import Loop, Monitor
from ocl.train.reporter import Reporter
from ocl.train.step import Step, TrainState, make_step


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
        settings = inputs.dataset.settings
        check_devices(settings, devices.count)
        chosen = devices.with_choices(settings)
        # The attention is chosen anew at each start, so it is not recorded.
        self.settings, settings = chosen.replace({"model.attention": settings.model.attention}), chosen
        self.backbone = Backbone.of(settings)
        self.flops = step_flops(settings)
        self.peak_tflops = settings.log.peak_tflops or mesh.peak_tflops(devices.kind)
        self._objective = OBJECTIVES[settings.objective.name](
            settings, self.backbone, len(inputs.dataset.source.classes)
        )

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
        steps, rows = range(clock.step, inputs.schedule.steps), devices.own_rows(settings.train.batch_size)
        # The feed starts first, so that its workers start while the step compiles.
        workers = devices.choose_workers(settings, self._neighbours)
        feed = Feed(batches(inputs.dataset.train, settings, steps, rows, workers), devices, clock, self._note)
        with contextlib.closing(feed):
            state = devices.replicate(self._first_state(run, record, checkpoint))
            if saver and record.parent and checkpoint is None:  # the parent may prune its checkpoint, or move
                with clock.during("saving"):
                    saver.save(state, clock.step, milestone=False)
            with clock.during("compiling"):
                step, monitor = self._compile(state), self._monitor(state, scores=reporter is not None)
            loop = Loop(settings, inputs.schedule, devices, step, feed, monitor, clock, self._stop, saver, reporter)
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

    def _compile(self, state: TrainState) -> Step:
        size, shape = self.settings.train.batch_size, self.backbone.shape
        spec: Any = jax.ShapeDtypeStruct
        pixels = PixelFormat.of(self.settings.data)
        images = spec((size, shape.image_size, shape.image_size, shape.channels), pixels.dtype)
        batch, votes = Batch(images, spec((size,), np.int32)), spec((self._devices.count,), np.bool_)
        step = make_step(self._objective, self._devices, self._inputs.schedule)
        return step.lower(state, batch, spec((), np.uint32), votes).compile()

    def _monitor(self, state: TrainState, scores: bool) -> Monitor | None:
        probe, objective = self._inputs.probe, self._objective
        if probe is None:
            return None
        context = state.params, self.settings, self._devices, self._clock, self._note
        if isinstance(objective, Classifier):
            return ClassifierMonitor(probe, SharedPass(objective.predict, *context), self._inputs.schedule.steps)
        embed = SharedPass(lambda params, images: self.backbone.embed(params["encoder"], images), *context)
        return EncoderMonitor(probe, embed, scores, self._inputs.schedule.steps if self.settings.eval.at_end else None)
