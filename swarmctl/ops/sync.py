"""`swarmctl sync`: check the stores, and have every replica get what the others hold."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from swarmctl.api.sync import PullTotals, Side, SyncPlan, gather, sync
from swarmctl.client.admin import ReplicaAdmin
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import Unavailable
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.ops.targets import require_some, roll_call

Step = Callable[[str], None]
T = TypeVar("T")


@frozen
class SyncReport:
    converged: bool
    repaired: int
    """Slots, over all replicas. A dry run gives a lower bound."""
    repaired_by_replica: dict[str, int]
    damaged: dict[str, int]
    """Rows that failed their checksums, by replica."""
    replicas: list[str]
    """Those that took part: in a partition, the largest side."""
    unreachable: list[str]
    causes: dict[str, str]
    dry_run: bool


async def sync_swarm(
    swarm: SwarmAccess, dry_run: bool = False, deep: bool = False, step: Step = lambda text: None
) -> SyncReport:
    step("Checking the stores")
    # Verifying mends what it finds, so a dry run only asks who is there.
    damaged: dict[str, int] = {}
    if dry_run:
        present = await swarm.ask_all(lambda admin: admin.status())
        waiting, causes = list(present.answers), dict(present.unreachable)
    else:
        verified = await swarm.ask_all(lambda admin: admin.verify(deep))
        waiting, causes = list(verified.answers), dict(verified.unreachable)
        damaged = {name: rows for name, rows in verified.answers.items() if rows}
    require_some(waiting, causes)

    step(f"Bringing {len(waiting)} replicas level")
    sides = await _run(swarm, sync(swarm.config, frozenset(swarm.cut), waiting, dry_run))
    largest = max(sides, key=lambda side: len(side.replicas))
    for side in sides:
        for name in sorted({*side.replicas, *side.failures} - {*largest.replicas}):
            reason = largest.failures.get(name) or side.failures.get(name)
            causes.setdefault(name, reason or f"{name} is cut off from {largest.pivot}.")
    repaired = sum((side.repaired for side in sides), Counter[str]())
    return SyncReport(
        converged=not causes and not (dry_run and repaired),
        repaired=repaired.total(),
        repaired_by_replica=dict(repaired),
        damaged=damaged,
        replicas=largest.replicas,
        unreachable=[name for name in swarm.config.by_name if name in causes],
        causes=causes,
        dry_run=dry_run,
    )


async def collect_on(swarm: SwarmAccess, pivot: str, peers: Sequence[str], step: Step) -> Side:
    step(f"Collecting writes on {pivot}")
    return await _run(swarm, gather(swarm.config, frozenset(swarm.cut), pivot, peers, dry_run=False))


async def _run(swarm: SwarmAccess, plan: SyncPlan[T]) -> T:
    async def pull(name: str) -> int:
        return await (await swarm.admin(pulls[name].replica)).call_patiently(pulls[name].request)

    try:
        pulls = next(plan)
        while True:
            slots, failures = await attempt_each(pulls, pull)
            pulls = plan.send(PullTotals(slots, {name: str(failure) for name, failure in failures.items()}))
    except StopIteration as finished:
        return cast(T, finished.value)


@frozen
class Pivot:
    """One replica that stands for the swarm: it has passed its checksums, and pulled from all that it can reach."""

    admin: ReplicaAdmin
    causes: dict[str, str]
    """The replicas that it could not pull from. It may lack writes that only they hold."""


async def filled_pivot(swarm: SwarmAccess, step: Step, *, deep: bool = False, steady: bool = False) -> Pivot:
    """`deep` has every row of its store checked. `steady` picks the same one each time, rather than the fullest."""
    present = await roll_call(swarm)
    in_order = sorted(present.answers.values(), key=lambda status: status.name)
    for status in sorted(in_order, key=lambda each: _fitness(swarm, each)[: -1 if steady else None], reverse=True):
        step(f"Checking the store of {status.name}")
        admin = await swarm.admin(status.name)
        if not await admin.verify(deep):
            peers = [name for name in present.answers if name != status.name]
            side = await collect_on(swarm, status.name, peers, step)
            return Pivot(admin, {**present.unreachable, **side.failures})
    raise Unavailable("Every replica that answers has damaged rows. Run `swarmctl sync --deep`, then try again.")


def _fitness(swarm: SwarmAccess, status: ReplicaStatus) -> tuple[int, ...]:
    """In a partition, the larger side wins. An import deletes as one of its agents."""
    can_store = not status.storage_error and not status.draining
    sees = sum(member.state == "alive" for member in status.members)
    return can_store, sees, status.synced, bool(swarm.member(status.name).agents), sum(status.progress.values())
