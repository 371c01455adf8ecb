"""The logs of replicas and agents, read from systemd's journal."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import datetime, timezone
from typing import Any

from swarmctl.fleet.machine.calls import CallFailed, output_of
from swarmctl.fleet.machine.machine import LogEntry
from swarmctl.fleet.remote.helper.layout import Layout, replica_of
from swarmctl.fleet.remote.helper.system import last_lines
from swarmctl.fleet.supervisor.confined import LEVELS

_JOURNALCTL = ("journalctl", "--quiet", "--all", "--output=json", "--output-fields=MESSAGE,PRIORITY,_SYSTEMD_UNIT")
_TIME = "__REALTIME_TIMESTAMP"
"""In microseconds."""
_Fields = dict[str, Any]


def replica_logs(layout: Layout, names: Sequence[str], lines: int, follow: bool) -> Iterator[list[LogEntry]]:
    return _logs([layout.replica_unit(name) for name in names], lines, follow, lambda each: _text(each.get("MESSAGE")))


def agent_logs(layout: Layout, names: Sequence[str], lines: int, follow: bool) -> Iterator[list[LogEntry]]:
    return _logs([layout.agent_unit(name) for name in names], lines, follow, _stamped)


def _stamped(fields: _Fields) -> str:
    """With the time and the level in front, where a replica writes its own."""
    stamp = datetime.fromtimestamp(int(fields[_TIME]) / 1e6, timezone.utc).isoformat(timespec="milliseconds")
    priority = _text(fields.get("PRIORITY"))
    level = LEVELS.get(int(priority), "OUT") if priority.isdecimal() else "OUT"
    return f"{stamp.replace('+00:00', 'Z')} {level} {_text(fields.get('MESSAGE'))}"


def _logs(units: Sequence[str], lines: int, follow: bool, line: Callable[[_Fields], str]) -> Iterator[list[LogEntry]]:
    # One instant divides the past from what is followed, so that no line is missed or repeated.
    now = time.time()
    matches = [f"_SYSTEMD_UNIT={unit}" for unit in units]
    queries = [[f"--lines={lines}", match] for match in matches if lines]
    if follow and matches:
        queries.append(["--follow", "--no-tail", f"--since=@{now:.6f}", *matches])
    for query in queries:
        with open(os.memfd_create("stderr"), "w+b") as complaints:
            process = subprocess.Popen(
                [*_JOURNALCTL, *query],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=complaints,
                start_new_session=True,
            )
            with closing(output_of(process)) as output:
                rest = b""
                for chunk in output:
                    *whole, rest = (rest + chunk).split(b"\n")
                    entries = (json.loads(text.decode(errors="replace")) for text in whole)
                    yield [
                        LogEntry(replica_of(fields["_SYSTEMD_UNIT"]), line(fields))
                        for fields in entries
                        if "--follow" in query or int(fields[_TIME]) < round(now * 1e6)
                    ]
            if process.returncode:
                complaints.seek(0)
                said = last_lines(complaints.read().decode(errors="replace"))
                raise CallFailed(said or f"journalctl exited with {process.returncode}.")


def _text(field: str | list[Any] | None) -> str:
    """The journal gives what is not plain text as a list of bytes, and a field that came twice as a list of both."""
    if isinstance(field, list) and all(isinstance(each, int) for each in field):
        return bytes(field).decode(errors="replace")
    return str(field or "")
