"""One local agent's processes: starts, signals and reaps them, and tells `lifecycle.py` what came of it."""

from __future__ import annotations

import ctypes
import math
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from swarmctl.fleet.supervisor.agent_log import append_lines
from swarmctl.fleet.supervisor.folders import ServerFolders
from swarmctl.fleet.supervisor.launch import AgentLaunch
from swarmctl.fleet.supervisor.lifecycle import ClockPair, Life, ProcessExit
from swarmctl.fleet.supervisor.process_spec import MaskedLines, link_build
from swarmctl.fleet.supervisor.stopping import OUTLIVED, AgentDrain, Notice
from swarmctl.model.swarm.invocations import INVOCATION_BYTES
from swarmctl.replica.server_files import AgentReport

_PR_SET_PDEATHSIG = 1
_DIES_WITHIN = 2.0


class AgentProcess:
    """One agent under one fingerprint. It leads a process group, so that its children share its fate."""

    def __init__(self, folders: ServerFolders, launch: AgentLaunch) -> None:
        self.launch = launch
        self._folders = folders
        self._child: subprocess.Popen[bytes] | None = None
        self._spec = launch.spec
        """As its latest process was given it."""
        self._lines = MaskedLines(launch.spec)
        self._drain: AgentDrain | None = None
        self._ended: tuple[int, str | None, float] | None = None
        """Until the replica is told: the process group, how it crashed, and by when all of it should be gone."""
        self._last_notice: Notice | None = None
        self._life = Life(since=time.time())
        self._started_at = self._kill_at = 0.0
        self._seen_running = 0.0
        """For how many seconds. Not up to when its end is noticed, or an early crash could pass its probation."""

    @property
    def gone(self) -> bool:
        return self._life.state in ("stopping", "stopped") and not (self._child or self._ended or self._last_notice)

    @property
    def notice(self) -> Notice | None:
        """What it waits for an answer to."""
        return self._drain.notice if self._drain else self._last_notice

    @property
    def output(self) -> int | None:
        """The descriptor to wait on before `copy_output`."""
        stdout = self._child.stdout if self._child else None
        return stdout.fileno() if stdout and not stdout.closed else None

    def _paths(self) -> dict[str, str]:
        paths, binding = {"SWARMCTL_CONFIG": str(self._folders.config)}, self.launch.binding
        return paths | {"SWARMCTL_SOCKET": str(self._folders.socket(binding.replica))} if binding else paths

    def report(self) -> AgentReport:
        return self._life.report(self.launch.spec, self._child.pid if self._child else None, self._seen_running)

    def dismiss(self) -> None:
        if self._child and self._life.state != "stopping":
            self._drain, self._kill_at = AgentDrain(self._spec, self.launch.group.drain), math.inf
        self._life = self._life.step("told to stop", _now())

    def advance(self) -> None:
        now, child = _now(), self._child
        if self._ended or self._last_notice:
            return
        if child is None:
            if now.monotonic >= self._life.not_before:
                self._life = self._life.step("backoff over", now)
            if self._life.state == "waiting" and self.launch.spec.replica_listens():
                self._start()
            return
        status, is_stopping = child.poll(), self._life.state == "stopping"
        if self._drain:
            self._go_on_draining(child.pid, self._drain, has_ended=status is not None)
        # In a stop, a shell dies of SIGTERM at once, while the program that it started is still finishing.
        if status is not None and not (is_stopping and _signal_group(child.pid, 0)):
            cause = f"exit status {status}" if status >= 0 else f"killed by signal {-status}"
            self._end(ProcessExit("failed" if status else "exited 0", self._seen_running, cause))
        elif is_stopping and now.monotonic >= self._kill_at:
            self._end(ProcessExit("grace ran out", self._seen_running))
        else:
            self._seen_running = now.monotonic - self._started_at

    def give_back(self, environments: Callable[[], bytes]) -> None:
        """Have its leases ended, once none of its processes is left. `environments` must be from after `advance`."""
        if self._ended:
            group, crash, deadline = self._ended
            if not _signal_group(group, 0) and self._spec.token.encode() not in environments():
                self._ended, self._last_notice = (
                    None,
                    Notice(self._spec, "crashed" if crash else "stopped", crash or ""),
                )
            elif time.monotonic() >= deadline:
                self._ended = None
                self._log("WARNING", OUTLIVED)
        if self._last_notice and self._last_notice.is_over():
            self._last_notice = None

    def _go_on_draining(self, group: int, drain: AgentDrain, has_ended: bool) -> None:
        is_over = has_ended or drain.is_over()
        while drain.lines:
            self._log("INFO", drain.lines.pop(0))
        if is_over:
            drain.close()
            self._log("INFO", f"stopping: SIGTERM, and {self.launch.group.grace:g} s to finish")
            self._drain, self._kill_at = None, time.monotonic() + self.launch.group.grace
            _signal_group(group, signal.SIGTERM)

    def copy_output(self) -> bool:
        """Log what has come. Returns whether there may be more."""
        if self._child is None or self._child.stdout is None or self.output is None:
            return False
        try:
            chunk = os.read(self.output, 65536)
        except BlockingIOError:
            return False
        self._log_output(chunk)
        if not chunk:
            self._child.stdout.close()
        return bool(chunk)

    def _start(self) -> None:
        command, folder = self.launch.group.command, str(self._folders.working_folder(self.launch.name))
        self._spec = self.launch.spec.invoked(os.urandom(INVOCATION_BYTES).hex())
        self._lines = MaskedLines(self._spec)
        try:
            link_build(str(self._folders.builds / self.launch.group.build), folder)
            self._child = subprocess.Popen(
                command,
                cwd=folder,
                env=self._spec.environment(folder) | self._paths(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )
        except OSError as error:
            self._end(ProcessExit("failed", 0.0, f"can't start {error.filename or command[0]}: {error.strerror}"))
            return
        if self.output is not None:
            os.set_blocking(self.output, False)
        self._life, self._started_at = self._life.step("started", _now()), time.monotonic()
        self._log("INFO", f"started, pid {self._child.pid}")

    def _reap(self, child: subprocess.Popen[bytes]) -> None:
        _signal_group(child.pid, signal.SIGKILL)
        # A process stuck in a GPU driver outlasts SIGKILL, and the other agents must not wait for it.
        with suppress(subprocess.TimeoutExpired):
            child.wait(1)
        for _ in range(16):
            if not self.copy_output():
                break
        self._log_output(b"")
        if child.stdout:
            child.stdout.close()
        self._child = None

    def _end(self, ending: ProcessExit) -> None:
        if child := self._child:
            self._reap(child)
        self._life, line = self._life.end(ending, _now(), random.random())
        if child:
            self._ended = child.pid, self._life.crash, time.monotonic() + _DIES_WITHIN
        self._seen_running = 0.0
        self._log(*line)

    def _log_output(self, chunk: bytes) -> None:
        if lines := self._lines.feed(chunk):
            append_lines(self._folders.agent_log(self.launch.name), "OUT", lines)

    def _log(self, level: str, text: str) -> None:
        append_lines(self._folders.agent_log(self.launch.name), level, [text])


def _now() -> ClockPair:
    return ClockPair(time.time(), time.monotonic())


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _end_with_parent() -> None:
    """A supervisor that is killed outright must not leave agents running that nobody knows of."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
