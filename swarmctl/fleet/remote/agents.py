"""The agents of one server: the `AgentHost` of `fleet/hosts/host.py`. Each has a systemd unit and a user of its own."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from swarmctl.fleet.remote.agent_units import render_agent_units, setup_command
from swarmctl.fleet.remote.connection.helper_client import HelperClient
from swarmctl.fleet.remote.connection.helper_start import NoPython
from swarmctl.fleet.remote.helper import calls
from swarmctl.fleet.remote.helper.layout import Layout
from swarmctl.fleet.remote.journal import agent_logs
from swarmctl.fleet.supervisor.build import BuildRequest, Sandbox
from swarmctl.fleet.supervisor.launch import Launch
from swarmctl.model.errors import SwarmError
from swarmctl.model.groups import group_of
from swarmctl.replica.server_files import LAUNCH_FILE, SupervisorReport


class RemoteAgents:
    def __init__(self, layout: Layout, helper: Callable[[], Awaitable[HelperClient]]) -> None:
        self._layout, self._helper = layout, helper

    async def start(self) -> None:
        # An upgrade that is rolled back has neither such a launch nor such units: its one unit runs the agents.
        if launch := await self._launch():
            await self._call(calls.ApplyAgents(render_agent_units(self._layout, launch)))
        await self._call(calls.StartUnits([self._layout.agents_unit]))

    async def stop(self, grace: float) -> None:
        await self._call(calls.StopAgents())

    async def report(self) -> SupervisorReport | None:
        return SupervisorReport.from_json(await self._call(calls.ReadAgentReport()))

    async def amiss(self, launch: Launch) -> Sequence[str]:
        return await self._call(calls.CheckAgents(render_agent_units(self._layout, launch)))

    async def missing_packages(self, names: Sequence[str]) -> Sequence[str]:
        with suppress(NoPython):
            return await self._call(calls.FindMissingPackages(names))
        return names

    async def install_packages(self, names: Sequence[str]) -> None:
        await self._call(calls.InstallPackages(names))

    async def whole_builds(self, names: Sequence[str]) -> Sequence[str]:
        return [line async for line in self._as_root("find", *names)]

    async def build(self, request: BuildRequest, archive: bytes) -> AsyncGenerator[str, None]:
        setup, layout = request.setup, self._layout
        await self._call(calls.PrepareSetup(setup.name))
        sandbox = Sandbox(layout.agent_user(setup.name), setup_command(layout, setup))
        try:
            given = replace(request, sandbox=sandbox).with_archive(archive)
            async with aclosing(self._as_root("build", stdin=given)) as lines:
                async for line in lines:
                    yield line
        finally:
            with suppress(SwarmError):  # its unit would outlast an interrupted `up`
                await self._call(calls.StopUnits([layout.agent_unit(setup.name)]))

    async def prune(self, builds: Collection[str]) -> None:
        async for _ in self._as_root("prune", *builds):
            pass
        agents = list(launch.bindings) if (launch := await self._launch()) else []
        await self._call(calls.RemoveAgents(frozenset([*agents, *(f"{group_of(agent)}-0" for agent in agents)])))

    def logs(self, agents: Sequence[str], lines: int, follow: bool) -> AsyncGenerator[tuple[str, str], None]:
        return agent_logs(self._helper, self._layout, agents, lines, follow)

    async def _launch(self) -> Launch | None:
        return Launch.from_json((await self._call(calls.ReadFiles())).get(LAUNCH_FILE))

    async def _call(self, call: calls.Call[calls.R]) -> calls.R:
        return await (await self._helper()).call(call)

    async def _as_root(self, *arguments: str, stdin: bytes = b"") -> AsyncGenerator[str, None]:
        helper = await self._helper()
        async with aclosing(helper.lines(await helper.call(calls.RunCommand(arguments, stdin, as_root=True)))) as lines:
            async for line in lines:
                yield line
