"""Files that are whole at every moment, whoever is killed and whoever is reading."""

import errno
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ocl.errors import InputError


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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


def read_rows(path: Path) -> list[Any]:
    """The rows of a JSON Lines file, without a last line that its writer did not finish."""
    try:
        *lines, _unfinished = _read(path).split(b"\n")
        return [json.loads(line) for line in lines if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise InputError(f"{path} has a line that is not valid JSON: {error}.") from error
