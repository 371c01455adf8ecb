"""How each replica and server is doing: what it says of itself, what its peers say of it, and whether it keeps up."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import field, replace

from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.observe.agent_states import AgentState
from swarmctl.fleet.observe.deployment import HOLD_FILE, read_deployment
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.swarm.config import Member
from swarmctl.model.swarm.groups import group_of
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.replica.server_files import UNFINISHED_FILE

STALL_SECONDS = 5.0
"""Fifty rounds of gossip. A replica that lacks writes and takes in nothing for so long is stuck, not lagging."""
ORDINARY_LAG_SECONDS = 30.0

Statuses = Mapping[str, ReplicaStatus]


@frozen
class ReplicaHealth:
    name: str
    server: str
    address: str
    agents: tuple[str, ...]
    state: str
    """If it answered: alive, stuck, lagging, syncing or draining. If not: what its peers say, or unreachable."""
    pid: int | None = None
    store: str | None = None
    pending: int | None = None
    lag_seconds: float | None = None
    disk_bytes: int | None = None
    disk_free_bytes: int | None = None
    version: str | None = None
    uptime_seconds: float | None = None
    storage_error: str | None = None
    cannot_reach: list[str] = field(default_factory=list)
    """Replicas that answered us, but not this one."""
    restarts: int = 0
    """Starts after a crash, a kill or a power cut, since it was placed here."""
    recent_restarts: int = 0
    """Those of the last ten minutes."""


@frozen
class ServerHealth:
    name: str
    answers: bool
    decides: bool
    """Its decider votes on conditional writes and claims."""
    code: list[str]
    """The releases of swarmctl that run there."""
    source: list[str]
    """The builds of the agents' source that run there."""
    behind: list[str]
    """How: `up` skipped it, or it has another configuration, code or source than most."""
    unfinished: bool
    """A change to it was cut short, or is under way."""
    clock_offset: float | None
    """Seconds by which its clock is ahead of swarm time."""
    time_disputed: bool
    """It hears a majority of the clocks, and they disagree."""
    backup_age_seconds: float | None
    backup_error: str | None


async def replica_health(swarm: SwarmAccess, statuses: Statuses) -> list[ReplicaHealth]:
    stuck = await _stalled(swarm, statuses)
    return [
        _answered(member, statuses, member.name in stuck) if member.name in statuses else _silent(member, statuses)
        for member in swarm.config.members
    ]


def server_health(
    swarm: SwarmAccess, statuses: Statuses, facts: Mapping[str, Facts], agents: list[AgentState]
) -> list[ServerHealth]:
    code = {
        server: {each.release for each in (*found.replicas.values(), found.supervisor) if each and each.release}
        for server, found in facts.items()
    }
    usual_code = _usual(release for releases in code.values() for release in releases)
    built = [agent for agent in agents if agent.source]
    groups = {group_of(agent.name) for agent in built}
    # Each group of agents may have a source of its own.
    usual_source = {group: _usual(a.source for a in built if group_of(a.name) == group) for group in groups}
    skipped = read_deployment({server: found.files for server, found in facts.items()}).skipped
    servers = []
    for server, members in swarm.config.by_server.items():
        own = [agent for agent in built if agent.server == server]
        numbers = [statuses[member.name].config_number for member in members if member.name in statuses]
        differs = {
            "skipped": server in skipped,
            "configuration": any(number < swarm.config.number for number in numbers),
            "code": bool(code.get(server, set()) - {usual_code}),
            "source": any(agent.source != usual_source[group_of(agent.name)] for agent in own),
        }
        voter = next((member for member in members if member.name in swarm.config.voters), None)
        decider = statuses.get(voter.name) if voter else None
        servers.append(
            ServerHealth(
                name=server,
                answers=server in facts or bool(numbers),
                decides=voter is not None and _can_vote(swarm, voter, statuses),
                code=sorted(code.get(server, ())),
                source=sorted({agent.source for agent in own}),
                behind=[what for what, does in differs.items() if does],
                unfinished=server in facts and not facts[server].files.keys().isdisjoint((UNFINISHED_FILE, HOLD_FILE)),
                clock_offset=decider.clock_offset if decider else None,
                time_disputed=decider is not None and decider.swarm_time == "disputed",
                backup_age_seconds=decider.backup_age_seconds if decider else None,
                backup_error=decider.backup_error if decider else None,
            )
        )
    return servers


def tolerance(swarm: SwarmAccess, statuses: Statuses) -> int:
    """The votes that the best-placed decider can gather, beyond the majority that it needs."""
    deciders = [swarm.config.by_name[name] for name in swarm.config.voters]
    voters = {decider.name for decider in deciders if _can_vote(swarm, decider, statuses)}
    votes = [
        sum(
            peer.name in voters and peer.state == "alive" and (peer.server in swarm.cut) == (status.server in swarm.cut)
            for peer in status.members
        )
        for name, status in statuses.items()
        if name in voters
    ]
    return max(max(votes, default=0) - (len(deciders) // 2 + 1), -1)


def _can_vote(swarm: SwarmAccess, decider: Member, statuses: Statuses) -> bool:
    if status := statuses.get(decider.name):
        return status.votes and not (status.storage_error or status.held)
    # It may be only we who can't reach its server.
    return decider.server in swarm.unreachable_servers and bool(statuses) and _verdict(decider, statuses) == "alive"


def _usual(versions: Iterable[str | None]) -> str | None:
    return next((version for version, _ in Counter(versions).most_common(1)), None)


def _verdict(member: Member, statuses: Statuses) -> str:
    views = Counter(peer.state for s in statuses.values() for peer in s.members if peer.name == member.name)
    return views.most_common(1)[0][0] if views else "alive"


def _silent(member: Member, statuses: Statuses) -> ReplicaHealth:
    state = "unreachable" if (verdict := _verdict(member, statuses)) == "alive" else verdict
    return ReplicaHealth(member.name, member.server, member.address, member.agents, state)


def _answered(member: Member, statuses: Statuses, stalled: bool) -> ReplicaHealth:
    status = statuses[member.name]
    cannot_reach = _out_of_reach(status, statuses)
    if status.draining:
        state = "draining"
    elif stalled:
        state = "stuck"
    elif status.synced and status.lag_seconds > ORDINARY_LAG_SECONDS:
        state = "lagging"
    else:
        state = "alive" if status.synced else "syncing"
    return replace(
        ReplicaHealth(member.name, member.server, member.address, member.agents, state),
        pid=status.pid,
        store=status.store,
        pending=status.pending,
        lag_seconds=status.lag_seconds,
        disk_bytes=status.disk_bytes,
        disk_free_bytes=status.disk_free_bytes,
        version=status.version,
        uptime_seconds=status.uptime_seconds,
        storage_error=status.storage_error,
        cannot_reach=cannot_reach,
        restarts=status.restarts,
        recent_restarts=status.recent_restarts,
    )


def _out_of_reach(status: ReplicaStatus, statuses: Statuses) -> list[str]:
    """One suspect peer is what a loaded machine looks like. A dead one, or a whole suspect server, is trouble."""
    peers = [peer for peer in status.members if peer.name in statuses and peer.name != status.name]
    heard = {status.server} | {peer.server for peer in peers if peer.state == "alive"}
    return [p.name for p in peers if p.state != "alive" and (p.state != "suspect" or p.server not in heard)]


async def _stalled(swarm: SwarmAccess, statuses: Statuses) -> set[str]:
    """Watch those that are behind until each takes something in. A stuck replica may not know that it is behind."""
    behind = {name for name, status in statuses.items() if _lacks_writes(swarm, status, statuses)}
    deadline = time.monotonic() + STALL_SECONDS
    while behind and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        again = await swarm.ask_all(lambda admin: admin.status(), sorted(behind))
        for name, now in again.answers.items():
            before = statuses[name]
            if now.applied > before.applied or _gained(before, now) or not _lacks_writes(swarm, now, statuses):
                behind.remove(name)
    return behind


def _gained(before: ReplicaStatus, now: ReplicaStatus) -> bool:
    """Its own writes don't count: a stuck replica may go on accepting them."""
    return any(counter > before.progress.get(actor, 0) for actor, counter in now.progress.items() if actor != now.actor)


def _lacks_writes(swarm: SwarmAccess, status: ReplicaStatus, statuses: Statuses) -> bool:
    """Only writes that it could have fetched: those of peers that it hears, on its side of any drill."""
    return any(
        counter > status.progress.get(actor, 0)
        for peer in status.members
        if peer.state == "alive"
        and peer.name in statuses
        and (peer.server in swarm.cut) == (status.server in swarm.cut)
        for actor, counter in statuses[peer.name].progress.items()
        if actor != status.actor
    )
