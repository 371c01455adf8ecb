"""A swarm with a long past beside a new one with the same live data, and what watchers cost a replica."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median

import swarmctl
from benchmarks.failures import Failed
from benchmarks.load import WRITERS, together
from benchmarks.processes import until
from benchmarks.results import Row, Target, at_most
from benchmarks.session import Sample, Session, note
from benchmarks.systems.swarm import PATIENCE, Swarm, commit, swarm
from benchmarks.usage import peak_mib
from swarmctl.model.limits import VALUE_BYTES
from swarmctl.protocol.forgetting.rounds import COLLECT_EVERY
from tests.sim.cluster import Cluster, swarm_config

_LIVE_KEYS = 100
_BATCH = 100
_TRIES = 50
_NEW = "a new swarm"
_WATCHERS = 200


async def deleted(session: Session, usual: int = 100_000) -> list[Row]:
    count = session.scaled(usual)
    async with swarm(session, "per-server") as new, swarm(session, "per-server") as old:
        for started in (new, old):
            await started.put_many(0, [(f"tasks/{n:02x}", random.randbytes(200)) for n in range(_LIVE_KEYS)])
        batches, start = iter(range(count // _BATCH)), time.perf_counter()

        async def work(writer: int) -> None:
            for _ in batches:
                await _finish_tasks(old, writer)

        await together(map(work, range(4)))
        note(f"  Put, claimed and deleted {count:,} keys in {time.perf_counter() - start:.0f} s")

        async def is_collected() -> bool:
            return not any(status.uncollected for status in await old.statuses())

        await asyncio.sleep(2 * COLLECT_EVERY)
        await until(is_collected, "the tombstones to be collected", seconds=PATIENCE)
        await asyncio.sleep(5)  # the files shrink a little at each tick
        series = await session.interleave({_NEW: partial(_reads, new), "old": partial(_reads, old)})
    label, ours, theirs = f"after {count:,} finished tasks", series["old"], series[_NEW]
    allowed = Target("at most", 2 * max(theirs["mib"]) + 10, "ours")
    return [
        *(Row(f"{label}: `{op}`", "ms", ours[op], _NEW, theirs[op], at_most(1.5)) for op in ("keys", "scan", "get")),
        Row(f"{label}: the largest store, with its WAL", "MiB", ours["mib"], _NEW, theirs["mib"], allowed),
    ]


async def reboots(session: Session) -> list[Row]:
    """In the simulator, where a reboot takes no time. It runs the real protocol and store; CPU is of all replicas."""
    count = session.scaled(300)
    clusters = {_NEW: _aged(count, reboots=False), "old": _aged(count, reboots=True)}

    async def sample(cluster: Cluster) -> Sample:
        client = cluster.client("r1")
        cursor = client.entries("events", last=1).cursor
        return {
            "CPU of a `put`": _cpu_ms(partial(client.put, "plan", 1), tries=3000),
            "CPU of an `incr`": _cpu_ms(partial(client.incr, "total")),
            "CPU of a counter's `get`": _cpu_ms(partial(client.get, "total")),
            "CPU of `entries`, with nothing new": _cpu_ms(partial(client.entries, "events", cursor=cursor)),
            "CPU of `entries(last=20)`": _cpu_ms(partial(client.entries, "events", last=20)),
            "CPU of a log's `get`": _cpu_ms(partial(client.get, "events"), tries=10),
            "CPU of an `append`": _cpu_ms(partial(client.append, "notes", 1)),
            "a register's context": len(client.get("plan").context),
            "a counter's context": len(client.get("total").context),
            "a log's context": len(client.get("events").context),
            "a log's cursor": len(cursor),
        }

    def row(name: str) -> Row:
        unit = "ms" if name.startswith("CPU") else "bytes"
        target = {"CPU of a `put`": at_most(1.25), "a register's context": at_most(1)}.get(name)
        label = f"after {count} reboots of 6 replicas: {name}"
        return Row(label, unit, series["old"][name], _NEW, series[_NEW][name], target)

    series = await session.interleave({name: partial(sample, cluster) for name, cluster in clusters.items()})
    for cluster in clusters.values():
        cluster.close()
    return list(map(row, series["old"]))


async def watchers(session: Session) -> list[Row]:
    value = random.randbytes(VALUE_BYTES - 16)
    async with swarm(session, "per-server") as started:
        writer, ready = started.clients[0], asyncio.Semaphore(0)
        await commit(await writer.put("watched/ready", True, w="all"))

        async def watch() -> None:
            async with swarmctl.connect_async(writer.agent, started.inventory) as client:
                async for read in client.watch("watched/"):
                    if read.value == value:
                        return
                    ready.release()

        watching = asyncio.gather(*(watch() for _ in range(_WATCHERS)))
        for _ in range(_WATCHERS):
            await ready.acquire()
        await commit(await writer.put("watched/large", value))
        await watching
        replica = started.access.member(writer.agent).name
        peak = peak_mib(next(status.pid for status in await started.statuses() if status.name == replica))
        short, long = [await _follow(started, session.scaled(length)) for length in (1000, 100_000)]
    return [
        Row(f"{_WATCHERS} watchers of 4 MiB: the replica's peak", "MiB", [peak], target=Target("at most", 150, "ours")),
        Row("an append reaches a watcher of 100,000 entries", "ms", [long], "1,000 entries", [short]),
    ]


async def _finish_tasks(started: Swarm, writer: int) -> None:
    client, keys = started.clients[writer % WRITERS], [f"tasks/{random.getrandbits(80):020x}" for _ in range(_BATCH)]
    await started.put_many(writer, [(key, random.randbytes(200)) for key in keys])

    async def claim(key: str) -> None:
        for _ in range(5):
            try:
                if lease := await client.claim(key, ttl=600, wait=10):
                    return await lease.release()
            except swarmctl.Unavailable as error:
                note(f"  Claiming again: {error}")
        raise Failed(f"{key} could not be claimed.")

    await together(map(claim, keys))
    batch = client.batch()
    for key in keys:
        batch.delete(key)
    await commit(*await batch.send())


async def _reads(started: Swarm) -> Sample:
    client = started.clients[0]

    async def scan() -> None:
        if (found := len([read async for read in client.scan("tasks/")])) != _LIVE_KEYS:
            raise Failed(f"A scan found {found} keys, and {_LIVE_KEYS} are live.")

    return {
        "keys": await _median_ms(partial(client.keys, "tasks/")),
        "scan": await _median_ms(scan),
        "get": await _median_ms(partial(client.get, "tasks/00")),
        "mib": max(_store_mib(status.store) for status in await started.statuses()),
    }


def _store_mib(path: str) -> float:
    return sum(file.stat().st_size for file in Path(path).parent.glob("store.sqlite3*")) / 2**20


def _aged(rounds: int, *, reboots: bool) -> Cluster:
    """In each round, every replica writes every key."""
    cluster = Cluster(swarm_config(6)).start()

    def write(w: str | None = None) -> None:
        for replica in cluster:
            client = cluster.client(replica.name)
            client.put("plan", 0, w=w)
            client.incr("total", w=w)
            client.append("events", 0, w=w)
            client.append("notes", 0, w=w)

    for _ in range(rounds):
        for replica in cluster if reboots else ():
            replica.power_off()
        cluster.start()
        write()
        cluster.run(5)
    for _ in range(2):
        cluster.run(3 * COLLECT_EVERY)
        write("all")
    cluster.run(3 * COLLECT_EVERY)
    return cluster


def _cpu_ms(once: Callable[[], object], tries: int = 10 * _TRIES) -> float:
    start = time.process_time()
    for _ in range(tries):
        once()
    return 1000 * (time.process_time() - start) / tries


async def _follow(started: Swarm, length: int) -> float:
    client, key = started.clients[0], f"log-{length}/events"
    for _ in range(0, length, 1000):
        batch = client.batch()
        for number in range(1000):
            batch.append(key, {"step": number})
        await commit(*await batch.send())
    reads = client.watch(key)
    await anext(reads)

    async def append() -> None:
        await client.append(key, {"step": -1})
        await anext(reads)

    try:
        return await _median_ms(append)
    finally:
        await reads.aclose()


async def _median_ms(once: Callable[[], Awaitable[object]]) -> float:
    taken = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        await once()
        taken.append(1000 * (time.perf_counter() - start))
    return median(taken)
