"""Plants faults in ocl's kernels, in every Python process that has this folder on its path.

$FAULTS is JSON. It may give a fault to `attention`, `gelu` and `mlp`, name the kernels that seem `fastest`, remove
`triton`, or name a `log` file that lists each kernel that is traced.
"""

import json
import os
import runpy
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

runpy.run_path(Path(__file__).parents[1] / "startup/sitecustomize.py")  # This file hides that one.

FAULTS = json.loads(os.environ["FAULTS"])
KERNELS = {"attention": "packed_attention", "gelu": "bias_gelu", "mlp": "fused_mlp"}


def faulty(name, kernel):
    import jax

    @jax.custom_vjp
    def wrong_slope(x):
        return x

    wrong_slope.defvjp(lambda x: (x, None), lambda _, gradient: (1.01 * gradient,))

    def run(x, *arguments, **options):
        if "log" in FAULTS:
            with Path(FAULTS["log"]).open("a") as log:
                print(name, file=log)
        fault = FAULTS.get(name)
        if fault == "uncompilable":
            raise NotImplementedError("no lowering for this GPU")
        if fault == "crash":
            jax.debug.callback(lambda: os.kill(os.getpid(), signal.SIGSEGV))
        if fault == "hang":
            jax.debug.callback(lambda: time.sleep(3600))
        return kernel(wrong_slope(x) if fault == "wrong" else x, *arguments, **options)

    return run


if FAULTS.get("triton") == "gone":
    sys.modules["jax.experimental.pallas.triton"] = None
else:
    for name, function in KERNELS.items():
        module = import_module(f"ocl.model.ops.pallas.{name}")
        setattr(module, function, faulty(name, getattr(module, function)))

if "fastest" in FAULTS:
    from ocl.train.kernels import trial

    def measure(compute, workloads, real=trial.measure):
        if FAULTS["fastest"] == "none runs":
            raise RuntimeError("the GPU is in exclusive mode")
        tried = ({compute.attention, compute.fusions} - {"xla"} or {"xla"}).pop()
        ranks = FAULTS["fastest"]
        return real(compute, workloads)._replace(milliseconds=1 + (ranks.index(tried) if tried in ranks else 9))

    trial.measure = measure
