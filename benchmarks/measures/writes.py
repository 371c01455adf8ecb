"""How many writes are acknowledged in a second, and how long one takes."""

import time
from collections.abc import Sequence
from functools import partial

from benchmarks.failures import check_totals
from benchmarks.load import WRITERS, DistinctValues, HotCounter, HotUpdate, Job, at_pace, flat_out, percentiles
from benchmarks.results import Row, Target, at_least, at_most
from benchmarks.session import Sample, Session
from benchmarks.systems.etcd import etcd
from benchmarks.systems.postgres import postgres
from benchmarks.systems.swarm import COUNTER, swarm
from benchmarks.systems.valkey import valkey

PER_AGENT, PER_SERVER = "a replica per agent", "a replica per server"
ONE_ROW, SHARDED = "PG3, one row", "PG3, sharded"
PACE = 500
BATCH = 32

STORES = {
    PER_AGENT: partial(swarm, replicas="per-agent"),
    PER_SERVER: partial(swarm, replicas="per-server"),
    "PG3": postgres,
    ONE_ROW: postgres,
    SHARDED: partial(postgres, shards=WRITERS),
    "Valkey": valkey,
    "etcd": etcd,
}

Pairing = tuple[str, str, Target | None]


async def hot_counter(session: Session) -> list[Row]:
    pairings = [
        (PER_AGENT, ONE_ROW, at_least(2.7)),
        (PER_AGENT, "etcd", None),
        (PER_SERVER, ONE_ROW, None),
        (PER_SERVER, SHARDED, at_least(2.2)),
        (PER_SERVER, "Valkey", at_least(0.9)),
        (PER_SERVER, "etcd", at_least(25)),
    ]
    return await rates(session, "one hot counter", HotCounter, pairings)


async def hot_update(session: Session) -> list[Row]:
    async def sample(name: str, is_sharded: bool = False) -> Sample:
        async with STORES[name](session) as store:
            if is_sharded:
                await store.clients[0].shard(COUNTER, "counter", w="all")
            figures = await flat_out(job := HotUpdate(store), session.seconds)
            return figures | {"least_share": min(job.by_writer) * WRITERS / job.acknowledged}

    sharded = f"{PER_SERVER}, once sharded"
    contenders = {name: partial(sample, name) for name in (PER_SERVER, "PG3", PER_AGENT, "etcd")}
    series = await session.interleave(contenders | {sharded: partial(sample, PER_SERVER, True)})
    rates = {name: figures["per_second"] for name, figures in series.items()}
    pairings = [(PER_SERVER, "PG3", 1), (PER_SERVER, "etcd", 5), (PER_AGENT, "PG3", 0.5), (sharded, "PG3", 12)]
    half = Target("at least", 0.5, of="ours")
    return [
        *(
            Row(f"a hot `update`, {ours}", "writes/s", rates[ours], peer, rates[peer], at_least(n))
            for ours, peer, n in pairings
        ),
        *(
            Row(f"a hot `update`, {ours}: the slowest agent", "of its share", series[ours]["least_share"], target=half)
            for ours in (PER_SERVER, PER_AGENT)
        ),
    ]


async def lone_update(session: Session) -> list[Row]:
    """One agent at a time, each on a key of its own. PG3 has a row for each."""
    get_and_put = "our `get` and `put`"

    async def sample(name: str, way: str) -> Sample:
        async with STORES[name](session) as store:
            add_one = store.get_and_put_own if way == get_and_put else store.update_own
            latencies, ends = [], time.perf_counter() + session.seconds
            while time.perf_counter() < ends:
                for writer in range(WRITERS):
                    began = time.perf_counter()
                    await add_one(writer)
                    latencies.append(time.perf_counter() - began)
            await store.settle()
            check_totals("each agent's own key", len(latencies) // WRITERS, await store.own_totals())
            return percentiles(latencies)

    contenders = {name: partial(sample, name, "update") for name in (PER_SERVER, "PG3", PER_AGENT)}
    series = await session.interleave(contenders | {get_and_put: partial(sample, PER_SERVER, get_and_put)})
    pairings = [(PER_SERVER, "PG3", at_most(3)), (PER_SERVER, get_and_put, at_most(2)), (PER_AGENT, "PG3", None)]
    return [
        Row(f"an uncontended `update`, {ours}: p50", "ms", series[ours]["p50_ms"], peer, series[peer]["p50_ms"], goal)
        for ours, peer, goal in pairings
    ]


async def distinct_values(session: Session) -> list[Row]:
    pairings = [
        (PER_AGENT, "PG3", at_least(0.2)),
        (PER_SERVER, "PG3", at_least(1.1)),
        (PER_SERVER, "etcd", None),
    ]
    return await rates(session, "distinct values", DistinctValues, pairings)


async def pipelined(session: Session) -> list[Row]:
    pairings = [(PER_AGENT, SHARDED, None), (PER_SERVER, SHARDED, None), (PER_SERVER, "Valkey", None)]
    rows = await rates(session, "one hot counter", HotCounter, pairings, BATCH)
    return rows + await rates(session, "distinct values", DistinctValues, [(PER_SERVER, "PG3", at_least(0.5))], BATCH)


async def paced(session: Session) -> list[Row]:
    async def sample(name: str) -> Sample:
        async with STORES[name](session) as store:
            return await at_pace(HotCounter(store), PACE, session.seconds, lambda: store.pids)

    series = await session.interleave({name: partial(sample, name) for name in (ONE_ROW, PER_AGENT, SHARDED)})

    def row(what: str, figure: str, unit: str, peer: str, target: Target | None = None) -> Row:
        label = f"{PACE} counter writes/s, 50 replicas: {what}"
        return Row(label, unit, series[PER_AGENT][figure], peer, series[peer][figure], target)

    return [
        *(row("p50", "p50_ms", "ms", peer, at_most(2)) for peer in (ONE_ROW, SHARDED)),
        *(row("p99", "p99_ms", "ms", peer) for peer in (ONE_ROW, SHARDED)),
        row("CPU", "cores", "core", ONE_ROW, at_most(2.4)),
    ]


async def rates(session: Session, what: str, job: type[Job], pairings: Sequence[Pairing], batch: int = 1) -> list[Row]:
    async def sample(name: str) -> Sample:
        async with STORES[name](session) as store:
            return await flat_out(job(store, batch), session.seconds)

    series = await session.interleave({name: partial(sample, name) for pairing in pairings for name in pairing[:2]})
    rate = {name: figures["per_second"] for name, figures in series.items()}
    rows = [Row(f"{what}, {ours}", "writes/s", rate[ours], peer, rate[peer], goal) for ours, peer, goal in pairings]
    # Three copies acknowledge a write. This shows whether the other 47 kept up, or the rate was bought on credit.
    if PER_AGENT in series:
        rows.append(Row(f"{what}: all 50 have caught up after", "ms", series[PER_AGENT]["catch_up_ms"]))
    return rows
