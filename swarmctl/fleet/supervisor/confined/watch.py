"""The watcher: it writes the report on a server's agents, and guards the disk. The agents run on without it."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from swarmctl.fleet.supervisor.confined.disk_guard import DiskGuard
from swarmctl.fleet.supervisor.confined.history import History
from swarmctl.fleet.supervisor.folders import Folders, replace_file
from swarmctl.fleet.supervisor.launch import AgentReport, Report
from swarmctl.fleet.supervisor.orders import Orders
from swarmctl.model.removal import REMOVED_MARK

REPORT_SECONDS = 0.2


class Reporter:
    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._orders: dict[Path, tuple[int, Orders]] = {}
        self._reported: Report | None = None

    def write(self) -> None:
        agents: dict[str, AgentReport] = {}
        for path in self._folders.orders.glob("[!.]*"):
            with suppress(OSError, ValueError, TypeError):
                agents[path.name] = History(self._folders.histories / path.name).report(self._orders_in(path))
        report = Report(os.getpid(), agents)
        if report != self._reported or not self._folders.report.exists():
            with suppress(OSError):
                # The replicas read it for their metrics, and nobody else can enter the folder.
                replace_file(self._folders.report, report.to_json(), durable=False, mode=0o644)
                self._reported = report

    def _orders_in(self, path: Path) -> Orders:
        written = path.stat().st_mtime_ns
        if path not in self._orders or self._orders[path][0] != written:
            self._orders[path] = written, Orders.from_json(path.read_bytes())
        return self._orders[path][1]


def watch(folders: Folders, slice_name: str, units: str) -> None:
    reporter, guard = Reporter(folders), DiskGuard(folders, Path("/sys/fs/cgroup", slice_name), units)
    is_removed = False
    while True:
        reporter.write()
        was_removed, is_removed = is_removed, (folders.data / REMOVED_MARK).exists()
        if is_removed and not was_removed:  # their successors run on other servers
            subprocess.run(["systemctl", "stop", "--no-block", units])
        until = time.monotonic() + REPORT_SECONDS
        while time.monotonic() < until:
            time.sleep(min(guard.look(), REPORT_SECONDS))
