import pytest

from tests.support.images import write_folder

HOSTILE = """a b'c"d $(touch executed) `touch executed` 100%j %% #;*é"""


@pytest.fixture
def hostile(tmp_path):
    """A workdir and a source whose names would do harm in a shell. Nothing may execute them."""
    yield tmp_path / HOSTILE / HOSTILE, write_folder(tmp_path / HOSTILE / f"data {HOSTILE}")
    assert not list(tmp_path.rglob("executed"))
