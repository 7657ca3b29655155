"""Starts `python -m ocl` by forking a server that has already imported JAX, which saves seconds for each command.

A fork is a process of its own, with its own session, environment, streams and exit status. The server never
initialises a JAX back end, so a fork can still join a job of several processes.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import runpy
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

OCL = [sys.executable, "-P", "-m", "ocl"]
_PRELOADED = ("ocl.cli", "ocl.train.run", "ocl.train.trainer", "orbax.checkpoint", "tensorboard.summary")
# Python and the preloaded libraries read these variables once, so a fork would ignore a change to them.
_READ_AT_START = ("PYTHON", "JAX_", "XLA_", "HF_", "LD_", "LC_", "LANG", "TMPDIR", "OMP_", "OPENBLAS_")
_ENVIRONMENT = dict(os.environ)
_ASKING = threading.Lock()


def start_process(command, *, stdout, stderr, env, cwd=None):
    """Starts a command in a new session: as a fork if that behaves the same, and otherwise as `Popen` does."""
    command = [*map(str, command)]
    changed = {name for name, _ in env.items() ^ _ENVIRONMENT.items()}
    if command[: len(OCL)] == OCL and not any(name.startswith(_READ_AT_START) for name in changed):
        return Fork(command, stdout, stderr, env, cwd)
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, cwd=cwd, start_new_session=True
    )


class Fork:
    """A forked `python -m ocl`, with the methods of `Popen` that the tests use."""

    def __init__(self, command, stdout, stderr, env, cwd):
        self.args, self.returncode = command, None
        self.pid = _ask((command[len(OCL) :], dict(env), os.path.realpath(cwd or ".")), stdout, stderr)

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _ask(request, *files):
    with _ASKING:
        link = _server()
        link.send(request)
        for file in files:
            send_handle(link, file.fileno(), None)
        return link.recv()


@functools.cache
def _server():
    link, theirs = Pipe()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=_ENVIRONMENT,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    atexit.register(lambda: (link.close(), server.wait()))
    return link


def _serve(link):
    """Forks for each command, and gives the exit status for each process id. It returns only in a fork."""
    before = dict(os.environ)
    for name in _PRELOADED:
        importlib.import_module(name)
    set_by_imports = dict(os.environ.items() - before.items())
    gc.freeze()  # A collection in a fork would copy every page that holds one of these objects.
    with contextlib.suppress(EOFError), link:
        while True:
            request = link.recv()
            if isinstance(request, int):
                has_ended, status = os.waitpid(request, os.WNOHANG)
                link.send(os.waitstatus_to_exitcode(status) if has_ended else None)
                continue
            streams = recv_handle(link), recv_handle(link)
            if os.fork() == 0:
                arguments, env, cwd = request
                os.setsid()
                link.send(os.getpid())  # Only now can a signal to the process group reach this fork.
                for number, stream in enumerate(streams, 1):
                    os.dup2(stream, number)
                    os.close(stream)
                os.chdir(cwd)
                os.environ.clear()
                os.environ.update(set_by_imports | env)
                sys.argv[1:] = arguments
                return
            for stream in streams:
                os.close(stream)
    sys.exit()


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
    runpy.run_module("ocl", run_name="__main__", alter_sys=True)
