"""Promise 22 for queues: bystanders keep short leases while the proposer is killed with a million tasks queued."""

import asyncio
import os
import signal
import time

import swarmctl
from benchmarks.failures import Failed
from benchmarks.processes import timed, until
from benchmarks.results import Row, Target
from benchmarks.session import Sample, Session
from benchmarks.systems.swarm import QUEUE, Swarm, swarm
from benchmarks.usage import peak_mib
from swarmctl.model.slots.clock import replica_of
from swarmctl.model.swarm.status import ReplicaStatus

QUEUED = 1_000_000
TTL = 4.0
_FILLED_AT_ONCE = 50_000
_WATCHED_FOR = 3 * TTL


async def failover(session: Session) -> list[Row]:
    queued = session.scaled(QUEUED)

    async def sample() -> Sample:
        async with swarm(session, "per-server", agents=3) as store:
            for first in range(0, queued, _FILLED_AT_ONCE):
                await store.fill_queue([b"work"] * min(_FILLED_AT_ONCE, queued - first))
            await store.settle()
            return await _kill_proposer(store, queued)

    figures = (await session.interleave({"failover": sample}, rounds=1))["failover"]
    return [
        Row(f"least left of a {TTL:.0f} s lease in a failover, with {queued:,} tasks", "s", figures["least_left"]),
        Row("from the kill to the next take", "s", figures["first_take"], target=Target("at most", 5, "ours")),
        Row("`queue show`, after it", "ms", figures["show"]),
        Row("a decider's peak memory", "MiB", figures["memory"]),
    ]


async def _kill_proposer(store: Swarm, queued: int) -> Sample:
    doomed = await _proposer(store)
    bystander, worker = (client for name, client in store.client_by_replica.items() if name != doomed.name)
    claim, task = await bystander.claim("bystander", TTL), await worker.queue(QUEUE).take(TTL)
    if not (claim and task):
        raise Failed("The bystanders got no leases.")
    least_left = TTL

    async def watch() -> None:
        nonlocal least_left
        for _ in range(int(_WATCHED_FOR / 0.02)):
            least_left = min(least_left, claim.remaining, task.remaining)
            await asyncio.sleep(0.02)

    try:
        async with claim, task:
            await asyncio.sleep(TTL / 3 - 0.1)  # just before their renewals, when they have the least in hand
            os.kill(doomed.pid, signal.SIGKILL)
            killed_at, watching = time.monotonic(), asyncio.create_task(watch())
            await until(lambda: store.take_and_finish(store.clients.index(worker)), "a take", [swarmctl.Unavailable])
            first_take = time.monotonic() - killed_at
            show, _ = await asyncio.to_thread(timed, *store.command("queue", "show", QUEUE))
            await watching
    except swarmctl.LeaseLost as error:
        raise Failed(f"A bystander lost its lease: {error}") from None
    if (await worker.queue(QUEUE).counts()).unfinished != queued - 2:
        raise Failed("The failover lost a task, or brought one back.")
    memory = max(peak_mib(pid) for pid in store.pids if pid != doomed.pid)
    return {"least_left": least_left, "first_take": first_take, "show": show, "memory": memory}


async def _proposer(store: Swarm) -> ReplicaStatus:
    """Only the proposer writes a lease, so it is the replica whose actor moves on."""
    before = await store.statuses()
    await (await store.clients[0].claim("probe", wait=30)).release()
    await store.settle()
    after = await store.statuses()
    actor = max(after[0].progress, key=lambda name: after[0].progress[name] - before[0].progress.get(name, 0))
    return next(status for status in after if status.name == replica_of(actor))
