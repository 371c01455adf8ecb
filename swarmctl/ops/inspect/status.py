"""The answer to "is the swarm all right?"."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.observe.agent_states import AgentState, agent_states
from swarmctl.model.encoding.frozen import frozen
from swarmctl.ops.inspect.health import ReplicaHealth, ServerHealth, Statuses, replica_health, server_health, tolerance
from swarmctl.ops.inspect.problems import Problem, agent_problems, find_problems, find_warnings, refusal_warnings
from swarmctl.ops.targets import Selection, select
from swarmctl.protocol.wire.requests import ListMixedKeys


@frozen
class Collection:
    waiting: int
    """Tombstones, released leases and slots with finished actors, on the replica that has most."""
    held_up_by: list[str]
    """Replicas. Nothing is collected until they are back and level, or removed."""


@frozen
class SwarmHealth:
    name: str
    healthy: bool
    """It has no problems."""
    tolerates: int
    """How many more servers can be lost with conditional writes still working; -1 if they don't work now."""
    problems: list[Problem]
    warnings: list[Problem]
    servers: list[ServerHealth]
    replicas: list[ReplicaHealth]
    agents: list[AgentState]
    """Empty unless the inventory launches them."""
    cut: list[str]
    """Servers cut off by a drill."""
    low_disk: list[str]
    """Servers."""
    old_config: list[str]
    """Replicas that have not loaded the latest configuration."""
    unreachable: list[str]
    causes: dict[str, str]
    refusals: dict[str, int]
    """By agent: requests outside its scope, since its replica started."""
    confined: bool
    """False on a local swarm."""
    collection: Collection


async def swarm_status(swarm: SwarmAccess, names: Sequence[str] = ()) -> SwarmHealth:
    chosen = select(swarm.config, names, None)
    asked, facts = await asyncio.gather(swarm.ask_all(lambda admin: admin.status()), _facts(swarm))
    statuses, agents = asked.answers, agent_states(swarm.config, facts)
    replicas, mixed_keys = await asyncio.gather(replica_health(swarm, statuses), _mixed_keys(swarm, statuses))
    servers, tolerates = server_health(swarm, statuses, facts, agents), tolerance(swarm, statuses)
    problems = list(find_problems(swarm, tolerates, servers, replicas, agents, facts))
    refusals = {agent: count for status in statuses.values() for agent, count in status.refusals.items() if count}
    warnings = list(find_warnings(swarm, servers, replicas, mixed_keys))
    warnings += refusal_warnings(refusals)
    health = SwarmHealth(
        name=swarm.config.name,
        healthy=not problems,
        tolerates=tolerates,
        problems=problems,
        warnings=warnings,
        servers=servers,
        replicas=replicas,
        agents=agents,
        cut=list(swarm.cut),
        low_disk=[name for warning in warnings if warning.kind == "low-disk" for name in warning.names],
        old_config=[name for name, s in statuses.items() if s.config_number < swarm.config.number],
        unreachable=list(asked.unreachable),
        causes=dict(asked.unreachable),
        refusals=refusals,
        confined=not swarm.is_local,
        collection=_collection(replicas, statuses),
    )
    return _narrowed(health, swarm, chosen) if names else health


def _collection(replicas: list[ReplicaHealth], statuses: Statuses) -> Collection:
    waiting = max([status.uncollected for status in statuses.values()], default=0)
    behind = [r.name for r in replicas if r.state not in ("alive", "draining") or r.storage_error]
    behind += [name for name, status in statuses.items() if status.held]
    behind = behind or min((r.cannot_reach for r in replicas if r.cannot_reach), key=len, default=[])
    return Collection(waiting, list(dict.fromkeys(behind)) if waiting else [])


def _narrowed(health: SwarmHealth, swarm: SwarmAccess, chosen: Selection) -> SwarmHealth:
    """To some agents and the replicas that they use. A problem of the whole swarm is theirs too."""
    replicas = {*chosen.replicas, *(swarm.config.by_agent[agent].name for agent in chosen.agents)}
    others = {*swarm.config.by_agent} - {*chosen.agents}

    def theirs(problems: list[Problem]) -> list[Problem]:
        return [each for each in problems if not each.kind.startswith("agent-")]

    agents = [agent for agent in health.agents if agent.name not in others]
    refusals = {agent: count for agent, count in health.refusals.items() if agent not in others}
    problems = [*theirs(health.problems), *agent_problems(agents)]
    return replace(
        health,
        healthy=not problems,
        problems=problems,
        warnings=[*theirs(health.warnings), *refusal_warnings(refusals)],
        replicas=[replica for replica in health.replicas if replica.name in replicas],
        agents=agents,
        unreachable=[name for name in health.unreachable if name in replicas],
        refusals=refusals,
    )


async def _facts(swarm: SwarmAccess) -> dict[str, Facts]:
    servers = [server for server in swarm.hosts if server not in swarm.unreachable_servers]
    return (await attempt_each(servers, lambda server: swarm.hosts[server].observe()))[0]


async def _mixed_keys(swarm: SwarmAccess, statuses: Statuses) -> list[str]:
    asked = await swarm.ask_all(
        lambda admin: admin.call(ListMixedKeys()), [name for name, s in statuses.items() if s.synced][:1]
    )
    return [key for keys in asked.answers.values() for key in keys]
