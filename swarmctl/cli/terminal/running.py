"""Runs a command's asynchronous work, so that a signal cancels it and its `finally` blocks run."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from swarmctl.cli.terminal import interrupts

if TYPE_CHECKING:
    from swarmctl.fleet.access import SwarmAccess

T = TypeVar("T")


def run(work: Coroutine[object, object, T]) -> T:
    async def cancellable() -> T:
        task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()
        with interrupts.delivered_by(lambda: loop.call_soon_threadsafe(task.cancel)):
            return await task

    try:
        return asyncio.run(cancellable())
    finally:
        interrupts.raise_if_received()


def run_on_swarm(inventory: Path | None, work: "Callable[[SwarmAccess], Awaitable[T]]") -> T:
    """Load the inventory, reach its swarm, and run `work` on it."""
    from swarmctl.fleet.access import open_swarm
    from swarmctl.fleet.inventory import load_inventory

    async def opened() -> T:
        async with open_swarm(load_inventory(inventory)) as swarm:
            return await work(swarm)

    return run(opened())
