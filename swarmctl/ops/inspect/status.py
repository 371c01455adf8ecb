"""The answer to "is the swarm all right?"."""

from collections.abc import Iterator, Mapping, Sequence

from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.health.agents import AgentState
from swarmctl.fleet.health.looking import Statuses, links_in, observe_health
from swarmctl.fleet.health.problems import Judgement, Problem
from swarmctl.fleet.health.states import ReplicaHealth, ServerHealth
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.text import key_command
from swarmctl.model.keys.task_listing import Counts
from swarmctl.model.swarm.reports import LinkQuality
from swarmctl.ops.targets import select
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
    queues: list[Counts]
    links: list[LinkQuality]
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
    """Of these agents and the replicas that they use, or of all. A problem of the whole swarm is theirs too."""
    config, chosen = swarm.config, select(swarm.config, names, None)
    seen = await observe_health(config, swarm.cut, swarm.admin, swarm.server_reports())
    statuses, judgement = seen.statuses, Judgement(seen)
    swarm.check_not_outdated(statuses, seen.silent_replicas)
    replicas = {*chosen.replicas, *(config.by_agent[agent].name for agent in chosen.agents)}
    others = config.by_agent.keys() - chosen.agents
    agents = [agent for agent in judgement.agents if agent.name not in others]
    refusals = {
        agent: count
        for it in statuses.values()
        for agent, count in it.refusals.items()
        if count and agent not in others
    }
    problems = judgement.problems(agents)
    warnings = [*judgement.warnings(), *_remarks(swarm, judgement, await _mixed_keys(swarm, statuses), refusals)]
    return SwarmHealth(
        name=config.name,
        healthy=not problems,
        tolerates=judgement.tolerates,
        problems=problems,
        warnings=warnings,
        servers=judgement.servers,
        replicas=[replica for replica in judgement.replicas if replica.name in replicas],
        agents=agents,
        queues=seen.queues or [],
        links=links_in(statuses),
        cut=list(swarm.cut),
        low_disk=[name for it in (*problems, *warnings) if it.kind in ("disk-full", "low-disk") for name in it.names],
        old_config=[name for name, status in statuses.items() if status.config_number < config.number],
        unreachable=[name for name in seen.silent_replicas if name in replicas],
        causes={name: str(failure) for name, failure in seen.silent_replicas.items()},
        refusals=refusals,
        confined=not swarm.is_local,
        collection=_collection(judgement.replicas, statuses),
    )


def _remarks(
    swarm: SwarmAccess, judgement: Judgement, mixed_keys: list[str], refusals: Mapping[str, int]
) -> Iterator[Problem]:
    """The warnings that only `status` looks for."""
    if mixed_keys:
        yield judgement.problem("several-kinds", mixed_keys, key_command("inspect key", mixed_keys[0]))
    if new := [server.name for server in swarm.inventory.servers if server.name not in swarm.config.by_server]:
        # No server can be added while another is skipped.
        yield judgement.problem("not-added", new, "swarmctl up" if judgement.up == "up" else "swarmctl doctor")
    if agents := sorted(refusals, key=lambda agent: (-refusals[agent], agent)):
        counts = ", ".join(f"{agent} ({refusals[agent]:,})" for agent in agents)
        cure = f"swarmctl logs {agents[0]} --only replicas --grep refusal"
        yield judgement.problem("agent-refused", agents, cure, counts)


def _collection(replicas: list[ReplicaHealth], statuses: Statuses) -> Collection:
    waiting = max([status.uncollected for status in statuses.values()], default=0)
    behind = [r.name for r in replicas if r.state not in ("alive", "draining") or r.storage_error]
    behind += [name for name, status in statuses.items() if status.held]
    behind = behind or min((r.cannot_reach for r in replicas if r.cannot_reach), key=len, default=[])
    return Collection(waiting, list(dict.fromkeys(behind)) if waiting else [])


async def _mixed_keys(swarm: SwarmAccess, statuses: Statuses) -> list[str]:
    asked = await swarm.ask_all(
        lambda admin: admin.call(ListMixedKeys()), [name for name, s in statuses.items() if s.synced][:1]
    )
    return [key for keys in asked.answers.values() for key in keys]
