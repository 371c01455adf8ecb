"""The demo's swarm, and its agents. They are ordinary clients, each on its own replica."""

import asyncio
import itertools
import os
import random
import re
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import psutil

from swarmctl.client.asynchronous import AsyncSwarm
from swarmctl.fleet.access import SwarmAccess, open_swarm
from swarmctl.fleet.hosts.home import state_home
from swarmctl.fleet.inventory.records import Agents, Inventory, Server
from swarmctl.fleet.local.daemons import stop_holders
from swarmctl.fleet.local.site import LocalSite
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import OutOfBounds, Unavailable
from swarmctl.model.swarm.config import RollupRule
from swarmctl.ops.inspect.key import KeyReport, inspect_key
from swarmctl.ops.lifecycle import drill
from swarmctl.ops.lifecycle.down import down
from swarmctl.ops.lifecycle.up import up
from swarmctl.ops.sync import sync_swarm

COUNTER = "tasks/done"
BUDGET = "budget"
TOKENS, COST = 10_000_000, 100
"""What the budget starts with, and what one call takes of it."""
LOG = "events/llm"
SERVERS = ("fsn-1", "fsn-2", "fsn-3")
SHARED = "config"
FEWEST_TASKS = 120
"""A round on a busy machine goes on until then. With only a few retries, the report would rightly advise nothing."""
_TASKS_PER_ENTRY = 20

_NAME = re.compile(r"swarmctl-demo-(\d+)")


@frozen
class Round:
    """Every agent's work for a few seconds."""

    writes: int
    """Those that were acknowledged."""
    seconds: float
    median_wait: float
    events: int = 0
    tokens: int = 0

    @property
    def rate(self) -> float:
        return self.writes / self.seconds


@frozen
class Split:
    """What came of writing on both sides of a partition."""

    refusal: str
    """What the smaller side's `update` raised; empty if it went through."""
    key: KeyReport


@asynccontextmanager
async def demo_swarm(agents: int) -> AsyncIterator[SwarmAccess]:
    """A local swarm of its own, which is purged afterwards. So is any that a demo left when it was killed outright."""
    for folder in (state_home() / "swarms").glob("swarmctl-demo-*"):
        if (found := _NAME.fullmatch(folder.name)) and not psutil.pid_exists(int(found[1])):
            await _purge(_inventory(folder.name, agents))
    inventory = _inventory(f"swarmctl-demo-{os.getpid()}", agents)
    try:
        await up(inventory)
        async with open_swarm(inventory) as swarm:
            yield swarm
    finally:
        await _purge(inventory)


async def count_tasks(swarm: SwarmAccess, seconds: float) -> Round:
    """The same code runs before the counter is sharded and after."""
    tokens = list[int]()

    async def log(client: AsyncSwarm, task: int) -> None:
        if not task % _TASKS_PER_ENTRY:
            tokens.append(used := random.randint(50, 900))
            await client.append(LOG, {"model": random.choice(("qwen", "llama")), "tokens": used})

    done = await _timed(swarm, seconds, lambda client: client.update(COUNTER, lambda n: n + 1, default=0), log)
    return replace(done, events=len(tokens), tokens=sum(tokens))


async def spend_by_update(swarm: SwarmAccess, seconds: float) -> Round:
    def spend(left: int) -> int:
        if left < COST:
            raise LookupError("The budget is spent.")
        return left - COST

    return await _timed(swarm, seconds, lambda client: client.update(BUDGET, spend, default=TOKENS))


async def spend_by_adjust(swarm: SwarmAccess, seconds: float) -> Round:
    return await _timed(swarm, seconds, lambda client: client.adjust(BUDGET, -COST, at_least=0, default=TOKENS))


async def spend_the_rest(swarm: SwarmAccess) -> int:
    """Every agent takes what it can get, in ever smaller amounts. Returns what they were granted in all."""
    granted = list[int]()

    async def agent(client: AsyncSwarm) -> None:
        for amount in (COST * 10**power for power in range(4, -1, -1)):
            with suppress(OutOfBounds):
                while True:
                    await client.adjust(BUDGET, -amount, at_least=0)
                    granted.append(amount)

    await _on_every_agent(swarm, agent)
    return sum(granted)


async def _timed(
    swarm: SwarmAccess,
    seconds: float,
    write: Callable[[AsyncSwarm], Awaitable[object]],
    prepare: Callable[[AsyncSwarm, int], Awaitable[None]] | None = None,
) -> Round:
    for name in swarm.agents:
        await swarm.client(name)
    began, waits = time.monotonic(), list[float]()

    async def agent(client: AsyncSwarm) -> None:
        for task in itertools.count():
            if prepare:
                await prepare(client, task)
            asked = time.monotonic()
            await write(client)
            waits.append(time.monotonic() - asked)
            if time.monotonic() > began + seconds and len(waits) >= FEWEST_TASKS:
                return

    await _on_every_agent(swarm, agent)
    return Round(len(waits), time.monotonic() - began, statistics.median(waits))


async def _on_every_agent(swarm: SwarmAccess, agent: Callable[[AsyncSwarm], Awaitable[None]]) -> None:
    clients = [await swarm.client(name) for name in swarm.agents]
    running = [asyncio.ensure_future(agent(client)) for client in clients]
    try:
        await asyncio.gather(*running)
    finally:
        for each in running:
            each.cancel()


async def split(swarm: SwarmAccess) -> Split:
    """Cut the last server off, write one key on both sides, and heal."""
    near, far = [await swarm.client(swarm.config.by_server[name][0].agents[0]) for name in (SERVERS[0], SERVERS[-1])]
    await drill.partition(swarm, SERVERS[-1:])
    await asyncio.gather(near.put(SHARED, {"model": "qwen"}), far.put(SHARED, {"model": "llama"}))
    refusal = ""
    try:
        await far.update(SHARED, lambda config: {**config, "top_p": 0.9})
    except Unavailable as error:
        refusal = str(error).partition(". ")[0]
    await drill.heal(swarm)
    await sync_swarm(swarm)
    return Split(refusal, await inspect_key(swarm, SHARED))


def _inventory(name: str, agents: int) -> Inventory:
    rule = RollupRule(LOG, window=86400.0, by=("model",), measure=("tokens",))
    return Inventory(name, tuple(map(Server, SERVERS)), Agents.numbered(agents), rollups=(rule,))


async def _purge(inventory: Inventory) -> None:
    # Ctrl-C leaves no time for fifty replicas to save what is about to be deleted.
    await stop_holders(LocalSite(inventory).folder.glob("servers/*/data/*/lock"), grace=0)
    await down(inventory, purge=True, confirm=lambda changes: True)
