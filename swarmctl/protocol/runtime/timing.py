"""When to send and how long to wait, under load. Asking again adds work, so fixed timeouts would feed an overload."""

from __future__ import annotations

import math
from typing import Generic, TypeVar

from swarmctl.protocol.runtime.scheduler import Scheduler

_BURST_SECONDS = 0.3
_ROUND_TRIPS_OF_PATIENCE = 3
_LONGEST = 10.0
"""A process that was stopped for an hour has learnt no more about its peers than one stopped for this long."""
_TICKS_REMEMBERED = 300
_MOST_REMEMBERED = 20_000

K = TypeVar("K")
V = TypeVar("V")


class Pacer:
    """Sends at once while there is little to send, and in batches when there is much: a token bucket, in seconds."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._paid_until = -math.inf
        self.is_holding_back = False
        """A timer is set, and the node will be flushed when it ends."""

    def allows(self, interval: float) -> bool:
        """Says yes once in `interval` in the long run, and sooner after a quiet spell."""
        now = self._scheduler.now
        if (wait := self._paid_until - _BURST_SECONDS - now) > 0:
            self.is_holding_back = True
            self._scheduler.later(wait + 1e-6, self._release)
            return False
        self._paid_until = max(self._paid_until, now) + interval
        return True

    def _release(self) -> None:
        self.is_holding_back = False


class RoundTrip:
    """The faster of the last two peers to answer counts: one slow peer is a reason to go elsewhere, not to wait."""

    def __init__(self) -> None:
        self._peer: str | None = None
        self._seconds = self._seconds_of_other = 0.0

    def note(self, peer: str, seconds: float) -> None:
        if peer != self._peer:
            self._peer, self._seconds_of_other = peer, self._seconds
        self._seconds = seconds

    def patience(self, at_least: float) -> float:
        return max(at_least, _ROUND_TRIPS_OF_PATIENCE * min(self._seconds, self._seconds_of_other, _LONGEST))


class Recent(Generic[K, V]):
    """Remembers each entry for some hundreds of a node's ticks. Those stop with the process, as messages to it do."""

    def __init__(self) -> None:
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}
        self._ticks = 0

    def get(self, key: K) -> V | None:
        return self._new[key] if key in self._new else self._old.get(key)

    def put(self, key: K, value: V) -> None:
        self._new[key] = value

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks >= _TICKS_REMEMBERED or len(self._new) >= _MOST_REMEMBERED:
            self._old, self._new, self._ticks = self._new, {}, 0
