"""The files that `fleet/` writes on a server, and that a replica reads for its metrics.

Their names and forms are defined here, below both, so that neither side can change one without the other. The
supervisor and the operator's helper import this too, so it needs only the standard library.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import decode_as

UNFINISHED_FILE = "unfinished"
"""There while a change is under way. Left behind, it means that replicas may lag their files, or still be draining."""
LAUNCH_FILE = "launch.json"
"""Which agents the server is to run, and how. Both of these are in the configuration folder."""
AGENTS_KEY = "seats"
"""The field of the launch file that has an entry for each agent."""
REPORT_FILE = "agents.json"
"""A `SupervisorReport`, in the runtime folder."""


@frozen
class AgentReport:
    fingerprint: str
    state: str
    """waiting (for its replica), running, stopping, stopped, restarting, crash-loop or finished."""
    pid: int | None
    since: float
    """When its process last started or ended."""
    restarts: int
    """Crashes under this fingerprint."""
    last_exit: str | None
    proven: bool
    """It has outlived its probation, or finished."""
    build: str = ""
    """The hash of the source and setup that it runs."""


@frozen
class SupervisorReport:
    supervisor_pid: int
    agents: Mapping[str, AgentReport]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | None) -> SupervisorReport | None:
        try:
            return decode_as(cls, json.loads(text or ""))
        except ValueError:
            return None


def launched_agents(config_folder: Path) -> list[str]:
    try:
        return list(json.loads((config_folder / LAUNCH_FILE).read_bytes())[AGENTS_KEY])
    except (OSError, ValueError, KeyError, TypeError):
        return []


def current_report(runtime_folder: Path) -> SupervisorReport | None:
    """None unless the supervisor that wrote it still runs."""
    with suppress(OSError, ValueError):
        if report := SupervisorReport.from_json((runtime_folder / REPORT_FILE).read_text(encoding="utf-8")):
            with suppress(PermissionError):  # it runs, as another user
                os.kill(report.supervisor_pid, 0)
            return report
    return None
