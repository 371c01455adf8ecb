"""Whom a command is about: the replicas that answer, those that were named, and the agent that it acts as."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.concurrency import first_success
from swarmctl.fleet.hosts.replicas import Answers
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, Unavailable
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.model.swarm.groups import group_of
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.protocol.wire.queries import FRESH, ListKeys

if TYPE_CHECKING:
    from swarmctl.client.asynchronous import AsyncSwarm


async def roll_call(swarm: SwarmAccess) -> Answers[ReplicaStatus]:
    """A command goes on without some replicas, and names them; without any, it fails."""
    statuses = await swarm.ask_all(lambda admin: admin.status())
    require_some(statuses.answers, statuses.unreachable)
    return statuses


async def best_connected(swarm: SwarmAccess) -> ReplicaAdmin:
    """In a partition, a replica on the majority's side. Each decider tries, as a status is seconds behind the cut."""

    async def reaching_majority(name: str) -> ReplicaAdmin:
        await (admin := await swarm.admin(name)).call_patiently(ListKeys(FRESH, "", "", 1))
        return admin

    return await first_success(swarm.config.deciders, reaching_majority) or await swarm.admin(
        next(iter((await roll_call(swarm)).answers))
    )


def require_some(answered: Collection[str], causes: Mapping[str, str]) -> None:
    if not answered:
        first_cause = next(iter(causes.values()), "")
        raise Unavailable(f"No replica answered. If the swarm is down, run `swarmctl up`.\n  {first_cause}")


def placement(swarm: SwarmAccess) -> dict[str, list[str]]:
    """Each server's replicas."""
    return {server: [member.name for member in members] for server, members in swarm.config.by_server.items()}


class Part(StrEnum):
    AGENTS = "agents"
    REPLICAS = "replicas"


@frozen
class Selection:
    replicas: tuple[str, ...]
    agents: tuple[str, ...]


def select(config: SwarmConfig, names: Sequence[str], only: Part | None) -> Selection:
    """No name means all, and a group's stands for its agents'.

    An agent's name covers its replica if it has one to itself, or if replicas were asked for.
    """
    known = {*config.by_server, *config.by_agent, *map(group_of, config.by_agent)}
    for name in names:
        if name not in known:
            raise InvalidInput(
                f"No agent, group or server in use is named {name[:80]!r}. {suggest(name, sorted(known))}"
            )
    names = [*names, *(agent for agent in config.by_agent if group_of(agent) in names)]
    replicas, agents = [], []
    for member in config.members:
        whole = not names or member.server in names
        named = [agent for agent in member.agents if whole or agent in names]
        if only != Part.AGENTS and (whole or member.name in names or (named and only == Part.REPLICAS)):
            replicas.append(member.name)
        if only != Part.REPLICAS:
            agents += named
    return Selection(tuple(replicas), tuple(agents))


async def any_client(swarm: SwarmAccess, silent: Collection[str]) -> AsyncSwarm:
    """Of an agent whose replica answers, outside a drill's cut if possible."""
    members = [member for member in swarm.config.members if member.agents and member.name not in silent]
    if not members:
        raise Unavailable("This is done as an agent, and no replica that has one answers. Run `swarmctl up`.")
    return await swarm.client(min(members, key=lambda member: member.server in swarm.cut).agents[0])


async def client_as(swarm: SwarmAccess, name: str | None, op_id: str | None = None) -> AsyncSwarm:
    """A server's name stands for its first agent, and None for the first agent whose replica answers.

    Only an agent that is asked for by its own name is held to its scope.
    """
    within_scope = name in swarm.config.by_agent
    # An op_id is remembered per agent: a retry through whichever replica answers could take effect twice.
    if name is None and op_id is None:
        return await swarm.client(None)
    if name in swarm.config.by_server and name not in swarm.config.by_agent:
        if not (residents := [agent for agent in swarm.agents if swarm.config.by_agent[agent].server == name]):
            raise InvalidInput(f"The server {name} has no agent to act as. Name another, such as {swarm.agents[0]}.")
        name = residents[0]
    agent = swarm.agent(name)
    # Asked first, because a write to a hung replica would wait half a minute and leave its outcome unknown.
    for cause in (await swarm.ask_all(lambda admin: admin.status(), [agent])).unreachable.values():
        raise Unavailable(f"The replica of {agent} is down. Run `swarmctl up`, or name another --agent.\n  {cause}")
    return await swarm.client(agent, within_scope=within_scope)
