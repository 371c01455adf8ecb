"""The agents of one local server. Our own supervisor runs them, unconfined."""

import json
import os
import shutil
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing, suppress

from swarmctl.fleet.hosts.host import Host, command_lines
from swarmctl.fleet.local.daemons import holder_of, stop_holders
from swarmctl.fleet.supervisor.build import BuildRequest
from swarmctl.fleet.supervisor.folders import ServerFolders
from swarmctl.fleet.supervisor.launch import Launch
from swarmctl.replica.server_files import LAUNCH_FILE, SupervisorReport


class LocalAgents:
    def __init__(self, host: Host, folders: ServerFolders, start_supervisor: Callable[[], Awaitable[None]]) -> None:
        self._host, self._folders, self._start_supervisor = host, folders, start_supervisor

    async def start(self) -> None:
        if not holder_of(self._folders.supervisor_lock):
            _kill_leftovers(self._folders)
            await self._start_supervisor()

    async def stop(self, grace: float) -> None:
        await stop_holders([self._folders.supervisor_lock], grace + 10)
        _kill_leftovers(self._folders)

    async def report(self) -> SupervisorReport | None:
        try:
            report = SupervisorReport.from_json(self._folders.report.read_text(encoding="utf-8"))
        except FileNotFoundError:
            return None
        return report if report and report.supervisor_pid == holder_of(self._folders.supervisor_lock) else None

    async def amiss(self, launch: Launch) -> Sequence[str]:
        return ()

    async def missing_packages(self, names: Sequence[str]) -> Sequence[str]:
        return ()

    async def install_packages(self, names: Sequence[str]) -> None:
        """Nothing is installed on the user's own machine."""

    async def whole_builds(self, names: Sequence[str]) -> Sequence[str]:
        return await command_lines(self._host, "find", *names)

    def build(self, request: BuildRequest, archive: bytes) -> AsyncGenerator[str, None]:
        return self._host.run_command("build", stdin=request.with_archive(archive))

    async def prune(self, builds: Collection[str]) -> None:
        await command_lines(self._host, "prune", *builds)
        launch = Launch.from_json((await self._host.read_files()).get(LAUNCH_FILE))
        for folder in list(self._folders.private_folders.glob("*")):
            if launch is None or folder.name not in launch.bindings:
                shutil.rmtree(folder, ignore_errors=True)

    async def logs(self, agents: Sequence[str], lines: int, follow: bool) -> AsyncGenerator[tuple[str, str], None]:
        async with aclosing(self._host.run_command("logs", *["--follow"] * follow, str(lines), *agents)) as pairs:
            async for pair in pairs:
                agent, line = json.loads(pair)
                yield agent, line


def _kill_leftovers(folders: ServerFolders) -> None:
    """End the agents of a supervisor that was killed, and their children. The environment tells a reused pid."""
    try:
        report = SupervisorReport.from_json(folders.report.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return
    import psutil

    groups = {agent.pid for agent in report.agents.values()} if report else set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) in groups and process.environ().get("SWARMCTL_CONFIG") == str(folders.config):
                process.kill()
    folders.report.unlink(missing_ok=True)
