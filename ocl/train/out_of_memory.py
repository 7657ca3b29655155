"""What to tell someone whose step does not fit."""

import contextlib
from collections.abc import Iterator

from ocl.distributed.mesh import Devices
from ocl.errors import InputError, OclError, is_out_of_memory
from ocl.objectives.base import Objective
from ocl.train.memory import as_overrides, settings_that_fit, step_memory


@contextlib.contextmanager
def advice_when_out_of_memory(objective: Objective, devices: Devices) -> Iterator[None]:
    """Turns XLA's error for too little memory into an `InputError` that names settings which should fit."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OclError) or not is_out_of_memory(error):
            raise
        # The estimate may have said that this would fit, so the advice is always for less than was just asked.
        limit = min(devices.memory(), step_memory(objective, devices.count).total)
        if changes := settings_that_fit(objective, devices.count, limit):
            remedy = f"Run the same command with {as_overrides(changes)}, which changes the speed and not the result."
        else:
            remedy = "No train.microbatch_size looks small enough: use more devices, or a smaller model or image."
        raise InputError(
            f"The step does not fit in a device's memory. {remedy} XLA says: {str(error).splitlines()[0]}"
        ) from error
