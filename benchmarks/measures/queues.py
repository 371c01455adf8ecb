"""Taking and finishing tasks, flat out, from a short queue and a long one."""

import random
import time
from functools import partial

from benchmarks.failures import Failed
from benchmarks.load import VALUE_BYTES, WRITERS, together
from benchmarks.results import Row, at_least
from benchmarks.session import Sample, Session
from benchmarks.systems.postgres import postgres
from benchmarks.systems.swarm import swarm

TAKEN, WAITING = 10_000, 100_000
OURS, LONG, PEER = "a replica per server", f"with {WAITING:,} more waiting", "PG3, SKIP LOCKED"


async def take_and_finish(session: Session) -> list[Row]:
    taken = max(WRITERS, session.scaled(TAKEN))

    async def sample(name: str) -> Sample:
        left = session.scaled(WAITING) if name == LONG else 0
        async with postgres(session) if name == PEER else swarm(session, "per-server") as store:
            await store.fill_queue([random.randbytes(VALUE_BYTES) for _ in range(WRITERS + taken + left)])
            await store.settle()
            ids = await together(map(store.take_and_finish, range(WRITERS)))
            turns, start = iter(range(taken)), time.perf_counter()

            async def work(worker: int) -> None:
                for _ in turns:
                    ids.append(await store.take_and_finish(worker))

            await together(map(work, range(WRITERS)))
            rate = taken / (time.perf_counter() - start)
            await store.settle()
            if len(set(ids) - {None}) != WRITERS + taken or await store.tasks_left() != left:
                raise Failed(f"{name} lost a task, or handed one out twice.")
            return {"tasks_per_second": rate}

    series = await session.interleave({name: partial(sample, name) for name in (OURS, PEER, LONG)})
    rates = {name: figures["tasks_per_second"] for name, figures in series.items()}
    return [
        Row(f"take and finish a task, {OURS}", "tasks/s", rates[OURS], PEER, rates[PEER], at_least(0.5)),
        Row(f"take and finish a task, {LONG}", "tasks/s", rates[LONG], "with none", rates[OURS], at_least(0.9)),
    ]
