"""The frozen files are published, so they say nothing of the machine that wrote them."""

import re
import zipfile

import numpy as np
import pytest

from tests.release.uses import HOST, RELEASES, ROOT
from tests.support.commands import attempts

MACHINE_PATH = re.compile(
    rb"(?<![\w.-])/(?:tmp|var|home|root|work|usr|opt|mnt|srv|scratch|private|Users)/|site-packages|\.venv"
)


def contents(path):
    """A file's bytes, and whatever is compressed inside it."""
    import tensorstore
    from array_record.python.array_record_module import ArrayRecordReader

    yield path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                yield archive.read(name).replace(b"\0", b"")  # NumPy stores four bytes for each letter.
    elif ".array_record" in path.name:
        yield from ArrayRecordReader(str(path)).read_all()
    elif path.name == "manifest.ocdbt" and path.parent.name == "state":
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{path.parent}"}).result()
        for key in store.list().result():
            yield key + b" " + store.read(key).result().value


def leaks(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return [path.name for path in files if any(MACHINE_PATH.search(data) for data in contents(path))]


def test_a_release_is_frozen():
    assert "format1" in [path.name for path in RELEASES]


def test_no_file_holds_a_machines_path(release):
    assert leaks(release) == []


def test_no_ledger_or_file_name_holds_a_machines_name(release):
    ledgers = list(release.rglob("ledger.jsonl"))
    assert {host for path in ledgers for row in attempts(path.parent) for host in row["hosts"]} == {HOST}
    assert {path.suffix for path in release.rglob("events.out.tfevents.*")} <= {".ocl", f".{HOST}"}


@pytest.mark.parametrize(("text", "found"), [("/home/me/images", ["index.npz"]), (f"{ROOT}/images", [])])
def test_a_path_is_found_inside_a_compressed_file(tmp_path, text, found):
    np.savez_compressed(tmp_path / "index.npz", source=text)
    assert leaks(tmp_path) == found
