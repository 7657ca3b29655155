"""A run of one process whose data stops arriving."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ocl.config.settings import WatchdogSettings
from ocl.data.reading import in_threads
from ocl.distributed.process import ProcessInfo
from ocl.distributed.watchdog import Watchdog
from ocl.errors import OclError
from ocl.runs.clock import Clock
from ocl.runs.stalls import stall_alarm
from ocl.runs.stopping import StopRequest
from tests.support.commands import ENDLESS, checkpoints, last_step, ocl, reach

SCRIPT = """
import sys, ocl
if __name__ == "__main__":
    try:
        ocl.pretrain("digits", sys.argv[1], sys.argv[2:])
    except ocl.errors.OclError:  # The second attempt stalls while it checks the data.
        ocl.pretrain("digits", sys.argv[1], sys.argv[2:])
"""


@pytest.mark.slow
def test_a_script_and_the_command_exit_although_a_worker_or_a_thread_is_stuck(photos, hanging, tmp_path, workdir):
    (tmp_path / "train.py").write_text(SCRIPT)
    settings = [*ENDLESS, f"data.source={photos}", "data.workers=1", "watchdog.stall_seconds=3"]
    command = [sys.executable, tmp_path / "train.py", workdir, *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as script:
        try:
            reach(workdir, 5)
            with hanging(photos / "train/china/03.png"):
                said = script.communicate(timeout=120)[1]
        finally:
            script.kill()
    assert script.returncode == 1
    assert "(waiting for input)" in said and "a read of the data is stuck" in said
    assert checkpoints(workdir) == [last_step(workdir)]
    with hanging(photos / "train/china/03.png"):
        said = ocl("pretrain", "digits", "--workdir", workdir, *settings, status=1).stderr
    assert said == "ocl: error: No progress for 3 s (watchdog.stall_seconds): a read of the data is stuck.\n"


def test_a_blocking_call_on_the_main_thread_is_interrupted(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    clock, handler = Clock(), signal.getsignal(signal.SIGURG)
    clock.phase, clock.under_way = "monitoring", True
    watchdog = Watchdog(ProcessInfo(), WatchdogSettings(stall_seconds=0.1), clock, StopRequest())
    with pytest.raises(OclError, match=r"stuck after step 0 \(monitoring\)"), watchdog:
        (tmp_path / "pipe").read_bytes()
    assert signal.getsignal(signal.SIGURG) == handler


@pytest.mark.parametrize("on_main_thread", [True, False])
@pytest.mark.parametrize("first_to_notice", ["watchdog", "read"])
def test_a_stuck_read_is_named_whichever_timer_notices_it(first_to_notice, on_main_thread, hanging, tmp_path):
    (image := tmp_path / "image").touch()
    clock = Clock()  # During start-up, the watchdog allows half an hour.

    def read(path):
        if first_to_notice == "watchdog":
            clock.phase, clock.under_way = "monitoring", True
        return path.read_bytes()

    def run():
        with Watchdog(ProcessInfo(), WatchdogSettings(stall_seconds=0.1), clock, StopRequest()):
            if first_to_notice == "watchdog":
                stall_alarm.get().limit = 600
            list(in_threads(read, [image]))

    with hanging(image), ThreadPoolExecutor(1) as pool, pytest.raises(OclError, match="a read of the data is stuck"):
        run() if on_main_thread else pool.submit(run).result()


DEAF = """
import signal, time
from ocl.distributed import watchdog as module
module._UNWIND_SECONDS = 0.1
clock = module.Clock()
clock.phase, clock.under_way = "steps", True
with module.Watchdog(module.ProcessInfo(), module.WatchdogSettings(stall_seconds=0.1), clock, module.StopRequest()):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])  # Python handles no signal during a device call either.
    time.sleep(600)
"""


def test_a_process_that_cannot_be_woken_exits():
    done = subprocess.run([sys.executable, "-c", DEAF], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr.startswith("ocl: error: No progress for 0.1 s")
