import contextlib
import os
import shutil
import signal
import tempfile

import psutil
import pytest
from hypothesis import settings

SCRATCH = tempfile.mkdtemp(prefix="ocl-tests-")
os.environ.update(
    JAX_PLATFORMS="cpu",
    XDG_CACHE_HOME=f"{SCRATCH}/cache",
    XDG_CONFIG_HOME=f"{SCRATCH}/config",
    TFDS_DATA_DIR=f"{SCRATCH}/tfds",
    # Nothing may look for a cloud: neither Google's clients, nor JAX for a TPU, nor Slurm for a controller.
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    SLURM_CONF="/dev/null",
    HF_HUB_OFFLINE="1",
    # The many small runs share their compiled steps.
    JAX_COMPILATION_CACHE_DIR=f"{SCRATCH}/jax",
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
)

import jax  # noqa: E402

from tests.support import commands, images  # noqa: E402

# This process has four devices. The processes that tests start have one each.
jax.config.update("jax_num_cpu_devices", 4)
jax.devices()
# Those processes spend most of their lives compiling, so they do it with less effort than this one.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
# nohup and a shell's `&` leave these ignored, which every child would inherit. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def photos(tmp_path):
    return images.write_folder(tmp_path / "photos")


@pytest.fixture
def start():
    """Starts `ocl` in the background, and ends whatever is left of it after the test."""
    started = []

    def begin(*arguments, **options):
        started.append(commands.Background(*arguments, **options))
        return started[-1]

    yield begin
    for process in started:
        process.end()
        print(process.output[-5000:])  # pytest shows it if the test failed


@pytest.fixture(autouse=True)
def no_job_is_left_behind(tmp_path):
    """A submitted job outlives its command, so its processes are found by this test's own folder."""
    yield
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(f"{tmp_path}/") for word in process.info["cmdline"] or []):
            with contextlib.suppress(psutil.Error):
                process.kill()


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A small finished run of 20 steps on one device, which tests may read or copy but not change."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    commands.ocl("pretrain", "digits", "--workdir", folder, *commands.FINISHED)
    return folder
