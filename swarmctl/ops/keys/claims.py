"""Who holds which lease, and taking one away."""

import asyncio
from collections.abc import Callable

from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import SwarmError
from swarmctl.model.swarm.status import Claimed, Waiting
from swarmctl.ops.targets import best_connected
from swarmctl.protocol.wire.requests import ListClaims, ListWaiting, Revoke

_LOOK_EVERY = 0.25


@frozen
class ClaimList:
    claims: list[Claimed]
    waiting: list[Waiting]
    """Each line in its order."""


@frozen
class Released:
    key: str
    holder: str
    token: int
    free: bool
    """Whether that lease is over. If not, it ends within `remaining_seconds`."""
    remaining_seconds: float


async def list_claims(swarm: SwarmAccess, prefix: str = "") -> ClaimList:
    admin, prefix = await best_connected(swarm), check_text(prefix, "prefix", may_be_empty=True)
    return ClaimList(await admin.call_patiently(ListClaims(prefix)), await admin.call_patiently(ListWaiting(prefix)))


async def release(
    swarm: SwarmAccess, key: str, place: int | None, wait: bool, on_waiting: Callable[[Claimed], None]
) -> Released:
    """The lease is renewed no more, so it ends when its holder next tries that, or when its time is up."""
    admin = await best_connected(swarm)
    if (taken := await admin.call_patiently(Revoke(check_text(key), place))) is None:
        what = repr(key) if place is None else f"place {place} of {key!r}"
        raise SwarmError(
            f"Nobody holds {what}. `swarmctl inspect claims` lists the leases that run; a semaphore's needs --place."
        )
    await swarm.audit(f"release {key!r}, held by {taken.holder}")
    while True:
        running = [
            each for each in await admin.call_patiently(ListClaims(key)) if (each.key, each.place) == (key, place)
        ]
        if not running or running[0].token != taken.token:
            return Released(key, taken.holder, taken.token, True, 0.0)
        if not wait:
            return Released(key, taken.holder, taken.token, False, running[0].remaining_seconds)
        on_waiting(running[0])
        await asyncio.sleep(_LOOK_EVERY)
