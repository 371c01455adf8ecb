"""Promise 22 for keys: a bystander keeps a short lease while all of a very large key is decided on."""

import asyncio
import time
from collections.abc import Awaitable

import swarmctl
from benchmarks.failures import Failed
from benchmarks.results import Row
from benchmarks.session import Sample, Session
from benchmarks.systems.swarm import PATIENCE, Swarm, commit, swarm

MEMBERS = 200_000
TTL = 4.0
_FILLED_AT_ONCE = 5_000


async def large_keys(session: Session) -> list[Row]:
    members = session.scaled(MEMBERS)

    async def sample() -> Sample:
        async with swarm(session, "per-server", agents=3) as store:
            await store.clients[0].shard("map", "map")
            await _fill(store, members)
            return await _delete_and_undo(store, members)

    figures = (await session.interleave({"large": sample}, rounds=1))["large"]
    return [
        row
        for name, deed in (("delete", "a conditional delete of a set"), ("undo", "undoing the sharding of a map"))
        for row in (
            Row(f"{deed} of {members:,}", "s", figures[name]),
            Row(f"least left of a {TTL:.0f} s lease meanwhile", "s", figures[f"{name}_left"]),
            Row("longest write and fresh read meanwhile", "s", figures[f"{name}_wait"]),
        )
    ]


async def _fill(store: Swarm, members: int) -> None:
    for first in range(0, members, _FILLED_AT_ONCE):
        batch = store.clients[0].batch()
        for number in range(first, min(members, first + _FILLED_AT_ONCE)):
            batch.add("set", number)
            batch.set_field("map", f"f{number}", number)
        await commit(*await batch.send())
    await store.settle()


async def _delete_and_undo(store: Swarm, members: int) -> Sample:
    # The reader is a client of its own, and the bystander's loop does nothing but renew.
    with swarmctl.connect(store.clients[0].agent, store.inventory, timeout=PATIENCE) as client:
        context = await asyncio.to_thread(lambda: client.get("set").context)
        delete = await _beside_a_lease(store, asyncio.to_thread(client.delete, "set", if_match=context))
        undo = await _beside_a_lease(store, asyncio.to_thread(client.unshard, "map"))
        if client.get("set").exists or (read := client.get("map")).sharded or len(read.value) != members:
            raise Failed("The set is still there, or the map is not whole.")
    deeds = {"delete": delete, "undo": undo}
    return {name + suffix: figure for name, figures in deeds.items() for suffix, figure in figures.items()}


async def _beside_a_lease(store: Swarm, work: Awaitable[object]) -> Sample:
    """How long the work took, the least that was left of the lease, and how long others waited."""
    takeovers, least_left = await _takeovers(store), TTL
    if not (lease := await store.clients[1].claim("bystander", TTL, wait=30)):
        raise Failed("The bystander got no lease.")
    try:
        async with lease:
            began, working = time.monotonic(), asyncio.ensure_future(work)
            others = asyncio.create_task(_longest_wait(store, working))
            while not working.done():
                least_left = min(least_left, lease.remaining)
                await asyncio.sleep(0.02)
            seconds = time.monotonic() - began
            await working
            waited = await others
    except swarmctl.LeaseLost as error:
        raise Failed(f"The bystander lost its lease: {error}") from None
    if takeovers and await _takeovers(store) != takeovers:
        raise Failed("The proposer lost its place.")
    return {"": seconds, "_left": least_left, "_wait": waited}


async def _longest_wait(store: Swarm, working: asyncio.Future[object]) -> float:
    """For a write through the replica that does the work, and then a fresh read of it on another."""
    longest = 0.0
    while not working.done():
        began = time.monotonic()
        await commit(await store.clients[0].put("other", began))
        await store.clients[2].get("other", fresh=True)
        longest = max(longest, time.monotonic() - began)
        await asyncio.wait([working], timeout=3)
    return longest


async def _takeovers(store: Swarm) -> float:
    return sum(status.counters.get("takeovers", 0) for status in await store.statuses())
