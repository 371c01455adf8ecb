"""One queue's unfinished tasks, in order and without their values, so that no `take` has to search."""

from __future__ import annotations

import heapq
import math
from itertools import islice, takewhile
from typing import NamedTuple

from swarmctl.model import kinds, tasks
from swarmctl.model.tasks import Counts, StoredTask
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.storage import Storage

_LOADED_AT_ONCE = 1000


def queue_keys(store: Storage) -> list[str]:
    return [
        key for key in list(takewhile(tasks.is_queue, store.keys(tasks.KEY_PREFIX))) if kinds.TASK in store.tags(key)
    ]


class _Place(NamedTuple):
    """The least goes first."""

    due: float
    """On the monotonic clock, and 0 once it is ready."""
    rank: float
    since: float
    number: int
    id: str


class _Line:
    """A heap from which any task can be removed."""

    def __init__(self) -> None:
        self.places: dict[str, _Place] = {}
        self._heap: list[_Place] = []

    def add(self, place: _Place) -> None:
        self.places[place.id] = place
        heapq.heappush(self._heap, place)

    def remove(self, task_id: str) -> None:
        if self.places.pop(task_id, None) and len(self._heap) > 2 * len(self.places) + 100:
            self._heap = list(self.places.values())
            heapq.heapify(self._heap)

    def first(self) -> _Place | None:
        while self._heap and self.places.get(self._heap[0].id) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None


class Backlog:
    def __init__(self, env: Environment, key: str) -> None:
        self.key = key
        self._env = env
        self._ready, self._delayed = _Line(), _Line()
        self.running: dict[str, StoredTask] = {}
        self.by_claim: dict[bytes, str] = {}
        self.dead: dict[str, None] = {}
        self.changed: dict[bytes, None] = {}
        """The slots to look at again."""
        self.loaded = env.scheduler.spawn(self._load())

    @property
    def ready(self) -> int:
        return len(self._ready.places)

    @property
    def next_ready(self) -> str | None:
        return place.id if (place := self._ready.first()) else None

    @property
    def next_due(self) -> float:
        return place.due if (place := self._delayed.first()) else math.inf

    def counts(self) -> Counts:
        name = tasks.queue_of(self.key)
        return Counts(name, self.ready, len(self._delayed.places), len(self.running), len(self.dead))

    def refresh(self, store: Storage) -> None:
        changed, self.changed = self.changed, {}
        for slot_id in changed:
            found = tasks.standing(store.get(self.key, slot_id), store.now)
            self.file(kinds.name_of(slot_id), found.task if found else None)
        while (place := self._delayed.first()) and place.due <= self._env.scheduler.now:
            self._delayed.remove(place.id)
            self._ready.add(place._replace(due=0.0))

    def file(self, task_id: str, task: StoredTask | None) -> None:
        self._ready.remove(task_id)
        self._delayed.remove(task_id)
        self.dead.pop(task_id, None)
        if before := self.running.pop(task_id, None):
            self.by_claim.pop(before.claim, None)
        if task is None:
            return
        if task.stage == "waiting":
            due = self._env.scheduler.now + left if (left := task.due_in(self._env.store.now)) else 0.0
            place = _Place(due, -task.priority, max(task.created, task.due), task.number, task_id)
            (self._delayed if due else self._ready).add(place)
        elif task.stage == "running":
            self.running[task_id], self.by_claim[task.claim] = task._replace(value=b""), task_id
        elif task.stage == "dead":
            self.dead[task_id] = None

    async def _load(self) -> None:
        store, low = self._env.store, b""
        while True:
            page, more = key_view.page_of(islice(store.live(self.key, kinds.TASK, low), _LOADED_AT_ONCE))
            for slot_id, slot in page:
                if found := tasks.standing(slot, store.now):
                    self.file(kinds.name_of(slot_id), found.task)
            if not more and len(page) < _LOADED_AT_ONCE:
                return
            low = key_view.just_after(page[-1][0])
            await self._env.scheduler.sleep()
