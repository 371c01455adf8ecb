"""What a supervisor tells an agent's replica: before a stop, to drain it; and once it is gone, to end its leases.

Neither blocks, so that one thread can stop fifty agents at once, and neither waits long for a replica that is away or
has no majority. Every stop of every agent loads this, so it speaks HTTP itself: `http.client` would double the cost.
"""

from __future__ import annotations

import json
import os
import select
import socket
import sys
import time
from contextlib import suppress

from swarmctl.fleet.supervisor.process_spec import ProcessSpec
from swarmctl.model.swarm.invocations import HTTP_PATH, Stage

PATIENCE = 8.0
"""For one answer. A replica finds within about 3 s that it has no majority."""
_ASK_EVERY = 0.2
_LONGEST_OUTAGE = 5.0
"""A drain rides out a failover or a replica's restart. With no majority for longer, no task can be finished anyway."""


class Notice:
    """One request, under way."""

    def __init__(self, spec: ProcessSpec, stage: Stage, cause: str = "") -> None:
        body = json.dumps({"stage": stage, "cause": cause})
        head = f"Host: {spec.host}\r\nAuthorization: Bearer {spec.token}\r\nContent-Length: {len(body)}"
        self._deadline, self._reply = time.monotonic() + PATIENCE, b""
        self.tasks: int | None = None
        """The replica's answer. None if it gave none, or refused."""
        self.timed_out = False
        self.socket: socket.socket | None = socket.socket()
        try:
            self.socket.settimeout(0.5)  # it is on this machine, so the kernel accepts or refuses at once
            self.socket.connect((spec.host, spec.port))
            self.socket.sendall(f"POST {HTTP_PATH} HTTP/1.1\r\n{head}\r\nConnection: close\r\n\r\n{body}".encode())
            self.socket.setblocking(False)
        except OSError:
            self.close()

    def is_over(self) -> bool:
        while self.socket:
            try:
                chunk = self.socket.recv(4096)
            except BlockingIOError:
                if time.monotonic() < self._deadline:
                    return False
                chunk, self.timed_out = b"", True
            except OSError:
                chunk = b""
            self._reply += chunk
            if not chunk:
                self.close()
                with suppress(ValueError, KeyError, TypeError):
                    self.tasks = int(json.loads(self._reply.partition(b"\r\n\r\n")[2])["tasks"])
        return True

    def close(self) -> None:
        if self.socket:
            self.socket.close()
        self.socket = None


class AgentDrain:
    """Has an agent handed no more tasks, and waits for those that it holds. It may be signalled once this is over."""

    def __init__(self, spec: ProcessSpec, seconds: float) -> None:
        self._spec, self._seconds = spec, seconds
        self._deadline = time.monotonic() + seconds
        self._ask_at = self._gives_up_at = 0.0
        self._is_last = False
        self._held = 0
        self.notice: Notice | None = None
        self.lines: list[str] = []
        """For the agent's log. Its driver takes them out."""

    def is_over(self) -> bool:
        now = time.monotonic()
        if self._is_last:
            return self.notice is None or self.notice.is_over()
        if self.notice and self.notice.is_over():
            notice, self.notice, self._ask_at = self.notice, None, now + _ASK_EVERY
            if notice.tasks:
                self._note_held(notice.tasks, now)
            elif notice.tasks == 0 or notice.timed_out:
                self._is_last = True
                return True
            elif now >= self._gives_up_at:
                self._deadline = now
        if now >= self._deadline:
            self.close()
            self.notice, self._is_last = Notice(self._spec, "stopping"), True
            self.lines += [f"the drain is over, with {_tasks(self._held)} to give back"] * bool(self._held)
        elif self.notice is None and now >= self._ask_at:
            self.notice = Notice(self._spec, "draining")
        return False

    def close(self) -> None:
        if self.notice:
            self.notice.close()

    def _note_held(self, tasks: int, now: float) -> None:
        if not self._held:
            self.lines.append(f"draining: it holds {_tasks(tasks)}, and has up to {self._seconds:g} s")
        self._held, self._gives_up_at = tasks, now + _LONGEST_OUTAGE


def wait_for_answer(notice: Notice | None, seconds: float) -> None:
    select.select([notice.socket] if notice and notice.socket else [], [], [], seconds)


def environments() -> bytes:
    """Those of all the processes that we may look at. One that has left its agent, or runs in a container that the
    agent started, is known by the token in there. It may believe that it holds a lease, which must then run out."""
    if sys.platform != "linux":
        import subprocess

        return subprocess.run(["ps", "-axEww"], capture_output=True).stdout
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
            found.append(file.read())
    return b"".join(found)


OUTLIVED = "a process that it started lives on, so its tasks and leases come back only at their ttl"


def _tasks(count: int) -> str:
    return f"{count} task{'s' * (count != 1)}"
