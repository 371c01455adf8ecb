"""Drives `stopping.py` for an agent that systemd runs. The unit runs this module before it sends SIGTERM.

That is so whoever stops the unit: the helper, an administrator, or the server's own shutdown, in which the agent goes
before its replica and the mesh.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from contextlib import suppress

from swarmctl.fleet.supervisor.confined import INFO, WARNING, invocation
from swarmctl.fleet.supervisor.process_spec import ProcessSpec
from swarmctl.fleet.supervisor.stopping import OUTLIVED, PATIENCE, AgentDrain, Notice, environments, wait_for_answer

_LOOK_EVERY = 0.05
_DIES_WITHIN = 2.0


def drain(spec_path: str, seconds: float) -> None:
    """systemd also runs it after an exit with status 0, and then names no process."""
    if not (pid := os.environ.get("MAINPID")):
        return
    _extend_timeout(seconds)
    draining = AgentDrain(_spec_in(spec_path), seconds)
    while not draining.is_over() and os.path.exists(f"/proc/{pid}"):
        while draining.lines:
            print(f"<{INFO}>{draining.lines.pop(0)}", flush=True)
        wait_for_answer(draining.notice, _LOOK_EVERY)


def give_back(spec_path: str, grace: float, crash: str | None) -> None:
    """systemd goes on as soon as the main process has ended, which may be a shell whose program is still finishing."""
    _extend_timeout(grace + _DIES_WITHIN)
    spec, kill_at = _spec_in(spec_path), time.monotonic() + grace
    while (others := _others_in_unit()) and time.monotonic() < kill_at + _DIES_WITHIN:
        for pid in others if time.monotonic() >= kill_at else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_LOOK_EVERY)
    if others or spec.token.encode() in environments():
        print(f"<{WARNING}>{OUTLIVED}")
        return
    notice = Notice(spec, "crashed", crash) if crash else Notice(spec, "stopped")
    while not notice.is_over():
        wait_for_answer(notice, 1.0)


def _spec_in(path: str) -> ProcessSpec:
    with open(path, "rb") as file:
        return ProcessSpec.from_json(file.read()).invoked(invocation())


def _others_in_unit() -> list[int]:
    with open("/proc/self/cgroup") as file:
        group = file.read().partition("0::")[2].strip()
    with open(f"/sys/fs/cgroup{group}/cgroup.procs") as file:
        return [pid for pid in map(int, file) if pid != os.getpid()]


def _extend_timeout(seconds: float) -> None:
    """The unit's own is the agent's grace, and applies to each hook too."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        request = f"EXTEND_TIMEOUT_USEC={(seconds + 2 * PATIENCE) * 1e6:.0f}"
        manager.sendto(request.encode(), os.environ["NOTIFY_SOCKET"].replace("@", "\0", 1))


if __name__ == "__main__":
    drain(sys.argv[1], float(sys.argv[2]))
