"""How an agent has fared under its present launch. Root keeps it, so the agent has no say in it.

Its unit writes the `pid` file when the program starts, and runs this module when it has ended.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from swarmctl.fleet.supervisor.backoff import CRASH_LOOP, STEADY_SECONDS, delay_after
from swarmctl.fleet.supervisor.confined import ERROR, INFO, WARNING
from swarmctl.fleet.supervisor.folders import replace_file
from swarmctl.fleet.supervisor.process_spec import ProcessSpec
from swarmctl.model.frozen import frozen
from swarmctl.model.records import decode_as
from swarmctl.replica.server_files import AgentReport


@frozen
class Past:
    state: str = "waiting"
    """What it is while no program runs."""
    since: float = 0.0
    crashes: int = 0
    streak: int = 0
    last_exit: str | None = None
    longest_run: float = 0.0
    not_before: float = 0.0
    """Of the next start, by the monotonic clock."""


class AgentHistory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def report(self, spec: ProcessSpec) -> AgentReport:
        # In this order, and written in the other, so that a crash is never missed between the two.
        pid, started = self._running()
        past = self._past()
        pid = pid if started > past.since and os.path.exists(f"/proc/{pid}") else None
        run = time.time() - started if pid else 0.0
        if past.streak >= CRASH_LOOP and run < STEADY_SECONDS:
            state = "crash-loop"
        elif pid:
            state = "stopping" if (self._folder / "stopping").exists() else "running"
        else:
            state = "waiting" if past.state == "restarting" and time.monotonic() > past.not_before + 5 else past.state
        proven = past.state == "finished" or max(run, past.longest_run) >= spec.probation
        since = started if pid else past.since
        return AgentReport(spec.fingerprint, state, pid, since, past.crashes, past.last_exit, proven, spec.source)

    def blame(self, cause: str) -> None:
        """Say why the agent is about to be killed."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            replace_file(self._folder / "cause", cause, durable=False)

    def blamed_for(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self._folder / "cause").read_text()
        return None

    def record_end(self, result: str, code: str, status: str, was_stopped: bool) -> tuple[int, str]:
        """Takes what systemd tells ExecStopPost. Returns a line for the log, with its priority."""
        pid, started = self._running()
        past, run = self._past(), time.time() - started if pid else 0.0
        past = replace(past, since=time.time(), longest_run=max(past.longest_run, run))
        if was_stopped:
            past = replace(past, state="stopped", streak=0, not_before=0.0)
            line = (WARNING, "killed, because its grace period ran out") if result == "timeout" else (INFO, "stopped")
        elif (code, status) == ("exited", "0"):
            past, line = replace(past, state="finished", streak=0, not_before=0.0), (INFO, "finished")
        else:
            cause, streak = self._cause(result, code, status), 1 + (past.streak if run < STEADY_SECONDS else 0)
            delay = delay_after(streak)
            past = replace(past, state="restarting", crashes=past.crashes + 1, streak=streak, last_exit=cause)
            past = replace(past, not_before=time.monotonic() + delay)
            line = ERROR, f"{cause}; starting again in {delay:.1f} s"
        self._folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._folder / "past", json.dumps(asdict(past)), durable=False)
        replace_file(self._folder / "environment", f"SWARMCTL_NOT_BEFORE={past.not_before}\n", durable=False)
        for name in ("pid", "cause"):
            (self._folder / name).unlink(missing_ok=True)
        return line

    def _cause(self, result: str, code: str, status: str) -> str:
        if cause := self.blamed_for():
            return cause
        if result == "oom-kill":
            return "out of memory"
        if code in ("killed", "dumped"):
            return f"killed by signal {int(getattr(signal, f'SIG{status}', 0)) or status}"
        return f"exit status {status}" if code else f"systemd can't start it ({result})"

    def _running(self) -> tuple[int | None, float]:
        try:
            with (self._folder / "pid").open() as file:
                return int(file.read()), os.fstat(file.fileno()).st_mtime
        except (OSError, ValueError):
            return None, 0.0

    def _past(self) -> Past:
        try:
            return decode_as(Past, json.loads((self._folder / "past").read_text()))
        except (OSError, ValueError):
            return Past()


def _is_being_stopped(unit: str) -> bool:
    """By its exit alone, an agent that was told to stop looks like one that somebody sent a SIGTERM."""
    jobs = subprocess.run(["systemctl", "list-jobs", "--no-legend", unit], capture_output=True, text=True).stdout
    return not {"stop", "restart"}.isdisjoint(jobs.split())


if __name__ == "__main__":
    ending = [os.environ.get(name, "") for name in ("SERVICE_RESULT", "EXIT_CODE", "EXIT_STATUS")]
    ended = AgentHistory(Path(sys.argv[1])).record_end(ending[0], ending[1], ending[2], _is_being_stopped(sys.argv[2]))
    print("<{}>{}".format(*ended))
