"""The operator's connections to a swarm's replicas."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Generic, Self, TypeVar

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.client.transport.endpoint import Endpoint
from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, NewerFormat, Unavailable
from swarmctl.model.swarm.config import Member, SwarmConfig

T = TypeVar("T")


@frozen
class Answers(Generic[T]):
    answers: dict[str, T]
    unreachable: dict[str, str]
    """Why each of the others gave none."""
    outdated: bool = False
    """Some of those speak an older format."""


class Replicas:
    def __init__(self, hosts: Mapping[str, Host], config: SwarmConfig, secret: str) -> None:
        self.hosts = hosts
        self.config = config
        self._secret = secret
        self._admins: dict[Endpoint, ReplicaAdmin] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.close()

    def member(self, name: str) -> Member:
        """By the name of the replica, or of an agent that uses it."""
        if member := self.config.by_name.get(name) or self.config.by_agent.get(name):
            return member
        raise InvalidInput(
            f"The swarm {self.config.name!r} has no agent or replica {name[:80]!r}. "
            f"{suggest(name, {**self.config.by_agent, **self.config.by_name})}"
        )

    async def endpoint(self, name: str) -> Endpoint:
        member = self.member(name)
        host, port = await self._host_of(member).reach(member)
        file = self._host_of(member).socket_of(member)
        return Endpoint(host, port, self.config.swarm_id, member.name, self._secret, socket_file=file)

    async def admin(self, name: str) -> ReplicaAdmin:
        member = self.member(name)
        route = await self._host_of(member).route_to(member)
        endpoint = Endpoint(member.host, member.port, self.config.swarm_id, member.name, self._secret)
        if endpoint not in self._admins:
            self._admins[endpoint] = ReplicaAdmin(endpoint, connect=route)
        return self._admins[endpoint]

    async def ask_all(
        self, question: Callable[[ReplicaAdmin], Awaitable[T]], names: Iterable[str] | None = None
    ) -> Answers[T]:
        async def ask(name: str) -> T:
            return await question(await self.admin(name))

        answers, failures = await attempt_each(self.config.by_name if names is None else names, ask)
        outdated = any(isinstance(failure, NewerFormat) for failure in failures.values())
        return Answers(answers, {name: str(failure) for name, failure in failures.items()}, outdated)

    async def close(self) -> None:
        while self._admins:
            await self._admins.popitem()[1].close()

    def _host_of(self, member: Member) -> Host:
        if member.server not in self.hosts:
            raise Unavailable(f"The inventory does not say how to reach {member.server}. Add it there.")
        return self.hosts[member.server]
