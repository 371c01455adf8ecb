"""Agents on a real swarm, each through its own client."""

import asyncio
import itertools


def in_rounds(swarm, rounds, work):
    """Every agent runs `work(client, round)` at once, and the next round starts when all are done."""

    async def run():
        async with swarm.open() as access:
            clients = [await access.client(agent) for agent in access.agents]
            for number in range(rounds):
                await asyncio.gather(*(work(client, number) for client in clients))

    asyncio.run(run())


def under_load(swarm, work, change, rounds=5):
    """Every agent runs `work(client, round)` over and over: before `change()`, during it, and for some rounds after."""

    async def agent(client, changing, warm):
        left = rounds
        for number in itertools.count():
            await work(client, number)
            warm.set()
            if not (left := left - changing.done()):
                return

    async def run():
        async def change_once_warm():
            await warm.wait()
            await asyncio.to_thread(change)

        async with swarm.open() as access:
            clients, warm = [await access.client(name) for name in access.agents], asyncio.Event()
            changing = asyncio.ensure_future(change_once_warm())
            await asyncio.gather(changing, *(agent(client, changing, warm) for client in clients))

    asyncio.run(run())


def add_one(client, key):
    return client.update(key, lambda count: count + 1, default=0)
