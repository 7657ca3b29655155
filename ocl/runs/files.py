"""Files that are whole at every moment, whoever is killed and whoever is reading."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ocl.errors import InputError


def check_can_write(out: Path) -> None:
    """For a file that is written after long work. Its folder need not exist yet."""
    folder = next(filter(Path.exists, out.absolute().parents))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write in {out.parent}: {folder} is not a folder that you may write to.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is complete."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def _read(path: Path) -> bytes:
    """On NFS, a file that another host replaces in the middle of a read is stale, and must be opened again."""
    for _ in range(4):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return path.read_bytes()


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> Any:
    """A JSON file's value, or None if there is no such file."""
    try:
        return json.loads(_read(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def append_row(path: Path, row: Any) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def read_rows(path: Path) -> list[Any]:
    """The rows of a JSON Lines file, without a last line that its writer did not finish."""
    try:
        *lines, _unfinished = _read(path).split(b"\n")
        return [json.loads(line) for line in lines if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise InputError(f"{path} has a line that is not valid JSON: {error}.") from error
