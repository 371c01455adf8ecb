"""The demo's swarm, and its agents. They are ordinary clients, each on its own replica."""

import asyncio
import itertools
import os
import random
import re
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psutil

from swarmctl.client.asynchronous import AsyncSwarm
from swarmctl.fleet.access import SwarmAccess, open_swarm
from swarmctl.fleet.hosts.home import state_home
from swarmctl.fleet.inventory.records import Agents, Inventory, Server
from swarmctl.fleet.local.daemons import stop_holders
from swarmctl.fleet.local.site import LocalSite
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import Unavailable
from swarmctl.model.swarm.config import RollupRule
from swarmctl.ops.inspect.key import KeyReport, inspect_key
from swarmctl.ops.lifecycle import drill
from swarmctl.ops.lifecycle.down import down
from swarmctl.ops.lifecycle.up import up
from swarmctl.ops.sync import sync_swarm

COUNTER = "tasks/done"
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

    increments: int
    """Those that were acknowledged."""
    seconds: float
    median_wait: float
    events: int
    tokens: int

    @property
    def rate(self) -> float:
        return self.increments / self.seconds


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


async def work(swarm: SwarmAccess, seconds: float) -> Round:
    """The same code runs before the counter is sharded and after."""
    clients = [await swarm.client(name) for name in swarm.agents]
    began, waits, tokens = time.monotonic(), list[float](), list[int]()

    async def agent(client: AsyncSwarm) -> None:
        for task in itertools.count():
            if not task % _TASKS_PER_ENTRY:
                tokens.append(used := random.randint(50, 900))
                await client.append(LOG, {"model": random.choice(("qwen", "llama")), "tokens": used})
            asked = time.monotonic()
            await client.update(COUNTER, lambda done: done + 1, default=0)
            waits.append(time.monotonic() - asked)
            if time.monotonic() > began + seconds and len(waits) >= FEWEST_TASKS:
                return

    running = [asyncio.ensure_future(agent(client)) for client in clients]
    try:
        await asyncio.gather(*running)
    finally:
        for each in running:
            each.cancel()
    return Round(len(waits), time.monotonic() - began, statistics.median(waits), len(tokens), sum(tokens))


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
