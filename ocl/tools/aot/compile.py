"""The real training step, compiled for GPUs that are not here. No weight is allocated, and nothing runs."""

import time
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from ocl.config.schedule import Schedule
from ocl.distributed.mesh import Devices
from ocl.errors import InputError
from ocl.objectives.base import Objective
from ocl.objectives.registry import create_objective
from ocl.runs.console import log
from ocl.tools.aot import hlo, roofline
from ocl.tools.aot.gpus import Target
from ocl.train.step import compile_step


class CompiledStep(NamedTuple):
    """A step's program on each GPU, and its peak memory: the arguments and the compiler's scratch space."""

    program: list[hlo.Instruction]
    memory_bytes: int
    seconds: float  # that compiling took


def absent_devices(target: Target) -> Devices:
    """Devices that can be compiled for, and on which nothing can run."""
    # Starting the CUDA back end would fail without a driver, and would take memory from a GPU that is here.
    jax.config.update("jax_platforms", "cpu")
    try:
        shape = f"1x{target.hosts}x{target.per_host}"
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=target.gpu.target_config(), topology=shape
        )
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        raise InputError(
            "--compile-for needs JAX's CUDA plugin, though no GPU. Install it with `pip install \".[cuda]\"` in ocl's "
            f"folder, on Linux. JAX says: {str(error).splitlines()[0]}"
        ) from error
    return Devices(topology.devices)


def compile_for(target: Target, objective: Objective, schedule: Schedule) -> CompiledStep:
    """Compiles an objective's step. Its settings must hold the dtype and the kernels."""
    devices = absent_devices(target)
    objective = create_objective(objective.settings, objective.num_examples, objective.num_classes)
    objective.compute = objective.compute._replace(cudnn_stand_in=True, interpret=False)
    log.info("Compiling the step for %d x %s. A large model takes a minute or two.", target.count, target.gpu.name)
    began = time.perf_counter()
    compiled = compile_step(objective, devices, schedule)
    memory, seconds = compiled.memory_analysis(), time.perf_counter() - began
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes
    return CompiledStep(hlo.instructions(compiled.as_text()), peak, seconds)


def describe(step: CompiledStep, target: Target) -> dict[str, Any]:
    """The keys that `--compile-for` adds to a plan. Each figure is for one GPU."""
    program = step.program
    return {
        "memory_gib": step.memory_bytes / 2**30,
        "bytes_per_step": sum(each.repeats * each.bytes for each in program),
        "matmul_bytes_per_step": sum(each.repeats * each.bytes for each in program if each.flops),
        "matmul_flops_per_step": sum(each.repeats * each.flops for each in program),
        "cudnn_stand_ins": sum("cudnn_stand_in" in each.scope for each in program if each.opcode == "custom-call"),
        "compile_seconds": step.seconds,
        **roofline.estimate(program, target),
    }
