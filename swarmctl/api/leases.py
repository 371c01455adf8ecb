"""A lease as its holder sees it. It ends here, on this process's clock, before any decider lets it go."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from swarmctl.api.plan import Agent, Pause, Plan, ask, operation
from swarmctl.model.bookkeeping import CLOCK_MARGIN
from swarmctl.model.errors import InvalidInput, LeaseLost, OutcomeUnknown, StorageFailed, SwarmError, Unavailable
from swarmctl.model.values import check_text
from swarmctl.model.write import check_ttl, check_wait
from swarmctl.protocol.wire.requests import Claim, Release, Renew, Request

_RELEASE_PATIENCE = 5.0
MOST_ASKS = 3
"""A lease that was long on its way has little left that its holder can be sure of."""


class Term(NamedTuple):
    claim: bytes
    token: int
    ttl: float
    ends_at: float
    """On the holder's monotonic clock."""


def claim(client: Agent, key: str, ttl: float, wait: float) -> Plan[Term | None]:
    key, ttl, wait, claim = check_text(key), check_ttl(ttl), check_wait(wait), client._random_bytes(12)
    try:
        for _ in range(MOST_ASKS):  # asked again, a claim renews its own lease
            asked_at = client._now()
            if not (granted := (yield from ask(Claim(key, claim, ttl, wait), wait + client._timeout))):
                return None
            term = Term(claim, granted.token, ttl, asked_at + (granted.waited + ttl) * CLOCK_MARGIN)
            if term.ends_at - client._now() > ttl / 2:
                break
        return term
    except GeneratorExit:
        raise
    except BaseException as error:  # it failed or was cancelled, and may be granted all the same
        patience = 1.0 if isinstance(error, SwarmError) else _RELEASE_PATIENCE
        with suppress(SwarmError):
            yield from ask(Release(key, claim, was_used=False), patience)
        raise


class Holding:
    """The part of a lease that does not depend on how the client waits."""

    def __init__(self, client: Agent, key: str, term: Term) -> None:
        self.key = key
        self.ttl = term.ttl
        self.token = term.token
        """Greater than that of every earlier lease on the key."""
        self.on_lost: Callable[[], object] | None = None
        self._client = client
        self._term = term
        self._is_released = self._was_lost = False
        self._process = os.getpid()

    def __bool__(self) -> bool:
        return self.remaining > 0

    @property
    def remaining(self) -> float:
        """Seconds for which it is certainly held."""
        return 0.0 if self._is_released or self._was_lost else max(0.0, self._term.ends_at - self._client._now())

    @property
    def lost(self) -> bool:
        """Whether it ended other than by `release`. Once lost, it stays so."""
        if not self._is_released and not self.remaining:
            self._was_lost = True
        return self._was_lost

    def check(self) -> None:
        """Raise LeaseLost unless it is still held."""
        if self.lost or self._is_released:
            how = "was released" if not self.lost else "ran out or was taken away"
            raise LeaseLost(f"The lease on {self._subject} {how}, and another agent may hold it. Stop that work.")

    def __repr__(self) -> str:
        return f"Lease(key={self.key!r}, token={self.token}, remaining={self.remaining:.1f})"

    @operation
    def renew(self) -> Plan[None]:
        """Make it last `ttl` seconds from now, or raise LeaseLost. It tries for as long as the lease lasts."""
        while True:
            with suppress(Unavailable, StorageFailed):
                return (yield from self._renew_once())
            yield Pause(min(0.1, self.remaining))

    @operation
    def release(self) -> Plan[None]:
        if not self._is_ours:
            return
        was_lost, was_released, self._is_released = self.lost, self._is_released, True
        self._stop_renewing()
        if not was_released:
            with suppress(Unavailable, OutcomeUnknown):  # it runs out by itself
                yield from ask(Release(self.key, self._term.claim), 1.0 if was_lost else _RELEASE_PATIENCE)

    @property
    def _is_ours(self) -> bool:
        """A forked child has a copy, and ending that must not end its parent's."""
        return self._process == os.getpid()

    @property
    def _renew_in(self) -> float:
        return max(self.remaining - self.ttl * 2 / 3, 0.0)

    @property
    def _subject(self) -> str:
        return repr(self.key)

    def _renewal(self) -> Request[None]:
        return Renew(self.key, self._term.claim, self.ttl)

    def _acknowledge_loss(self) -> Plan[None]:
        with suppress(SwarmError):  # if the operator took it, the next holder waits only until we know
            yield from ask(Release(self.key, self._term.claim), 1.0)

    def _stop_renewing(self) -> None:
        """For a client that renews in the background."""

    def _renew_once(self) -> Plan[None]:
        if not self._is_ours:
            raise InvalidInput(
                f"Only the process that claimed {self._subject} can renew its lease, and this is a fork of it."
            )
        self.check()
        asked_at = self._client._now()
        try:
            yield from ask(self._renewal(), self.remaining)
        except LeaseLost:
            self._was_lost = not self._is_released
            yield from self._acknowledge_loss()
            raise
        self.check()  # an answer that came too late leaves a gap, in which another may have held it
        self._term = self._term._replace(ends_at=max(self._term.ends_at, asked_at + self.ttl * CLOCK_MARGIN))
