"""Membership, progress and pending writes, as each replica reports them. Nothing here changes anything."""

from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.ops.targets import placement, require_some, roll_call


@frozen
class MemberViews:
    name: str
    server: str
    seen_as: dict[str, int]
    """State -> number of observers."""
    observers: dict[str, list[str]]
    """State -> their names."""


@frozen
class MembersReport:
    members: list[MemberViews]
    all_alive: bool
    servers: dict[str, list[str]]
    unreachable: list[str]
    causes: dict[str, str]


@frozen
class ReplicaClock:
    name: str
    actor: str | None
    """None until its first write."""
    clock: dict[str, int]
    """Actor -> the counter up to which it holds every write."""
    behind: int
    """Writes that others hold beyond that clock. It may have some of them already, out of order."""
    lag_seconds: float


@frozen
class ClocksReport:
    converged: bool
    latest: dict[str, int]
    replicas: list[ReplicaClock]
    servers: dict[str, list[str]]
    unreachable: list[str]
    causes: dict[str, str]


@frozen
class PendingRun:
    """Consecutive writes of one actor that wait for the same number of copies."""

    replica: str
    actor: str
    first: int
    last: int
    writes: int
    copies_wanted: int
    since: float
    keys: list[str]
    """A sample."""


@frozen
class PendingReport:
    total: int
    pending: list[PendingRun]
    unreachable: list[str]
    causes: dict[str, str]


async def inspect_members(swarm: SwarmAccess) -> MembersReport:
    asked = await roll_call(swarm)
    observers: dict[str, dict[str, list[str]]] = {name: {} for name in swarm.config.by_name}
    for observer, status in asked.answers.items():
        for peer in status.members:
            if peer.name in observers:
                observers[peer.name].setdefault(peer.state, []).append(observer)
    members = [
        MemberViews(name, swarm.config.by_name[name].server, {state: len(who) for state, who in views.items()}, views)
        for name, views in observers.items()
    ]
    all_alive = not asked.unreachable and all(set(member.seen_as) <= {"alive"} for member in members)
    return MembersReport(members, all_alive, placement(swarm), list(asked.unreachable), dict(asked.unreachable))


async def inspect_clocks(swarm: SwarmAccess) -> ClocksReport:
    asked = await roll_call(swarm)
    clocks = {
        name: {**status.progress, **({status.actor: status.issued} if status.actor and status.issued else {})}
        for name, status in asked.answers.items()
    }
    latest: dict[str, int] = {}
    for clock in clocks.values():
        for actor, counter in clock.items():
            latest[actor] = max(counter, latest.get(actor, 0))
    total = sum(latest.values())
    replicas = [
        ReplicaClock(name, status.actor, clocks[name], total - sum(clocks[name].values()), status.lag_seconds)
        for name, status in asked.answers.items()
    ]
    converged = not asked.unreachable and not any(replica.behind for replica in replicas)
    return ClocksReport(converged, latest, replicas, placement(swarm), list(asked.unreachable), dict(asked.unreachable))


async def inspect_pending(swarm: SwarmAccess) -> PendingReport:
    asked = await swarm.ask_all(lambda admin: admin.pending())
    require_some(asked.answers, asked.unreachable)
    runs = [
        PendingRun(name, run.actor, run.first, run.last, run.last - run.first + 1, run.w, run.since, list(run.keys))
        for name, pending in asked.answers.items()
        for run in pending
    ]
    return PendingReport(sum(run.writes for run in runs), runs, list(asked.unreachable), dict(asked.unreachable))
