"""Keeping together the clients of one replica that were answered together. It is only for speed.

Busy clients come back one by one, within a few milliseconds. If each went on at once, the first few would take a
quorum check, a proposal and a batch of their own, and those cost as much as twenty transactions do. So the first wait
for the last. A client that is alone, or among few, never waits.
"""

from __future__ import annotations

from swarmctl.protocol.runtime.scheduler import Promise, Scheduler

_MANY, _BACK_WITHIN = 4, 0.006


class Cohort:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._away = 0
        self._left_at = 0.0
        self._all_back: Promise[None] | None = None

    def leave(self) -> None:
        """One was answered."""
        now = self._scheduler.now
        self._away, self._left_at = self._away + 1 if now == self._left_at or self._is_awaited else 1, now
        if self._away == _MANY and not self._is_awaited:
            self._all_back = self._scheduler.first([], _BACK_WITHIN)

    def come_back(self) -> Promise[None] | None:
        """What it is to wait for, if anything."""
        if self._all_back is None or self._all_back.done:
            return None
        self._away -= 1
        if not self._away:
            self._all_back.resolve(None)
        return self._all_back

    @property
    def _is_awaited(self) -> bool:
        return self._all_back is not None and not self._all_back.done
