"""A rehearsed partition: the replicas themselves refuse to talk across the cut."""

import asyncio
import time
from collections.abc import Sequence

from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.inventory import Inventory
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput

REUNION_SECONDS = 20.0


@frozen
class DrillReport:
    cut: list[str]
    """The servers that are cut off now."""
    replicas: list[str]
    """The replicas on them."""
    was_cut: list[str]
    still_apart: list[str]
    """Replicas that, after a heal, do not yet see all the others as alive."""


def require_local(inventory: Inventory) -> None:
    if not inventory.is_local:
        raise InvalidInput(
            f"Drills are for local swarms, and {inventory.name} runs on real servers. "
            "Rehearse on a copy of the inventory with every server set to `local`."
        )


async def partition(swarm: SwarmAccess, servers: Sequence[str]) -> DrillReport:
    """Replaces any earlier cut."""
    known = swarm.config.by_server
    for name in servers:
        if name not in known:
            member = swarm.config.by_agent.get(name)
            advice = f"That agent is on {member.server}." if member else suggest(name, known)
            raise InvalidInput(f"There is no server {name!r}. {advice}")
    cut = [name for name in known if name in servers]
    if len(cut) == len(known):
        raise InvalidInput("That is every server, so there is nothing to be cut off from. Leave at least one out.")
    was_cut = list(swarm.cut)
    await swarm.set_cut(cut)
    await swarm.audit(f"drill partition {' '.join(cut)}")
    return DrillReport(cut, [member.name for server in cut for member in known[server]], was_cut, [])


async def heal(swarm: SwarmAccess) -> DrillReport:
    """Returns once the running replicas see each other again, so that the next write finds its quorum."""
    was_cut = list(swarm.cut)
    await swarm.set_cut([])
    if was_cut:
        await swarm.audit("drill heal")
    deadline = time.monotonic() + REUNION_SECONDS
    while (apart := await _apart(swarm)) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return DrillReport([], [], was_cut, apart)


async def _apart(swarm: SwarmAccess) -> list[str]:
    running = (await swarm.ask_all(lambda admin: admin.status())).answers
    return [
        name
        for name, status in running.items()
        if any(peer.state != "alive" and peer.name in running for peer in status.members)
    ]
