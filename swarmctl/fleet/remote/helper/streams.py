"""Sockets and programs that the operator reads from, a call at a time. Nothing is read ahead, so nothing piles up."""

import contextlib
import itertools
import os
import pwd
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from swarmctl.fleet.remote.helper.layout import RUN_MODULE, Layout
from swarmctl.fleet.remote.helper.system import PATH, CallFailed
from swarmctl.fleet.supervisor.folders import MODULE, link_supervisor

CHUNK_BYTES = 1 << 20
COMPLAINT_BYTES = 4000
DIAL_SECONDS = 5
GRACE_SECONDS = 3


class _Account(NamedTuple):
    """In the words of Popen."""

    cwd: Path
    env: dict[str, str]
    user: int
    group: int
    extra_groups: list[int]


class _Program:
    """Has as much of a socket's face as `receive` and `close` need."""

    def __init__(self, command: Sequence[str], stdin: bytes = b"", account: _Account | None = None) -> None:
        self._complaints = open(os.memfd_create("stderr"), "w+b")  # noqa: SIM115
        with open(os.memfd_create("stdin"), "w+b") as source:
            source.write(stdin)
            source.seek(0)
            self._process = subprocess.Popen(
                command,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
                start_new_session=True,
                **(account._asdict() if account else {}),
            )

    def recv(self, size: int) -> bytes:
        assert self._process.stdout
        chunk = os.read(self._process.stdout.fileno(), size)
        if not chunk and (status := self._process.wait()):
            self._complaints.seek(max(0, self._complaints.seek(0, os.SEEK_END) - COMPLAINT_BYTES))
            raise CallFailed(self._complaints.read().decode(errors="replace").strip() or f"It exited with {status}.")
        return chunk

    def shutdown(self, how: int) -> None:
        for request in (signal.SIGTERM, signal.SIGKILL):
            if self._process.poll() is None:
                os.killpg(self._process.pid, request)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(GRACE_SECONDS)
        self._complaints.close()


_open: dict[int, socket.socket | _Program] = {}
_numbers = itertools.count(1)
_ended = False


def dial(host: str, port: int) -> int:
    try:
        connection = socket.create_connection((host, port), DIAL_SECONDS)
    except OSError as error:
        raise CallFailed((error.strerror or "no answer in time").lower()) from None
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return _add(connection)


def listen(host: str, port: int) -> int:
    """For a trial of a link. The kernel completes each connection, and none is served."""
    return _add(socket.create_server((host, port)))


def run_program(command: Sequence[str]) -> int:
    return _add(_Program(command))


def run_command(layout: Layout, arguments: Sequence[str], stdin: bytes, as_root: bool) -> int:
    """One of the supervisor's."""
    if not layout.current.is_dir():
        raise CallFailed("The swarm's code is not installed. Run `swarmctl up`.")
    link_supervisor(layout.current)
    return run_module(layout, layout.current, MODULE, arguments, stdin, "root" if as_root else None)


def run_module(
    layout: Layout,
    release: Path,
    module: str,
    arguments: Sequence[str],
    stdin: bytes = b"",
    user_name: str | None = None,
) -> int:
    user = pwd.getpwnam(user_name or layout.user)
    env = {"PATH": PATH, "HOME": user.pw_dir, "USER": user.pw_name, "LANG": "C.UTF-8"}
    account = _Account(release, env, user.pw_uid, user.pw_gid, os.getgrouplist(user.pw_name, user.pw_gid))
    return _add(_Program([*RUN_MODULE, module, *layout.folders.arguments, *arguments], stdin, account))


def receive(stream: int) -> bytes:
    """Waits for something; empty at the end."""
    source = _open.get(stream)
    return source.recv(CHUNK_BYTES) if source else b""


def send(stream: int, data: bytes) -> None:
    if isinstance(connection := _open.get(stream), socket.socket):
        connection.sendall(data)


def close(stream: int) -> None:
    # Shutting down wakes a thread that waits in `receive`. The descriptor closes when that thread lets go of it.
    if source := _open.pop(stream, None):
        with contextlib.suppress(OSError):
            source.shutdown(socket.SHUT_RDWR)


def close_all() -> None:
    global _ended
    _ended = True
    for stream in list(_open):
        close(stream)


def _add(source: socket.socket | _Program) -> int:
    _open[number := next(_numbers)] = source
    if _ended:
        close(number)
    return number
