"""Fifty agents on one key, with real processes. No update is lost, and none is made twice."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

import swarmctl
from swarmctl.client.asynchronous import AsyncSwarm

pytestmark = pytest.mark.saturating
AGENTS = 50


@pytest.fixture(scope="module")
def swarm(make_module_swarm):
    return make_module_swarm({"count": AGENTS, "replicas": "per-server"})


def together(swarm, work, *beside):
    """Runs `work(client)` as every agent, and the coroutines `beside` it."""

    endpoints = {name: swarm.endpoint(name) for name in swarm.agents}

    async def one(number):
        async with AsyncSwarm(name := f"agent-{number}", endpoints[name], 120) as client:
            await work(client)

    async def everyone():
        await asyncio.gather(*map(one, range(1, AGENTS + 1)), *beside)

    asyncio.run(everyone())


async def once(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_updates_stay_distinct_while_replicas_are_killed_and_a_server_is_cut_off(swarm):
    stored, unknown = [], []

    async def count(client):
        made = 0
        while made < 40:
            try:
                stored.append((await client.update("steps", lambda n: n + 1, default=0)).value)
            except swarmctl.OutcomeUnknown as error:
                unknown.append(error)
            except swarmctl.Unavailable:
                continue
            made += 1

    async def meddle():
        for number, name in enumerate(swarm.config.by_name, 1):
            await once(lambda number=number: len(stored) > 200 * number)
            swarm.kill(name)
            await asyncio.to_thread(swarm.up)
        await asyncio.to_thread(swarm.cli, "drill", "partition", "s1")
        cut_at = len(stored)
        await once(lambda: len(stored) > cut_at + 100 or len(stored) > 30 * AGENTS * 2 // 3)
        await asyncio.to_thread(swarm.cli, "drill", "heal")

    together(swarm, count, meddle())
    total = swarm.connect().get("steps", fresh=True).value
    assert len(set(stored)) == len(stored) == 40 * AGENTS - len(unknown)
    assert max(stored) <= total <= len(stored) + len(unknown)


def test_a_budget_is_spent_exactly(swarm):
    spent = Counter()

    def spend(left):
        if left < 25:
            raise LookupError
        return left - 25

    async def work(client):
        with suppress(LookupError):
            while True:
                await client.update("budget", spend, default=10_000)
                spent[client.agent] += 25

    together(swarm, work)
    assert (spent.total(), swarm.connect().get("budget", fresh=True).value) == (10_000, 0)


def test_each_key_that_is_made_if_absent_has_one_winner(swarm):
    winners = []

    async def work(client):
        for number in range(10):
            with suppress(swarmctl.Conflict):
                await client.put(f"made/{number}", client.agent, if_absent=True)
                winners.append((f"made/{number}", client.agent))

    together(swarm, work)
    assert sorted(winners) == [(read.key, read.value) for read in swarm.connect().scan("made/", fresh=True)]


def test_sharding_in_mid_run_ends_at_the_exact_total(swarm):
    made = []

    async def work(client):
        while not made or made[-1] != "sharded":
            await client.update("done", lambda n: n + 1, default=0)
            made.insert(0, 1)
        for _ in range(10):
            await client.update("done", lambda n: n + 1)
            made.insert(0, 1)

    async def shard():
        await once(lambda: len(made) > 200)
        await asyncio.to_thread(swarm.connect().shard, "done", "counter")
        made.append("sharded")

    together(swarm, work, shard())
    read = swarm.connect().get("done", r="all")
    assert (read.kind, read.value) == ("counter", len(made) - 1)
