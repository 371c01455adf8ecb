"""Those who wait, at the proposer: workers for a task to take, and anyone for a task to end.

A waiter is only told that a task is ready, and then asks for it as anyone does. If it were given the task, one that had
died while it waited would cost that task an attempt and a whole `ttl`. So no decision depends on this module.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice

from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import StoredTask, TaskRef, TaskVersion
from swarmctl.protocol.decided.ordering import Alarm
from swarmctl.protocol.decided.queues.backlog import Backlogs
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise, Scheduler

_CALL_ALL_AFTER = 0.1
"""A worker that was called, and has not come by then, may be dead."""


class Waiters:
    """For one queue. It calls one for each task that is ready, so that a put does not have fifty workers ask for it."""

    def __init__(self, scheduler: Scheduler, backlogs: Backlogs, name: str) -> None:
        self._scheduler = scheduler
        self._backlogs = backlogs
        self._name = name
        self._waiting: dict[Promise[None], str] = {}
        """Each with its agent."""
        self._expected = 0
        """Workers who were called, and have yet to come."""
        self._last_news = 0.0
        """When the first of those was called, or the last worker came."""
        self._alarm = Alarm(scheduler, self.review)

    def __len__(self) -> int:
        return len(self._waiting)

    async def wait(self, agent: str, seconds: float) -> None:
        called: Promise[None] = self._scheduler.promise()
        self._waiting[called] = agent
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
        if backlog.has_suspect_for(""):  # these are few, so all who may take one are called
            for waiter in [each for each, agent in self._waiting.items() if backlog.has_suspect_for(agent)]:
                del self._waiting[waiter]
                waiter.resolve(None)
        if self._waiting:
            late_at = self._last_news + _CALL_ALL_AFTER if self._expected else math.inf
            self._alarm.ring_within(min(backlog.next_due, late_at) - now)

    def _call(self, most: float) -> None:
        for waiter in list(islice(self._waiting, int(min(most, len(self._waiting))))):
            del self._waiting[waiter]
            waiter.resolve(None)
            self._last_news = self._last_news if self._expected else self._scheduler.now
            self._expected += 1


class TaskWatchers:
    """Those who wait for a change to one task. They cost nothing until its slot changes."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._by_task: dict[TaskRef, dict[Promise[TaskVersion | None], Callable[[StoredTask], bool]]] = {}

    async def wait(self, ref: TaskRef, is_wanted: Callable[[StoredTask], bool], seconds: float) -> TaskVersion | None:
        """None if its time is up, or it was dismissed."""
        store = self._env.store
        found = tasks.current(store.get(tasks.key_of(ref[0]), tasks.slot_of(ref[1])), store.now)
        if found and is_wanted(found.task):
            return found
        changed: Promise[TaskVersion | None] = self._env.scheduler.promise()
        (watchers := self._by_task.setdefault(ref, {}))[changed] = is_wanted
        await self._env.scheduler.first([changed], seconds)
        del watchers[changed]
        if not watchers:
            del self._by_task[ref]
        return changed.value if changed.done else None

    def note(self, ref: TaskRef) -> None:
        if watchers := self._by_task.get(ref):
            slot = self._env.store.get(tasks.key_of(ref[0]), tasks.slot_of(ref[1]))
            found = tasks.current(slot, self._env.store.now) or tasks.furthest(slot)  # it may not be kept at all
            for changed, is_wanted in watchers.items():
                if found and is_wanted(found.task):
                    changed.resolve(found)

    def dismiss(self) -> None:
        for watchers in self._by_task.values():
            for changed in watchers:
                changed.resolve(None)
