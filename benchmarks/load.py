"""The jobs that writers do, and the two ways of driving them: flat out, or at a set pace."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, Protocol

from benchmarks.failures import WrongTotal, check_totals
from benchmarks.session import Sample
from benchmarks.usage import CpuMeter

WRITERS = 50
VALUE_BYTES = 200
WARM_UP = 0.5


class Store(Protocol):
    """Writers are numbered from 0. A write returns once it is on three disks."""

    def incr(self, writer: int) -> Awaitable[object]: ...

    def update(self, writer: int) -> Awaitable[object]:
        """Read the counter, add 1 in the client, and write it back, atomically."""

    def put(self, writer: int, key: str, value: bytes) -> Awaitable[object]: ...

    def get(self, writer: int, key: str) -> Awaitable[bytes]: ...

    async def settle(self) -> None:
        """Wait until every copy shows what was acknowledged."""

    async def counter_by_copy(self) -> dict[str, int]: ...

    async def keys_by_copy(self) -> dict[str, int]: ...


class Job:
    """It counts what was acknowledged, to hold the store to it. A `batch` needs `incr_many` or `put_many`."""

    def __init__(self, store: Store, batch: int = 1) -> None:
        self.store = store
        self.batch = batch
        self.acknowledged = 0

    async def step(self, writer: int) -> None:
        raise NotImplementedError

    async def check(self) -> None:
        raise NotImplementedError


class HotCounter(Job):
    async def step(self, writer: int) -> None:
        await (self.store.incr(writer) if self.batch == 1 else self.store.incr_many(writer, self.batch))
        self.acknowledged += self.batch

    async def check(self) -> None:
        check_totals("the counter", self.acknowledged, await self.store.counter_by_copy())


class HotUpdate(HotCounter):
    def __init__(self, store: Store, batch: int = 1) -> None:
        super().__init__(store, batch)
        self.by_writer = [0] * WRITERS

    async def step(self, writer: int) -> None:
        await self.store.update(writer)
        self.acknowledged += 1
        self.by_writer[writer] += 1


class DistinctValues(Job):
    async def step(self, writer: int) -> None:
        if self.batch == 1:
            await self.store.put(writer, *_new_pair())
        else:
            await self.store.put_many(writer, [_new_pair() for _ in range(self.batch)])
        self.acknowledged += self.batch

    async def check(self) -> None:
        check_totals("the number of keys", self.acknowledged, await self.store.keys_by_copy())


class Reads(Job):
    """Of one value for each reader. Every answer is compared with what was put."""

    pairs: list[tuple[str, bytes]]

    @classmethod
    async def prepared(cls, store: Store) -> "Reads":
        job = cls(store)
        job.pairs = [_new_pair() for _ in range(WRITERS)]
        for reader, pair in enumerate(job.pairs):
            await store.put(reader, *pair)
        await store.settle()
        return job

    async def step(self, writer: int) -> None:
        key, value = self.pairs[writer]
        if await self.store.get(writer, key) != value:
            raise WrongTotal(f"{key} was not read as it was put")
        self.acknowledged += 1

    async def check(self) -> None:
        check_totals("the number of keys", len(self.pairs), await self.store.keys_by_copy())


def _new_pair() -> tuple[str, bytes]:
    """Random, so that keys land all over an index and values don't compress."""
    return f"values/{random.getrandbits(80):020x}", random.randbytes(VALUE_BYTES)


async def flat_out(job: Job, seconds: float, writers: int = WRITERS) -> Sample:
    """Each writer starts a write as soon as its last is acknowledged."""
    is_running = True

    async def keep_writing(writer: int) -> None:
        while is_running:
            await job.step(writer)

    async def time_them() -> float:
        nonlocal is_running
        await asyncio.sleep(WARM_UP)
        start, before = time.perf_counter(), job.acknowledged
        await asyncio.sleep(seconds)
        is_running = False
        return (job.acknowledged - before) / (time.perf_counter() - start)

    rate, *_ = await together([time_them(), *map(keep_writing, range(writers))])
    stopped = time.perf_counter()
    await job.store.settle()
    catch_up = time.perf_counter() - stopped
    await job.check()
    return {"per_second": rate, "catch_up_ms": catch_up * 1000}


async def at_pace(job: Job, rate: float, seconds: float, pids: Callable[[], Sequence[int]]) -> Sample:
    """Poisson arrivals, the same for every store. A write that must queue behind another counts that wait."""
    await together(map(job.step, range(WRITERS)))
    meter, start = CpuMeter(pids()), time.perf_counter()
    latencies = []

    async def keep_pace(writer: int) -> None:
        chance, due = random.Random(writer), start
        while (due := due + chance.expovariate(rate / WRITERS)) < start + seconds:
            began = due
            if (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(early)
                began = time.perf_counter()  # the timer's lateness is not the store's
            await job.step(writer)
            latencies.append(time.perf_counter() - began)

    await together(map(keep_pace, range(WRITERS)))
    sample = {"cores": meter.cores(), "per_second": len(latencies) / (time.perf_counter() - start)}
    await job.store.settle()
    await job.check()
    return percentiles(latencies) | sample


def percentiles(seconds: Sequence[float]) -> Sample:
    ordered = sorted(seconds)
    return {f"p{rank}_ms": ordered[len(ordered) * rank // 100] * 1000 for rank in (50, 99)}


async def together(work: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Like `gather`, but a failure stops the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
