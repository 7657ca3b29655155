"""The digits recipe, which first plants $SAVING_FAULT in its own process. Writes fail once $SAVING_DRAFT exists."""

import os
import signal
from pathlib import Path

import jax
import tensorstore

import ocl


def get_config():
    fault = os.environ.get("SAVING_FAULT")
    if fault == "reversed":  # On a TPU slice, the hardware numbers JAX's processes.
        join = jax.distributed.initialize
        jax.distributed.initialize = lambda at, size, rank, **options: join(at, size, size - 1 - rank, **options)
    elif fault:
        really_open = tensorstore.open

        def open_array(spec, **options):
            if options.get("create") and Path(os.environ["SAVING_DRAFT"]).exists():
                if fault == "frozen":
                    os.kill(os.getpid(), signal.SIGSTOP)
                raise ValueError("RESOURCE_EXHAUSTED: No space left on device")
            return really_open(spec, **options)

        tensorstore.open = open_array
    return ocl.load_recipe("digits")
