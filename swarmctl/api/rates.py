"""A rate limit as its users see it."""

from __future__ import annotations

from swarmctl.api.plan import Agent, Pause, Plan, operation
from swarmctl.api.receipts import send_write
from swarmctl.model.encoding.values import check_text
from swarmctl.model.keys.write import check_amount, check_wait, checked_rate, plain
from swarmctl.model.slots.leases import CLOCK_MARGIN


class RateLimiter:
    """At most `limit` in any `per` seconds, over all the agents who use this name."""

    def __init__(self, client: Agent, name: str, limit: float, per: float) -> None:
        self.name = check_text(name, "name")
        self._client = client
        self._rate = checked_rate(limit, per)

    def __repr__(self) -> str:
        return f"RateLimit({self.name!r}, {self._rate.limit}, per={self._rate.per})"

    @operation
    def acquire(self, amount: float = 1, *, wait: float = 0.0) -> Plan[bool]:
        """Use up that much of the rate. False, at once, if it can't be had within `wait` seconds.

        Those who wait are served in order. Without a majority it raises Unavailable.
        """
        rate = self._rate._replace(wait=check_wait(wait))
        write = plain("rate", self.name, None, None, check_amount(amount, rate))._replace(rate=rate)
        (delay,) = (yield from send_write(self._client, write)).results
        if delay:  # it is booked for then, so nobody need ask again
            yield Pause(delay / CLOCK_MARGIN)
        return delay is not None
