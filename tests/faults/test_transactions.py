"""Fifty agents with real processes, while replicas and a worker are killed and a server is cut off and healed."""

import asyncio
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress

import pytest

import swarmctl
from swarmctl.client.admin import ReplicaAdmin
from swarmctl.client.asynchronous import AsyncSwarm
from swarmctl.model.slots.kinds import REGISTER
from swarmctl.model.slots.slot import EMPTY, Version, written
from swarmctl.protocol.wire.snapshots import TakeSnapshot
from swarmctl.replica.storage.recovery import StoreFile
from swarmctl.replica.storage.witness import WitnessFile

pytestmark = pytest.mark.saturating
AGENTS, ACCOUNTS, EACH = 50, [f"account/{number}" for number in range(10)], 100
TASKS, BUDGET, PLACES, RATE, PER = 2000, 3000, 3, 20, 1.0
TRY_AGAIN = (swarmctl.Unavailable, swarmctl.OutcomeUnknown, swarmctl.Conflict, swarmctl.LeaseLost)

DOOMED_WORKER = """
import swarmctl, sys
with swarmctl.connect("agent-1", sys.argv[1]) as swarm:
    while task := swarm.queue("pay").take(ttl=2, wait=60):
        with task, swarm.transaction() as tx:
            tx.append("paid", task.id)
            tx.done(task)
        print(task.id, flush=True)
"""


class Agents:
    """Each method is one piece of work. The agents do them at random, until the tasks and the budget are used up."""

    def __init__(self):
        self.done = Counter()
        self.totals, self.left, self.rate_grants = set(), [], []
        self.holders = set()
        self.most_holders = 0

    async def move(self, client):
        source, target = random.sample(ACCOUNTS, 2)

        async def move(tx):
            amount = min(7, held := (await tx.get(source)).value)
            tx.put(source, held - amount)
            tx.put(target, (await tx.get(target)).value + amount)

        await client.transact(move)

    async def audit(self, client):
        async def total(tx):
            return sum([(await tx.get(key)).value for key in ACCOUNTS])

        self.totals.add((await client.transact(total)).value)

    async def pay(self, client):
        if task := await client.queue("pay").take(ttl=4):
            async with task, client.transaction() as tx:
                tx.append("paid", task.id)
                tx.done(task)

    async def spend(self, client):
        op_id = random.randbytes(8).hex()
        while True:
            with suppress(*TRY_AGAIN):
                try:
                    self.left.append((await client.adjust("budget", -3, at_least=0, default=BUDGET, op_id=op_id)).value)
                except swarmctl.OutOfBounds:
                    self.done["refused"] += 1
                return
            await asyncio.sleep(0.1)

    async def hold(self, client):
        if place := await client.semaphore("gpu", PLACES).acquire(ttl=2, wait=0.2):
            async with place:
                self.holders = {each for each in self.holders if each.remaining} | {place}
                self.most_holders = max(self.most_holders, len(self.holders))
                await asyncio.sleep(0.02)

    async def call(self, client):
        asked = time.monotonic()
        if await client.rate_limit("rps", RATE, per=PER).acquire():
            self.rate_grants.append((asked, time.monotonic()))

    async def live(self, client, is_over):
        kinds = [self.move] * 2 + [self.pay] * 8 + [self.spend] * 5 + [self.hold, self.call]
        while not is_over():
            work = self.audit if random.random() < 0.01 else random.choice(kinds)
            try:
                await work(client)
                self.done[work.__name__] += 1
            except TRY_AGAIN:
                await asyncio.sleep(0.1)


def test_credit_tasks_a_budget_places_and_a_rate_stay_exact_through_kills_and_a_partition(make_swarm):
    swarm, agents, is_over = make_swarm({"count": AGENTS, "replicas": "per-server"}), Agents(), False
    first, endpoints = swarm.connect(), {name: swarm.endpoint(name) for name in swarm.agents}
    first.transact(lambda tx: [tx.put(key, EACH) for key in ACCOUNTS])
    for start in range(0, TASKS, 1000):
        with first.transaction() as tx:
            for n in range(start, start + 1000):
                tx.queue("pay").put(n, id=str(n), max_attempts=99)
    swarm.cli("sync")

    async def live(name):
        async with AsyncSwarm(name, endpoints[name], 120) as client:
            await agents.live(client, lambda: is_over)

    async def after_more(count):
        goal = agents.done.total() + count
        while agents.done.total() < goal:
            await asyncio.sleep(0.01)

    def kill_a_worker():
        command = [sys.executable, "-c", DOOMED_WORKER, swarm.path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            assert worker.stdout.readline()
            worker.kill()

    async def meddle():
        nonlocal is_over
        try:
            await asyncio.to_thread(kill_a_worker)
            for name in swarm.config.by_name:
                await after_more(200)
                swarm.kill(name)
                await asyncio.to_thread(swarm.up)
            await asyncio.to_thread(swarm.cut, "s1")
            await after_more(400)
            await asyncio.to_thread(swarm.heal)
            while not (agents.done["refused"] and agents.done["audit"] > 5) or await asyncio.to_thread(unfinished):
                await after_more(200)
        finally:
            is_over = True

    def unfinished():
        return first.queue("pay").counts().unfinished

    async def everyone():
        await asyncio.wait_for(asyncio.gather(*map(live, endpoints), meddle()), 600)

    asyncio.run(everyone())

    assert agents.totals == {EACH * len(ACCOUNTS)} and agents.done["move"] > 50
    assert sorted(map(int, first.get("paid", fresh=True).value)) == list(range(TASKS))
    assert sorted(agents.left) == list(range(0, BUDGET, 3))
    assert 0 < agents.most_holders <= PLACES
    # Each grant fell between its two times, so those that are wholly within one span were granted within it.
    grants = agents.rate_grants
    assert 0 < max(sum(start <= at and by <= start + PER * 0.99 for at, by in grants) for start, _ in grants) <= RATE


def test_a_server_that_is_cut_off_with_part_of_a_transaction_takes_no_backup(make_swarm):
    swarm = make_swarm(3)
    swarm.connect().put("acct/a", 100)
    swarm.cli("sync")
    swarm.kill("agent-3")
    proposer = "agent-1#0123456789ab!"
    with (
        closing(WitnessFile(swarm.runtime_dir("agent-3") / "agent-3.witness")) as witness,
        closing(StoreFile(swarm.store("agent-3"), witness, swarm.config.swarm_id, random.Random())) as file,
        closing(file.open()) as store,
    ):  # the second write of a batch has come, and the first has not
        store.put("acct/b", REGISTER, written(EMPTY, Version(proposer, 2, 0.0, "agent-1", 0, b"\1")))
    swarm.up()
    swarm.cut("s3")

    async def take():
        async with ReplicaAdmin(swarm.endpoint("agent-3"), timeout=60) as admin:
            return await admin.call_patiently(TakeSnapshot())

    with pytest.raises(swarmctl.Unavailable, match="holds part of a transaction"):
        asyncio.run(take())
    swarm.heal()
    assert asyncio.run(take()).snapshot  # no majority has the rest, so waiting longer would gain nothing
