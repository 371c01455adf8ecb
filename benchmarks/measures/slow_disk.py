"""Writes, and reads among them, on a disk whose fsync takes as long as a rented server's."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from benchmarks.load import DistinctValues, HotCounter, Job, Reads, at_pace, flat_out, percentiles
from benchmarks.measures.writes import PACE, PER_SERVER, SHARDED, STORES
from benchmarks.processes import REPOSITORY, program, run
from benchmarks.results import Row, Target, at_least
from benchmarks.session import Sample, Session

FSYNC_MS = 2
_READ_EVERY = 0.005


async def slow_disk(session: Session) -> list[Row]:
    async def rate(name: str, job: type[Job]) -> Sample:
        async with STORES[name](session) as store:
            return await flat_out(job(store), session.seconds)

    async def reads_among_writes(*, is_paced: bool) -> Sample:
        async with STORES[PER_SERVER](session) as store:
            reads, job, latencies = await Reads.prepared(store), HotCounter(store), []
            load = at_pace(job, PACE, session.seconds, list) if is_paced else flat_out(job, session.seconds)
            writing, ends = asyncio.create_task(load), time.perf_counter() + session.seconds
            while (began := time.perf_counter()) < ends:
                await reads.step(len(latencies) % len(store.clients))
                latencies.append(time.perf_counter() - began)
                await asyncio.sleep(_READ_EVERY)
            await writing
            return percentiles(latencies)

    contests = {"a hot counter": (HotCounter, SHARDED), "distinct values": (DistinctValues, "PG3")}
    loads = {f"{PACE} increments a second": True, "increments flat out": False}
    contenders = {
        f"{what}, {name}": partial(rate, name, job)
        for what, (job, peer) in contests.items()
        for name in (PER_SERVER, peer)
    }
    contenders |= {load: partial(reads_among_writes, is_paced=is_paced) for load, is_paced in loads.items()}
    with _slow_fsync(session):
        series = await session.interleave(contenders)
    label, rows = f"with a {FSYNC_MS} ms fsync", []
    for what, (_, peer) in contests.items():
        ours, theirs = (series[f"{what}, {name}"]["per_second"] for name in (PER_SERVER, peer))
        rows.append(Row(f"{label}: {what}, {PER_SERVER}", "writes/s", ours, peer, theirs, at_least(1)))
    one_fsync = Target("at most", FSYNC_MS, of="ours")
    return rows + [
        Row(f"{label}: p99 of another key's `get`, among {load}", "ms", series[load]["p99_ms"], target=one_fsync)
        for load in loads
    ]


@contextmanager
def _slow_fsync(session: Session) -> Iterator[None]:
    """For the programs that are started meanwhile."""
    compiler, library = program("cc", "On Debian: `apt install gcc`."), session.folder / "slow_fsync.so"
    options = ("-shared", "-fPIC", f"-DDELAY_MICROSECONDS={FSYNC_MS * 1000}", "-o", library)
    run(compiler, *options, REPOSITORY / "benchmarks" / "slow_fsync.c", "-ldl")
    library.chmod(0o755)
    with patch.dict(os.environ, LD_PRELOAD=str(library)):
        yield
