import contextlib
import os
import re
from pathlib import Path

import pytest


@pytest.fixture
def examples():
    """Returns the Python blocks of a page in docs/."""

    def read(page):
        text = (Path(__file__).parents[2] / "docs" / page).read_text()
        return re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)

    return read


@pytest.fixture
def hanging():
    """Within its block, a read of the given file never returns, as on a file server that has gone away."""

    @contextlib.contextmanager
    def hang(path):
        contents, pipe = path.read_bytes(), path.with_name("pipe")
        os.mkfifo(pipe)
        os.link(pipe, path.with_name("link"))
        path.with_name("link").replace(path)
        try:
            yield
        finally:
            path.unlink()
            path.write_bytes(contents)
            os.close(os.open(pipe, os.O_RDWR))  # This releases the threads that are stuck.
            pipe.unlink()

    return hang
