"""The same work on two swarms, one with ten times the data of the other. Each has a replica per server."""

import asyncio
import random
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.failures import Failed, check_totals
from benchmarks.load import WRITERS, DistinctValues, HotCounter, Job, percentiles, together
from benchmarks.processes import run, until
from benchmarks.results import Row, Target, at_most
from benchmarks.session import Sample, Series, Session, note
from benchmarks.systems.swarm import PATIENCE, Swarm, commit, swarm
from benchmarks.usage import QUIET_BEFORE_IDLE, TrafficMeter, at_rest, peak_mib
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.slots.clock import covers
from swarmctl.ops.inspect.contention import report_on_swarm
from swarmctl.ops.keys.rollup import roll_up
from swarmctl.ops.sync import sync_swarm
from swarmctl.replica.contention.store import ContentionStore

FLAT = at_most(1.25)
"""What "does not grow" allows for noise, and for a deeper B-tree."""

_USUAL_ITEMS = 100_000
_LOG = "events/llm"
_TOKENS = 3
_RULE = {"log": _LOG, "every": "1d", "window": "1h", "by": ["model"], "measure": ["tokens"]}
_DAY = 86400
_BURST_SECONDS, _BURST_WRITES = 600, 200
_TRIES = 9

_FIGURES: dict[str, tuple[str, str, Target | None]] = {
    "p50_ms": ("a write, p50", "ms", FLAT),
    "p99_ms": ("a write, p99", "ms", None),
    "cores": ("idle CPU", "core", FLAT),
    "sent_bytes_per_second": ("idle gossip", "bytes/s", FLAT),
    "sync_ms": ("`sync` with nothing to mend", "ms", FLAT),
    "rollup_ms": (f"a rollup of {WRITERS} new entries", "ms", FLAT),
    "report_ms": ("`contention-report` on all of it", "ms", None),
    "pss_mib": ("PSS of the three", "MiB", None),
    "disk_mib": ("a replica's disk", "MiB", None),
    "refill_seconds": ("a wiped replica catches up", "s", None),
    "refill_mib": ("its peak memory", "MiB", None),
}


class Appends(Job):
    async def step(self, writer: int) -> None:
        batch = self.store.clients[writer].batch()
        for _ in range(self.batch):
            batch.append(_LOG, {"model": f"model-{random.randrange(5)}", "tokens": _TOKENS})
        await commit(*await batch.send())
        self.acknowledged += self.batch

    async def check(self) -> None:
        await roll_up(self.store.access, _LOG)
        await self.store.settle()
        summaries = {name: await client.summary(_LOG, r=1) for name, client in self.store.client_by_replica.items()}
        tokens = {name: sum(row.measures["tokens"].sum for row in rows) for name, rows in summaries.items()}
        check_totals("the tokens rolled up", _TOKENS * self.acknowledged, tokens)


async def keys(session: Session) -> list[Row]:
    usual = session.scaled(_USUAL_ITEMS)
    async with _two_sizes(session, usual, "keys") as swarms:
        jobs = {name: await _filled(DistinctValues(started), size) for name, (started, size) in swarms.items()}
        rows = await _compare(session, jobs)
        return rows + _rows(await session.interleave({name: partial(_refill, job) for name, job in jobs.items()}, 1))


async def log_entries(session: Session) -> list[Row]:
    async def roll_up_a_few(job: Job) -> Sample:
        async def once() -> float:
            await together(map(job.step, range(WRITERS)))
            await job.store.settle()
            seconds, report = await _timed(roll_up(job.store.access, _LOG))
            check_totals("the entries", job.acknowledged, {"`rollup`": sum(row.count for row in report.logs[0].rows)})
            return seconds

        await job.check()  # rolls up what the latency sample appended
        return {"rollup_ms": await _median_ms(once)}

    async with _two_sizes(session, session.scaled(_USUAL_ITEMS), "log entries", rollups=[_RULE]) as swarms:
        jobs = {name: await _filled(Appends(started), size) for name, (started, size) in swarms.items()}
        for job in jobs.values():
            await job.check()
        return await _compare(session, jobs, roll_up_a_few)


async def contention_days(session: Session) -> list[Row]:
    async def report(job: Job) -> Sample:
        seconds, found = await _timed(report_on_swarm(job.store.access, time.time() - 14 * _DAY))
        check_totals("the writes", backdated[job.store] + job.acknowledged, {"the report": found.writes})
        return {"report_ms": seconds * 1000}

    async with _two_sizes(session, 1, "days of contention events") as swarms:
        backdated = {
            started: await _backdate(started, session.scaled(days * _DAY)) for started, days in swarms.values()
        }
        return await _compare(session, {name: HotCounter(started) for name, (started, _) in swarms.items()}, report)


@asynccontextmanager
async def _two_sizes(session: Session, usual: int, what: str, **fields: Any) -> AsyncIterator[dict[str, Any]]:
    """An empty swarm and the size that it is to have, by name; the smaller first."""
    async with AsyncExitStack() as exits:
        swarms = {}
        for size in (usual, 10 * usual):
            name = f"{size:,} {what.replace('days', 'day') if size == 1 else what}"
            swarms[name] = await exits.enter_async_context(swarm(session, "per-server", **fields)), size
        yield swarms


async def _filled(job: Job, size: int) -> Job:
    async def fill(writer: int) -> None:
        for _ in batches:
            await job.step(writer)

    job.batch = min(size, 500)
    batches, start = iter(range(size // job.batch)), time.perf_counter()
    await together(map(fill, range(6)))
    await job.store.settle()
    note(f"  Wrote {job.acknowledged:,} in {time.perf_counter() - start:.0f} s")
    job.batch = 1
    return job


async def _backdate(started: Swarm, seconds: int) -> int:
    """Fill the stopped replicas' contention logs through the code that keeps them. Returns the writes recorded."""
    stores = {status.name: Path(status.store) for status in await started.statuses()}
    run(*started.command("down", "--yes"))
    chance, now, writes = random.Random(1), time.time(), 0
    for name, store in stores.items():
        agents = started.access.member(name).agents
        with closing(ContentionStore(store.with_name("contention.sqlite3"))) as log:
            for start in range(int(now - seconds - _BURST_SECONDS), int(now - _BURST_SECONDS), _BURST_SECONDS):
                await asyncio.sleep(0)
                burst = []
                for number in range(_BURST_WRITES):
                    key = f"hot/{chance.randrange(10)}" if number % 2 else f"cold/{chance.getrandbits(40):x}"
                    depth = 1 + writes // 20 if number % 2 else 1
                    write = Attempt(start + number / 200, key, chance.choice(agents), "write", "register", "", depth)
                    burst += [write._replace(outcome="retry", depth=0), write] if number % 4 == 1 else [write]
                log.add(burst, start + 1)
                writes += _BURST_WRITES
            log.add([], now)
    run(*started.command("up"))
    started.pids = [status.pid for status in await started.statuses()]
    return writes


async def _compare(
    session: Session, jobs: Mapping[str, Job], also: Callable[[Job], Awaitable[Sample]] | None = None
) -> list[Row]:
    async def sample(job: Job) -> Sample:
        figures = await _write_latency(job, session.seconds / 2)
        await job.store.settle()
        await asyncio.sleep(QUIET_BEFORE_IDLE)
        traffic = TrafficMeter(job.store.pids)
        figures |= await at_rest(job.store.pids, session.seconds)
        figures["sent_bytes_per_second"] = traffic.bytes_per_second()
        figures["sync_ms"] = await _median_ms(partial(_sync, job.store))
        figures["disk_mib"] = max(status.disk_bytes for status in await job.store.statuses()) / 2**20
        return figures | (await also(job) if also else {})

    series = await session.interleave({name: partial(sample, job) for name, job in jobs.items()})
    for job in jobs.values():
        await job.store.settle()
        await job.check()
    return _rows(series)


def _rows(series: Series) -> list[Row]:
    usual, larger = series
    return [
        Row(f"{larger}: {label}", unit, series[larger][figure], usual, series[usual][figure], target)
        for figure, (label, unit, target) in _FIGURES.items()
        if figure in series[usual]
    ]


async def _refill(job: Job) -> Sample:
    """Wipe one replica, and time it from `up` until it holds everything again."""
    started, wiped = job.store, (await job.store.statuses())[-1]

    async def is_whole() -> bool:
        return covers((await started.statuses())[-1].progress, wiped.progress)

    await asyncio.to_thread(run, *started.command("down", "--yes"))  # meanwhile our connections see that they closed
    shutil.rmtree(Path(wiped.store).parent)
    start = time.perf_counter()
    run(*started.command("up"))
    await until(is_whole, "the wiped replica to catch up", seconds=PATIENCE)
    seconds = time.perf_counter() - start
    peak = peak_mib((await started.statuses())[-1].pid)
    await job.check()
    return {"refill_seconds": seconds, "refill_mib": peak}


async def _write_latency(job: Job, seconds: float) -> Sample:
    """One write at a time, with pauses, so that the samples add little to the data."""
    latencies, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        latencies.append((await _timed(job.step(len(latencies) % WRITERS)))[0])
        await asyncio.sleep(0.002)
    return percentiles(latencies)


async def _sync(started: Swarm) -> float:
    seconds, report = await _timed(sync_swarm(started.access))
    if not report.converged or report.repaired:
        raise Failed(f"`sync` should have found nothing to mend: {report}")
    return seconds


async def _median_ms(once: Callable[[], Awaitable[float]]) -> float:
    return percentiles([await once() for _ in range(_TRIES)])["p50_ms"]


async def _timed(work: Awaitable[Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    outcome = await work
    return time.perf_counter() - start, outcome
