"""The life of one local agent: start it once its replica listens, restart it with backoff, stop it with grace."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from swarmctl.fleet.supervisor.agent_log import append_lines
from swarmctl.fleet.supervisor.backoff import CRASH_LOOP, STEADY_SECONDS, delay_after
from swarmctl.fleet.supervisor.folders import ServerFolders
from swarmctl.fleet.supervisor.launch import AgentLaunch
from swarmctl.fleet.supervisor.process_spec import MaskedLines, link_build
from swarmctl.replica.server_files import AgentReport

_PR_SET_PDEATHSIG = 1


class AgentProcess:
    """One agent under one fingerprint. It leads a process group, so that its children share its fate."""

    def __init__(self, folders: ServerFolders, launch: AgentLaunch) -> None:
        self.launch = launch
        self._folders = folders
        self._child: subprocess.Popen[bytes] | None = None
        self._lines = MaskedLines(launch.spec)
        self._changed_at, self._since = time.monotonic(), time.time()
        self._start_at = 0.0
        self._kill_at: float | None = None
        self._crashes = self._streak = 0
        self._last_exit: str | None = None
        self._proven = self._finished = self._dismissed = False

    @property
    def gone(self) -> bool:
        return self._dismissed and self._child is None

    @property
    def output(self) -> int | None:
        """The descriptor to wait on before `copy_output`."""
        stdout = self._child.stdout if self._child else None
        return stdout.fileno() if stdout and not stdout.closed else None

    def _paths(self) -> dict[str, str]:
        paths, binding = {"SWARMCTL_CONFIG": str(self._folders.config)}, self.launch.binding
        return paths | {"SWARMCTL_SOCKET": str(self._folders.socket(binding.replica))} if binding else paths

    def report(self) -> AgentReport:
        if self._dismissed or self._finished:
            state = "stopping" if self._dismissed else "finished"
        elif self._streak >= CRASH_LOOP:
            state = "crash-loop"
        elif self._child:
            state = "running"
        else:
            state = "restarting" if time.monotonic() < self._start_at else "waiting"
        pid = self._child.pid if self._child else None
        fingerprint, build = self.launch.fingerprint, self.launch.group.source
        return AgentReport(fingerprint, state, pid, self._since, self._crashes, self._last_exit, self._proven, build)

    def dismiss(self) -> None:
        if self._child and not self._dismissed:
            self._log("INFO", f"stopping: SIGTERM, and {self.launch.group.grace:g} s to finish")
            self._kill_at = time.monotonic() + self.launch.group.grace
            _signal_group(self._child.pid, signal.SIGTERM)
        self._dismissed = True

    def advance(self) -> None:
        now, child = time.monotonic(), self._child
        if child is None:
            if (
                not self._dismissed
                and not self._finished
                and now >= self._start_at
                and self.launch.spec.replica_listens()
            ):
                self._start()
        elif self._kill_at is not None:
            # A shell dies of SIGTERM at once, while the program that it started is still finishing.
            if child.poll() is not None and not _signal_group(child.pid, 0):
                self._reap(child)
                self._log("INFO", "stopped")
            elif now >= self._kill_at:
                self._reap(child)
                self._log("WARNING", "killed, because its grace period ran out")
        elif (status := child.poll()) is not None:
            self._reap(child)
            if status == 0:
                self._finished = self._proven = True
                self._log("INFO", "finished")
            else:
                self._crash(f"exit status {status}" if status > 0 else f"killed by signal {-status}")
        else:
            self._proven |= now - self._changed_at >= self.launch.group.probation
            if now - self._changed_at >= STEADY_SECONDS:
                self._streak = 0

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
        self._changed_at, self._since = time.monotonic(), time.time()
        command, folder = self.launch.group.command, str(self._folders.working_folder(self.launch.name))
        try:
            link_build(str(self._folders.builds / self.launch.group.build), folder)
            self._child = subprocess.Popen(
                command,
                cwd=folder,
                env=self.launch.spec.environment(folder) | self._paths(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )
        except OSError as error:
            self._crash(f"can't start {error.filename or command[0]}: {error.strerror}")
            return
        if self.output is not None:
            os.set_blocking(self.output, False)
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
        self._child, self._since = None, time.time()

    def _crash(self, cause: str) -> None:
        self._crashes += 1
        self._streak += 1
        self._last_exit = cause
        delay = delay_after(self._streak)
        self._start_at = time.monotonic() + delay
        self._log("ERROR", f"{cause}; starting again in {delay:.1f} s")

    def _log_output(self, chunk: bytes) -> None:
        if lines := self._lines.feed(chunk):
            append_lines(self._folders.agent_log(self.launch.name), "OUT", lines)

    def _log(self, level: str, text: str) -> None:
        append_lines(self._folders.agent_log(self.launch.name), level, [text])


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
