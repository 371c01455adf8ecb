"""Workers who wait for a task, at the proposer.

A waiter is only told that a task is ready, and then asks for it as anyone does. If it were given the task, one that had
died while it waited would cost that task an attempt and a whole `ttl`. So no decision depends on this module.
"""

from __future__ import annotations

import math
from itertools import islice

from swarmctl.protocol.decided.ordering import Alarm
from swarmctl.protocol.decided.queues.backlog import Backlogs
from swarmctl.protocol.runtime.scheduler import Promise, Scheduler

_CALL_ALL_AFTER = 0.1
"""A worker that was called, and has not come by then, may be dead."""


class Waiters:
    """For one queue. It calls one for each task that is ready, so that a put does not have fifty workers ask for it."""

    def __init__(self, scheduler: Scheduler, backlogs: Backlogs, name: str) -> None:
        self._scheduler = scheduler
        self._backlogs = backlogs
        self._name = name
        self._waiting: dict[Promise[None], None] = {}
        self._expected = 0
        """Workers who were called, and have yet to come."""
        self._last_news = 0.0
        """When the first of those was called, or the last worker came."""
        self._alarm = Alarm(scheduler, self.review)

    def __len__(self) -> int:
        return len(self._waiting)

    async def wait(self, seconds: float) -> None:
        called: Promise[None] = self._scheduler.promise()
        self._waiting[called] = None
        self.review()
        await self._scheduler.first([called], seconds)
        self._waiting.pop(called, None)

    def note_take(self) -> None:
        self._expected, self._last_news = max(0, self._expected - 1), self._scheduler.now

    def call_all(self) -> None:
        self._call(math.inf)

    def review(self) -> None:
        if not self._waiting:
            return
        backlog, now = self._backlogs[self._name], self._scheduler.now
        backlog.promote_some()
        self._expected = min(self._expected, backlog.ready)
        are_late = self._expected and now >= self._last_news + _CALL_ALL_AFTER
        self._call(math.inf if are_late else backlog.ready - self._expected)
        if self._waiting:
            late_at = self._last_news + _CALL_ALL_AFTER if self._expected else math.inf
            self._alarm.ring_within(min(backlog.next_due, late_at) - now)

    def _call(self, most: float) -> None:
        for waiter in list(islice(self._waiting, int(min(most, len(self._waiting))))):
            del self._waiting[waiter]
            waiter.resolve(None)
            self._last_news = self._last_news if self._expected else self._scheduler.now
            self._expected += 1
