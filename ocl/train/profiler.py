"""A profiler trace of a few steps of a live run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from ocl.runs.console import log

STEPS = 5


@dataclass
class Profiler:
    first_step: int
    folder: Path
    _tracing: bool = False

    def before(self, step: int, state: Any) -> None:
        """Called with the state that `step` is about to be sent with."""
        if step == self.first_step:
            jax.block_until_ready(state)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would slow the host down, and so misrepresent the wait for it
            jax.profiler.start_trace(self.folder, create_perfetto_trace=True, profiler_options=options)
            self._tracing = True
        elif step == self.first_step + STEPS:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()
            log.info("The profiler's trace is in %s.", self.folder / "plugins/profile")
