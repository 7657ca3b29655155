import multiprocessing

import pytest

from ocl.data.packing import parallel, worker


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """A small set is checked or packed before a worker has started, so starting one would only waste time."""
    monkeypatch.setattr(parallel, "usable_cores", lambda: 1)


@pytest.fixture
def forked_workers(monkeypatch):
    """The packer's workers are forked from a server that has done their imports, for tests of what they do next."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.data.test_workers", "tensorflow_datasets.proto.tf_example_pb2"])
    monkeypatch.setattr(worker, "SPAWN", context)
    monkeypatch.setattr(parallel, "SPAWN", context)
