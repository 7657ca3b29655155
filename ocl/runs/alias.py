"""Plain temporary paths for libraries that cannot be trusted with a workdir's own path.

TensorStore takes a backslash in a path for a separator, and needs UTF-8. Orbax takes brackets for a pattern. JAX makes
a missing folder again, even if its run has been moved, but it cannot do that through a link.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def plain_folder() -> Iterator[Path]:
    """Yields an empty temporary folder. It is in /tmp if $TMPDIR has unusual characters, as in a PBS array job."""
    is_plain = re.fullmatch(r"[\w/.+-]+", tempfile.gettempdir(), re.ASCII)
    with tempfile.TemporaryDirectory(prefix="ocl-", dir=None if is_plain else "/tmp") as folder:
        yield Path(folder)


@contextlib.contextmanager
def alias_of(path: Path) -> Iterator[Path]:
    """Yields a temporary link to a folder."""
    with plain_folder() as folder:
        (alias := folder / "alias").symlink_to(path.absolute())
        yield alias
