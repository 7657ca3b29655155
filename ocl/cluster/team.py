"""A connection from every process of a job to rank 0, for agreeing at start-up and for naming faults.

JAX's own channel cannot say which rank is missing, slow or dead. These connections are made first, on the
coordinator's port, which is then free for JAX: so a job needs one open port.
"""

import contextlib
import json
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from ocl.cluster.member import Member
from ocl.errors import InputError, OclError, from_status

_LONGEST_MESSAGE = 1 << 24
_LATECOMER_SECONDS = 10.0
_PARTING_SECONDS = 3.0


class Link:
    """JSON messages, a line each, to and from one other process."""

    def __init__(self, connection: socket.socket) -> None:
        self.name = ""
        self.host = ""
        self.heard = 0  # messages so far
        self.beat: dict[str, Any] = {}
        self.values: queue.Queue[Any] = queue.Queue()
        self.has_left = threading.Event()  # with a goodbye
        self.is_over = threading.Event()  # in a failure: nothing more will come
        self.connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, **message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reading side reports a broken link
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any] | None:
        """None if the link has closed, or the other side does not speak this protocol."""
        try:
            message = json.loads(self._lines.readline(_LONGEST_MESSAGE))
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) else None

    def close(self) -> None:
        self._lines.close()
        self.connection.close()


class Team:
    def __init__(self, member: Member, on_failure: Callable[[OclError], None]) -> None:
        self.member = member
        self.name = f"rank {member.rank} ({socket.gethostname()})"
        self.links: dict[int, Link] = {}
        self.assembled = threading.Event()
        self.on_note: Callable[..., None] = lambda *parts: None  # called on rank 0, with what a rank sent as `note`
        self._on_failure = on_failure
        self._failed = threading.Lock()
        self._verdict: dict[str, Any] | None = None

    def start(self) -> None:
        """Begins to gather the processes, in the background."""
        member = self.member
        if member.size == 1:
            self.assembled.set()
        elif member.leads:
            host = member.listen_host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                server = socket.create_server(
                    (host, member.port), family=family, dualstack_ipv6=host == "::", backlog=1024
                )
            except OSError as error:
                raise OclError(f"Rank 0 cannot listen on port {member.port}: {error.strerror}.") from error
            threading.Thread(target=self._admit, args=(server,), name="admit", daemon=True).start()
        else:
            threading.Thread(target=self._call, name="call", daemon=True).start()

    def hosts(self) -> list[str]:
        """Each rank's host, as rank 0 knows them."""
        return [socket.gethostname(), *(self.links[rank].host for rank in sorted(self.links))]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing on the others."""
        self.assembled.wait()
        if self.member.leads:
            return [value, *(self.links[rank].values.get() for rank in sorted(self.links))]
        self.links[0].send(value=value)
        return []

    def share(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        self.assembled.wait()
        if not self.member.leads:
            return self.links[0].values.get()
        self.send(value=value)
        return value

    def send(self, **message: Any) -> None:
        for link in list(self.links.values()):
            link.send(**message)

    def announce(self, error: OclError, wait_for_latecomers: bool) -> None:
        """Tells the others why the job is over. Rank 0 passes on what it was told."""
        self._verdict = {"status": error.status, "failure": str(error)}
        self.send(**self._verdict)
        if wait_for_latecomers:
            self.assembled.wait(_LATECOMER_SECONDS)
        # Rank 0 leaves last: JAX aborts a process whose coordinator is gone, and the status would be lost.
        deadline = time.monotonic() + _PARTING_SECONDS
        for link in list(self.links.values()):
            link.is_over.wait(max(deadline - time.monotonic(), 0))

    def leave(self) -> None:
        """Says goodbye, after which a closed link is no fault."""
        self.send(goodbye=True)
        for link in self.links.values():
            link.has_left.wait()

    def _admit(self, server: socket.socket) -> None:
        with server:
            while len(self.links) < self.member.size - 1:
                link = Link(server.accept()[0])
                link.connection.settimeout(5)
                hello = link.receive()
                if not hello or hello.get("ocl") != self.member.job:  # a port scan, or another job's process
                    link.close()
                    continue
                link.send(**self._hello())
                if problem := self._misfit(hello):
                    link.send(status=problem.status, failure=str(problem))
                    self._fail(problem)
                else:
                    self._adopt(link, hello)
        self.assembled.set()

    def _misfit(self, hello: dict[str, Any]) -> InputError | None:
        if hello["size"] != self.member.size:
            return InputError(f"Rank {hello['rank']} expects {hello['size']} processes, and rank 0 {self.member.size}.")
        return InputError(f"Two processes both claim rank {hello['rank']}.") if hello["rank"] in self.links else None

    def _call(self) -> None:
        while not self.links:
            with contextlib.suppress(OSError):
                link = Link(socket.create_connection((self.member.host, self.member.port), timeout=10))
                link.send(**self._hello())
                hello = link.receive()
                # On loopback, a call to a port where nothing listens can be connected to itself.
                if hello and hello.get("ocl") == self.member.job and hello["rank"] == 0:
                    self._adopt(link, hello)
                    break
                link.close()
            time.sleep(0.2)
        self.assembled.set()

    def _hello(self) -> dict[str, Any]:
        return {
            "ocl": self.member.job,
            "rank": self.member.rank,
            "size": self.member.size,
            "host": socket.gethostname(),
        }

    def _adopt(self, link: Link, hello: dict[str, Any]) -> None:
        link.connection.settimeout(None)
        link.host, link.name = hello["host"], f"rank {hello['rank']} ({hello['host']})"
        self.links[hello["rank"]] = link
        if self._verdict:
            link.send(**self._verdict)
        threading.Thread(target=self._listen, args=(link,), name=link.name, daemon=True).start()

    def _listen(self, link: Link) -> None:
        while message := link.receive():
            link.heard += 1
            if "value" in message:
                link.values.put(message["value"])
            elif "beat" in message:
                link.beat = message["beat"]
            elif "note" in message:
                self.on_note(*message["note"])
            elif "failure" in message:
                if not self.member.leads:
                    link.is_over.set()
                self._fail(from_status(message["status"], message["failure"]))
            else:
                link.has_left.set()
                return
        link.is_over.set()
        self._fail(OclError(f"The process of {link.name} died without a word: it was killed, or it crashed."))

    def _fail(self, error: OclError) -> None:
        """Reports the first failure, on a thread of its own, so that the links are still read."""
        if self._failed.acquire(blocking=False):
            threading.Thread(target=self._on_failure, args=(error,), name="failure", daemon=True).start()
