import contextlib

import psutil
import pytest

from tests.support.images import write_folder

HOSTILE = """a b'c"d $(touch executed) `touch executed` 100%j %% #;*é"""


@pytest.fixture
def hostile(tmp_path):
    """A workdir and a source whose names would do harm in a shell. Nothing may execute them."""
    yield tmp_path / HOSTILE / HOSTILE, write_folder(tmp_path / HOSTILE / f"data {HOSTILE}")
    assert not list(tmp_path.rglob("executed"))


@pytest.fixture(autouse=True)
def no_job_is_left_behind(tmp_path):
    """A submitted job outlives its command, so its processes are found by this test's own folder."""
    yield
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(f"{tmp_path}/") for word in process.info["cmdline"] or []):
            with contextlib.suppress(psutil.Error):
                process.kill()
