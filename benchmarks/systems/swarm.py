"""A local swarm as shipped: started by `swarmctl up`, and written to through `swarmctl.connect_async`."""

import json
import random
import uuid
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import swarmctl
from benchmarks.failures import Failed
from benchmarks.load import WRITERS, together
from benchmarks.processes import SWARMCTL, run, until
from benchmarks.session import Session
from swarmctl.fleet.access import SwarmAccess, open_swarm
from swarmctl.fleet.inventory import load_inventory
from swarmctl.model.encoding.values import encode
from swarmctl.model.keys.tasks import NewTask
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.ops import queues

COUNTER = "counter"
QUEUE = "tasks"
PATIENCE = 300


@asynccontextmanager
async def swarm(session: Session, replicas: str, agents: int = WRITERS, **fields: Any) -> AsyncIterator["Swarm"]:
    """`replicas` is "per-agent" or "per-server". `fields` go into the inventory."""
    inventory = {
        "name": f"bench-{uuid.uuid4().hex[:8]}",
        "servers": dict.fromkeys(("s1", "s2", "s3"), "local"),
        "agents": {"count": agents, "replicas": replicas},
        "quorum": {"write": 3},
    }
    async with AsyncExitStack() as exits:
        path = exits.enter_context(session.scratch()) / "swarm.yaml"
        path.write_text(json.dumps(inventory | fields))
        exits.callback(run, *SWARMCTL, "down", "--purge", "--yes", "-i", path)
        run(*SWARMCTL, "up", "-i", path)
        access = await exits.enter_async_context(open_swarm(load_inventory(path)))
        clients = [await exits.enter_async_context(swarmctl.connect_async(agent, path)) for agent in access.agents]
        await together(client.members() for client in clients)
        started = Swarm(path, access, clients)
        started.pids = [status.pid for status in await started.statuses()]
        yield started


class Swarm:
    def __init__(self, inventory: Path, access: SwarmAccess, clients: Sequence[swarmctl.AsyncSwarm]) -> None:
        self.inventory = inventory
        self.access = access
        self.clients = clients
        self.pids: list[int] = []
        self.client_by_replica = {access.member(client.agent).name: client for client in clients}

    def command(self, *arguments: object) -> tuple[object, ...]:
        return (*SWARMCTL, *arguments, "-i", self.inventory)

    async def incr(self, writer: int) -> None:
        if not (receipt := await self.clients[writer].incr(COUNTER)).committed:
            await commit(receipt)

    async def update(self, writer: int, key: str = COUNTER) -> None:
        if not (receipt := await self.clients[writer].update(key, lambda n: n + 1, default=0)).committed:
            await commit(receipt)

    def update_own(self, writer: int) -> Awaitable[None]:
        return self.update(writer, f"own/{writer}")

    async def get_and_put_own(self, writer: int) -> None:
        read = await (client := self.clients[writer]).get(key := f"own/{writer}")
        await commit(await client.put(key, (read.value or 0) + 1, context=read.context))

    async def own_totals(self) -> dict[str, int]:
        return {read.key: read.value for read in await self.clients[-1].get_many([f"own/{n}" for n in range(WRITERS)])}

    async def adjust(self, writer: int, bound: int) -> int:
        if not (receipt := await self.clients[writer].adjust(COUNTER, 1, at_most=bound)).committed:
            await commit(receipt)
        return receipt.value

    async def transfer(self, writer: int, source: int, target: int) -> None:
        async def move(tx: swarmctl.AsyncTransaction) -> None:
            for key, step in ((f"account/{source}", -1), (f"account/{target}", 1)):
                tx.put(key, ((await tx.get(key)).value or 0) + step)

        if not (receipt := await self.clients[writer].transact(move)).committed:
            await commit(receipt)

    async def balances(self, accounts: int) -> list[int]:
        return [read.value or 0 for read in await self.clients[-1].get_many([f"account/{n}" for n in range(accounts)])]

    async def put(self, writer: int, key: str, value: bytes) -> None:
        if not (receipt := await self.clients[writer].put(key, value)).committed:
            await commit(receipt)

    async def get(self, writer: int, key: str) -> bytes:
        return (await self.clients[writer].get(key)).value

    async def incr_many(self, writer: int, count: int) -> None:
        batch = self.clients[writer].batch()
        for _ in range(count):
            batch.incr(COUNTER)
        await commit(*await batch.send())

    async def put_many(self, writer: int, pairs: Sequence[tuple[str, bytes]]) -> None:
        batch = self.clients[writer].batch()
        for key, value in pairs:
            batch.put(key, value)
        await commit(*await batch.send())

    async def fill_queue(self, values: Sequence[bytes]) -> None:
        new = [NewTask(f"{random.getrandbits(80):020x}", encode(value)) for value in values]
        await queues.fill(self.access, QUEUE, new, lambda _: None)

    async def put_tasks(self, values: Sequence[bytes]) -> None:
        receipts = await self.clients[0].queue(QUEUE).put_many(values)
        await receipts[-1].wait()

    async def take_and_finish(self, worker: int) -> object:
        if (task := await self.clients[worker].queue(QUEUE).take()) is None:
            return None
        await task.done()
        return task.id

    async def tasks_left(self) -> int:
        return (await self.clients[0].queue(QUEUE).counts()).unfinished

    async def statuses(self) -> list[ReplicaStatus]:
        asked = await self.access.ask_all(lambda admin: admin.status())
        if asked.unreachable:
            raise Failed(f"Some replicas did not answer: {asked.unreachable}")
        return list(asked.answers.values())

    async def settle(self) -> None:
        """Left to gossip: a forced `sync` would hide writes that don't spread."""

        async def all_hold_everything() -> bool:
            statuses = await self.statuses()
            return all(status.progress == statuses[0].progress for status in statuses)

        await until(all_hold_everything, "every replica to hold every write", seconds=PATIENCE)

    async def counter_by_copy(self) -> dict[str, int]:
        return {name: (await client.get(COUNTER, r=1)).value or 0 for name, client in self.client_by_replica.items()}

    async def keys_by_copy(self) -> dict[str, int]:
        counts = await together(map(_count_keys, self.client_by_replica.values()))
        return dict(zip(self.client_by_replica, counts, strict=True))


async def commit(*receipts: swarmctl.AsyncReceipt) -> None:
    """A pending write has not been acknowledged, for our purposes."""
    for receipt in receipts:
        if not (receipt.committed or await receipt.wait(PATIENCE)):
            raise Failed(f"A write never committed: {receipt}")


async def _count_keys(client: swarmctl.AsyncSwarm) -> int:
    count, last = 0, ""
    while page := await client.keys(after=last, limit=1000, r=1):
        count, last = count + len(page), page[-1].key
    return count
