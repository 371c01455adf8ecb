"""Reaching a swarm that is already there, given only its inventory."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.client.transport.endpoint import Endpoint
from swarmctl.fleet.access.sites import open_site
from swarmctl.fleet.health.agents import AgentState, agents_in
from swarmctl.fleet.health.looking import Reports, ask_statuses
from swarmctl.fleet.hosts import audit
from swarmctl.fleet.hosts.concurrency import attempt_each, on_each
from swarmctl.fleet.hosts.replicas import Answers, Replicas, T
from swarmctl.fleet.hosts.site import Site
from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.fleet.machine import reporting
from swarmctl.fleet.machine.machine import Machine
from swarmctl.fleet.observe.config_snapshot import ConfigSnapshot, take_snapshot
from swarmctl.fleet.observe.deployment import CUT_FILE, names_text
from swarmctl.model.errors import InvalidInput, NewerFormat, SwarmError, Unavailable
from swarmctl.model.swarm.groups import agent_order
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.replica.server_files import LAUNCH_FILE

if TYPE_CHECKING:
    from swarmctl.client.asynchronous import AsyncSwarm


class SwarmAccess(Replicas):
    """The servers' configuration counts, not the inventory's, which may be ahead of it or behind."""

    def __init__(self, inventory: Inventory, site: Site, snapshot: ConfigSnapshot) -> None:
        super().__init__(snapshot.hosts, snapshot.config, snapshot.secret)
        self.inventory = inventory
        self.site = site
        self._snapshot = snapshot
        self._clients: list[AsyncSwarm] = []

    @property
    def is_local(self) -> bool:
        return self.inventory.is_local

    @property
    def agents(self) -> list[str]:
        return sorted(self.config.by_agent, key=agent_order)

    @property
    def cut(self) -> tuple[str, ...]:
        return self._snapshot.cut

    @property
    def unreachable_servers(self) -> dict[str, str]:
        return {name: str(failure) for name, failure in self._snapshot.failures.items()}

    @property
    def launches_agents(self) -> bool:
        return any(LAUNCH_FILE in files for files in self._snapshot.files.values())

    async def refresh(self) -> None:
        """Read the configuration and the secret again. For commands that run long enough to see them change."""
        self._snapshot = snapshot = await take_snapshot(self.site, self.inventory)
        self.hosts, self.config, self._secret = snapshot.hosts, snapshot.config, snapshot.secret

    async def ask_all(
        self, question: Callable[[ReplicaAdmin], Awaitable[T]], names: Iterable[str] | None = None
    ) -> Answers[T]:
        heard = await super().ask_all(question, names)
        if heard.outdated and not heard.answers:
            raise self._outdated()
        return heard

    async def statuses(self) -> tuple[dict[str, ReplicaStatus], dict[str, str]]:
        """And why each of the other replicas gave none."""
        statuses, silent = await ask_statuses(self.admin, self.config.by_name, self.cut)
        self.check_not_outdated(statuses, silent)
        return statuses, {name: str(failure) for name, failure in silent.items()}

    def check_not_outdated(self, answered: Collection[str], silent: Mapping[str, SwarmError]) -> None:
        if not answered and any(isinstance(failure, NewerFormat) for failure in silent.values()):
            raise self._outdated()

    def _outdated(self) -> NewerFormat:
        return NewerFormat(f"{self.config.name} runs a swarmctl with older formats. Run `swarmctl up` to upgrade it.")

    async def relocate(self, agent: str) -> Endpoint:
        """The endpoint as the servers give it now."""
        await self.refresh()
        return replace(await self.endpoint(agent), may_be_stale=True)

    def agent(self, name: str | None) -> str:
        """The name if it is an agent's; the first agent for None."""
        if name is None or name in self.config.by_agent:
            return name or self.agents[0]
        raise InvalidInput(f"The swarm {self.config.name!r} has no agent {name[:80]!r}. {suggest(name, self.agents)}")

    async def client(self, agent: str | None = None, *, within_scope: bool = False) -> AsyncSwarm:
        """It writes under the agent's name. Unless `within_scope`, it may read and write any key."""
        from swarmctl.client.asynchronous import AsyncSwarm  # a command that only asks starts quicker without it

        name = self.agent(agent) if agent else await self.first_to_answer()
        loop, known = asyncio.get_running_loop(), [await self.endpoint(name)]

        def locate() -> Endpoint:
            found = known.pop() if known else asyncio.run_coroutine_threadsafe(self.relocate(name), loop).result()
            return replace(found, as_deputy=not within_scope)

        self._clients.append(AsyncSwarm(name, locate))
        return self._clients[-1]

    async def set_cut(self, servers: Iterable[str]) -> None:
        """Cut these servers off from the rest; none heals. A replica that is stopped reads it when it starts."""
        text = names_text(servers)
        await on_each(
            self._snapshot.files, lambda server: self.hosts[server].call(Machine.write_files, {CUT_FILE: text})
        )
        await self.ask_all(lambda admin: admin.reload())
        await self.refresh()

    async def audit(self, text: str) -> None:
        await audit.record(self.hosts.values(), text)

    async def agent_states(self) -> list[AgentState]:
        return agents_in(self.config, (await self.server_reports())[0]) if self.launches_agents else []

    async def server_reports(self) -> Reports:
        known = {name: failure for name, failure in self._snapshot.failures.items() if name in self.config.by_server}
        servers = [name for name in self.config.by_server if name in self.hosts and name not in known]
        reports, failures = await attempt_each(servers, lambda name: self.hosts[name].call(reporting.read_report))
        return reports, known | failures

    async def close(self) -> None:
        while self._clients:
            await self._clients.pop().close()
        await super().close()

    async def first_to_answer(self) -> str:
        names = [member.name for member in self.config.members if member.agents]
        heard = [name for name in names if self.member(name).server in self._snapshot.files]
        causes: list[str] = []
        for group in (heard[:1], heard[1:], [name for name in names if name not in heard]):
            asked = await self.ask_all(lambda admin: admin.status(), group)
            for name in asked.answers:
                return self.config.by_name[name].agents[0]
            causes += asked.unreachable.values()
        raise Unavailable(
            f"No replica of {self.config.name!r} answers. If it is stopped, run `swarmctl up`. ({causes[0]})"
        )


@asynccontextmanager
async def open_swarm(inventory: Inventory) -> AsyncIterator[SwarmAccess]:
    async with open_site(inventory) as site:
        snapshot = await take_snapshot(site, inventory)
        async with SwarmAccess(inventory, site, snapshot) as swarm:
            yield swarm
