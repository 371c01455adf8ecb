"""A lease as its holder sees it, whether it is on a key, a place of a semaphore or a task.

The invariant is that it ends here, on this process's clock, before any decider lets it go. Each stretch of time is
counted from before the request that gave it was sent, and is shortened by `CLOCK_MARGIN`. A renewal whose answer comes
after the end does not count, since another agent may have held the lease in between.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from swarmctl.api.plan import Agent, Pause, Plan, ask, operation
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import (
    AgentStopping,
    InvalidInput,
    LeaseLost,
    OutcomeUnknown,
    StorageFailed,
    SwarmError,
    Unavailable,
)
from swarmctl.model.keys.write import check_ttl, check_wait
from swarmctl.model.slots.leases import CLOCK_MARGIN, Resource, check_size, claimed
from swarmctl.protocol.wire.queues import Assigned
from swarmctl.protocol.wire.requests import Claim, Granted, Release, Renew, Request

_RELEASE_PATIENCE = 5.0
_MOST_ASKS = 3

G = TypeVar("G", Granted, Assigned)


class Tenure(NamedTuple):
    """What a holder must keep of its lease."""

    lease_id: bytes
    token: int
    ttl: float
    ends_at: float
    """On the holder's own clock, `Agent._now`."""


def acquire(
    client: Agent, resource: Resource, ttl: float, wait: float, request: Callable[[bytes, float], Request[G | None]]
) -> Plan[tuple[Tenure, G] | None]:
    """`request` gets the lease's id, and how long it may still wait."""
    lease_id, deadline = client._new_lease_id(), client._now() + wait
    acquired: tuple[Tenure, G] | None = None
    try:
        # A lease that was long on its way has little left that we can be sure of. Asking again renews it.
        for _ in range(_MOST_ASKS):
            left = max(0.0, min(wait, deadline - (asked_at := client._now())))
            try:
                granted = yield from _ask_unless_stopping(request(lease_id, left), left + client._timeout)
            except LeaseLost:  # it ran out before we had it, which does not mean that another holds it
                lease_id = client._new_lease_id()
                continue
            if not granted:
                return None
            ends_at = asked_at + (granted.waited + ttl) * CLOCK_MARGIN
            acquired = Tenure(lease_id, granted.token, ttl, ends_at), granted
            if ends_at - client._now() > ttl / 2:
                break
        if acquired is None:
            raise Unavailable(f"Each lease on {resource} ran out before its answer came. Give a longer `ttl`.")
        return acquired
    except GeneratorExit:
        raise
    except BaseException as error:  # it may be granted all the same, and only we know that nobody will use it
        with suppress(SwarmError):
            yield from ask(Release(resource, lease_id), 1.0 if isinstance(error, SwarmError) else _RELEASE_PATIENCE)
        raise


def _ask_unless_stopping(request: Request[G | None], patience: float) -> Plan[G | None]:
    """An agent that is being stopped waits here for its signal. It would read None as "the work is over"."""
    while True:
        with suppress(AgentStopping):
            return (yield from ask(request, patience))
        yield Pause(1.0)


def claim(client: Agent, key: str, ttl: float, wait: float) -> Plan[Tenure | None]:
    key, ttl, wait = check_text(key), check_ttl(ttl), check_wait(wait)
    acquired = yield from acquire(
        client, Resource("claim", key), ttl, wait, lambda lease_id, left: Claim(key, lease_id, ttl, left)
    )
    return acquired and acquired[0]


class HeldLease:
    """The part of a lease that does not depend on how the client waits."""

    _HOW_LOST = "ran out or was taken away"

    def __init__(self, client: Agent, key: str, tenure: Tenure, place: int | None = None) -> None:
        self.key = key
        self.ttl = tenure.ttl
        self.token = tenure.token
        """Greater than that of every earlier lease on the key."""
        self.on_lost: Callable[[], object] | None = None
        self._client = client
        self._tenure = tenure
        self._place = place
        self._is_released = self._was_lost = False
        self._is_renewing = False
        """A renewal was tried, and none has succeeded since."""
        self._is_ending = False
        """A transaction that ends it is under way, so a renewal that is refused may only mean that it was made."""
        self._process = os.getpid()

    def __bool__(self) -> bool:
        return self.remaining > 0

    @property
    def remaining(self) -> float:
        """Seconds for which it is certainly held."""
        return 0.0 if self._is_released or self._was_lost else max(0.0, self._tenure.ends_at - self._client._now())

    @property
    def lost(self) -> bool:
        """Whether it ended other than by `release`. Once lost, it stays so."""
        if not self._is_released and not self.remaining:
            self._was_lost = True
        return self._was_lost

    def check(self) -> None:
        """Raise LeaseLost unless it is still held."""
        if self.lost and not self._is_renewing:
            raise LeaseLost(
                f"The lease on {self._resource} ran out, as nothing renewed it for {self.ttl:g} s, and another agent "
                "may hold it. A `with` block renews it, unless one native call keeps the GIL, or blocks the event "
                "loop, for that long. Then give a longer `ttl`, or make the call in another process."
            )
        if self.lost or self._is_released:
            how = "was released" if not self.lost else self._HOW_LOST
            raise LeaseLost(f"The lease on {self._resource} {how}, and another agent may hold it. Stop that work.")

    def __repr__(self) -> str:
        return f"Lease(key={self.key!r}, token={self.token}, remaining={self.remaining:.1f})"

    @operation
    def renew(self) -> Plan[None]:
        """Make it last `ttl` seconds from now, or raise LeaseLost. It tries for as long as the lease lasts."""
        return self._renew()

    @operation
    def release(self) -> Plan[None]:
        """Hand it back at once. For a task, this attempt does not count."""
        return self._release()

    @property
    def _resource(self) -> Resource:
        return claimed(self.key, self._place)

    @property
    def _is_ours(self) -> bool:
        """A forked child has a copy, and ending that must not end its parent's."""
        return self._process == os.getpid()

    @property
    def _renew_in(self) -> float:
        return max(self.remaining - self.ttl * 2 / 3, 0.0)

    @property
    def _tend_in(self) -> float:
        """A client that renews in the background waits this long before each `_tend`."""
        return self._renew_in

    def _tend(self) -> Plan[None]:
        return self._renew()

    def _renew(self) -> Plan[None]:
        while True:
            with suppress(Unavailable, OutcomeUnknown, StorageFailed):
                return (yield from self._renew_once())
            yield Pause(min(0.1, self.remaining))

    def _stop_renewing(self) -> None:
        """For a client that renews in the background."""

    def _release(self) -> Plan[None]:
        if not self._is_ours:
            return
        was_lost, was_released, self._is_released = self.lost, self._is_released, True
        self._stop_renewing()
        if not was_released:
            with suppress(Unavailable, OutcomeUnknown):  # it runs out by itself
                yield from ask(Release(self._resource, self._tenure.lease_id), 1.0 if was_lost else _RELEASE_PATIENCE)

    def _renew_once(self) -> Plan[None]:
        if not self._is_ours:
            raise InvalidInput(
                f"Only the process that claimed {self._resource} can renew its lease, and this is a fork of it."
            )
        self.check()
        asked_at, tenure, self._is_renewing = self._client._now(), self._tenure, True
        try:
            yield from ask(Renew(self._resource, tenure.lease_id, self.ttl), self.remaining)
        except LeaseLost:
            if self._is_ending:
                raise Unavailable(f"A transaction is ending the lease on {self._resource}.") from None
            if not self._is_released:
                self._was_lost = True
                with suppress(SwarmError):  # if the operator took it, the next holder waits only until we know
                    yield from ask(Release(self._resource, tenure.lease_id), 1.0)
            raise
        self.check()
        self._tenure = tenure._replace(ends_at=max(self._tenure.ends_at, asked_at + self.ttl * CLOCK_MARGIN))
        self._is_renewing = False


H = TypeVar("H", bound=HeldLease)


class Places(Generic[H]):
    """A semaphore: at most `size` leases at a time. It needs no setting up, and leaves nothing once all have ended."""

    _lease: Callable[[Agent, str, Tenure, int | None], H]

    def __init__(self, client: Agent, name: str, size: int) -> None:
        self.name = check_text(name, "semaphore's name")
        self.size = check_size(size)
        self._client = client

    def __repr__(self) -> str:
        return f"Semaphore({self.name!r}, {self.size})"

    @operation
    def acquire(self, ttl: float = 30.0, *, wait: float = 0.0) -> Plan[H | None]:
        """None if no place is free, still after `wait` seconds in line. Without a majority it raises Unavailable."""
        name, ttl, wait = self.name, check_ttl(ttl), check_wait(wait)
        acquired = yield from acquire(
            self._client, Resource("semaphore", name), ttl, wait, lambda id, left: Claim(name, id, ttl, left, self.size)
        )
        return acquired and self._lease(self._client, name, acquired[0], acquired[1].place)
