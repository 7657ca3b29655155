"""Picking the fastest correct kernel for each setting."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ocl.config.settings import Settings
from ocl.distributed.mesh import Devices
from ocl.errors import InputError
from ocl.model.compute import Compute, interprets_kernels
from ocl.runs.console import log
from ocl.train.kernels.cache import TrialCache, Trials
from ocl.train.kernels.candidates import Workload, candidates, workloads, workloads_of
from ocl.train.kernels.trial import TOLERANCE
from ocl.train.kernels.worker import TrialError, TrialWorker

Kernels = dict[str, str]  # by setting, as in {"model.attention": "pallas"}

_START_SECONDS = 600.0  # for a new process to import JAX and compute the reference, perhaps from a slow disk


def select_kernels(
    settings: Settings, devices: Devices, cache: Path | None = None, while_waiting: Callable[[], None] = lambda: None
) -> Kernels:
    """The kernels for a run on these devices. The arguments are those of `kernel_trials`."""
    trials = kernel_trials(settings, devices, cache, while_waiting)
    options = options_on(settings, devices)
    failed = {kernel for tried in trials.values() for kernel, trial in tried.items() if "dropped" in trial}
    return {key: _best(key, trials[key], failed) if key in trials else kernels[0] for key, kernels in options.items()}


def kernel_trials(
    settings: Settings,
    devices: Devices,
    cache: Path | None = None,
    while_waiting: Callable[[], None] = lambda: None,
    reuse: bool = True,
) -> Trials:
    """The trials of each setting that has several candidates. `settings` must hold the dtype.

    They are kept in the user's cache and in the folder `cache`. `while_waiting` is called often, and may raise.
    """
    choices = {key: kernels for key, kernels in options_on(settings, devices).items() if len(kernels) > 1}
    if not choices:
        return {}
    work = settings.model.dtype, workloads(settings, devices.count), choices, settings.watchdog.kernel_seconds
    kept = TrialCache(work, devices, cache)
    if not (trials := kept.read() if reuse else None):
        log.info("Checking and timing the kernels on %s. Later starts reuse the result.", devices.kind)
        with contextlib.closing(TrialWorker(devices.local_gpu, while_waiting)) as worker:
            trials = {key: _try_all(worker, key, kernels, settings, devices.count) for key, kernels in choices.items()}
    kept.write(trials)
    return trials


def options_on(settings: Settings, devices: Devices) -> dict[str, list[str]]:
    """The candidates for each setting. Raises `InputError` if the user named a kernel that these devices cannot run."""
    named = f"{settings.model.attention} {settings.model.fusions}"
    if "pallas" in named and 0 < devices.cuda_generation < 8:
        raise InputError(f"The pallas kernels need an NVIDIA GPU from Ampere on, and this is a {devices.kind}.")
    found = candidates(settings, devices.cuda_generation >= 8)
    return {
        key: kernels if workloads_of(key, settings, devices.count) else kernels[:1] for key, kernels in found.items()
    }


def _try_all(
    worker: TrialWorker, key: str, kernels: Sequence[str], settings: Settings, devices: int
) -> dict[str, dict[str, Any]]:
    """Tries each candidate of one setting, in a block that is otherwise XLA's."""
    plain = Compute(settings.model.dtype or "float32", interpret=interprets_kernels())
    work, trials = workloads_of(key, settings, devices), dict[str, dict[str, Any]]()
    try:
        for kernel in kernels:
            if kernel == "xla" or not worker.is_running:  # a candidate's own time limit leaves out the reference
                work, baseline = _baseline(worker, plain, work, may_shrink=kernel == "xla")
                trials.setdefault("xla", baseline)
            if kernel != "xla":
                compute = plain._replace(**{key.removeprefix("model."): kernel})  # type: ignore[arg-type]
                trials[kernel] = _try(worker, compute, work, settings.watchdog.kernel_seconds)
    except TrialError as error:
        return {kernel: trials.get(kernel, {"unchecked": str(error)}) for kernel in kernels}
    return trials


def _baseline(
    worker: TrialWorker, plain: Compute, work: list[Workload], may_shrink: bool
) -> tuple[list[Workload], dict[str, Any]]:
    """XLA's own trial, and the workloads that it had room for. A job that has used the GPU before leaves little."""
    try:
        error, _, milliseconds = worker.measure(plain, work, _START_SECONDS)
    except TrialError as failure:
        if not (may_shrink and failure.is_out_of_memory):
            raise
        smaller = [each._replace(sequences=math.ceil(each.sequences / 8)) for each in work]
        return _baseline(worker, plain, smaller, may_shrink=False)
    return work, {"milliseconds": milliseconds, "error": error}


def _try(worker: TrialWorker, compute: Compute, work: Sequence[Workload], seconds: float) -> dict[str, Any]:
    try:
        error, tensor, milliseconds = worker.measure(compute, work, seconds)
    except TrialError as failure:
        return {"dropped": str(failure), "may_pass": failure.may_pass}
    if error > TOLERANCE[compute.dtype]:
        worker.close()  # it may have written outside its arrays
        return {"dropped": f"it is wrong: {tensor} differs from plain JAX's by {error:.2g} of its largest value"}
    return {"milliseconds": milliseconds, "error": error}


def _best(key: str, trials: Mapping[str, Mapping[str, Any]], failed: set[str]) -> str:
    """`failed` has the kernels that were dropped for any setting."""
    for kernel, trial in trials.items():
        if "dropped" in trial:
            log.warning("%s=%s is not used, because %s.", key, kernel, trial["dropped"])
    if "unchecked" in trials["xla"] and "cudnn" in trials.keys() - failed:
        best = "cudnn"  # JAX's usual kernel needs less memory than XLA's, so a job may not fit without it
    else:
        best = min(trials, key=lambda kernel: trials[kernel].get("milliseconds", math.inf))
    if reason := next((trial["unchecked"] for trial in trials.values() if "unchecked" in trial), None):
        log.warning(
            "Using %s=%s. Its candidates cannot be checked, because plain JAX did not run: %s.", key, best, reason
        )
    return best
