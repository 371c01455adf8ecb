"""Each queue's unfinished tasks, in order and without their values, so that no request has to search the store.

Invariants, and why they hold:

1. Once loaded, a backlog says what the store says. Every change to a task's slot is filed as it is stored, and loading
   files each slot as it is at that moment, so it does not matter which comes first. Nothing undecided is ever filed.
2. A decider has the backlog of every queue, from soon after it starts. So the one that takes over hands out tasks in
   the right order at once. Any other replica loads a queue only when it is asked about it.
3. No step does work in proportion to a queue's length, or to the number of queues.
"""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Literal, get_args

from swarmctl.model.keys import task_listing, tasks
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.keys.tasks import ListedState, StoredTask, TaskRef
from swarmctl.model.slots import kinds
from swarmctl.model.slots.leases import Grant
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.decided.ordering import SortedEntries
from swarmctl.protocol.decided.queues.links import Links
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.storage import Storage
from swarmctl.protocol.wire.queues import Rank, RankedPage

AT_ONCE = 500
_SEARCHED_AT_ONCE = 50
_UNUSED_AFTER = 300.0
"""A replica that is no decider then frees the memory."""

Filed = Literal[ListedState, "suspect", "done", "dropped"]
"""A suspect is ready, but not for every agent. Of the done and the dropped, only those that are pinned are filed."""


def look_up(store: Storage, queue: str, task_id: str) -> TaskInfo | None:
    found = tasks.current(store.get(tasks.key_of(queue), tasks.slot_of(task_id)), store.now)
    return task_listing.describe(task_id, found, store.now) if found and found.task.stage != "dropped" else None


class Backlog:
    def __init__(self, env: Environment, name: str, links: Links) -> None:
        self._env = env
        self._links = links
        self.is_paused = False
        self.name, self.key = name, tasks.key_of(name)
        self.loaded: Promise[None] = env.scheduler.promise()
        self._loaded_to = b""
        self._ranks: dict[str, Rank] = {}
        """Plain tuples, which Python's garbage collector stops tracking. A million objects would make it pause."""
        self._in_state: dict[Filed, SortedEntries[Rank]] = {state: SortedEntries() for state in get_args(Filed)}
        self._states: dict[str, Filed] = {}
        """Of those that are not simply waiting."""
        self._suspects: set[str] = set()
        self._forgotten_at: dict[str, float] = {}
        """Of those that are cancelled, on the monotonic clock."""
        self.leases: dict[str, Grant] = {}
        """Of the tasks that are held."""
        self.timeouts: dict[str, float] = {}
        self.suspects_held: dict[str, str] = {}
        """Each with its holder."""
        self.by_lease_id: dict[bytes, str] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._ranks or self.is_paused)

    @property
    def ready(self) -> int:
        """For any agent to take."""
        return 0 if self.is_paused else len(self._in_state["ready"])

    def has_suspect_for(self, agent: str) -> bool:
        return bool(self._in_state["suspect"]) and not self.is_paused and agent not in self.suspects_held.values()

    @property
    def next_due(self) -> float:
        """When the first delayed task is ready, on the monotonic clock."""
        return rank[0] if (rank := self._in_state["delayed"].first) else math.inf

    def counts(self) -> Counts:
        sizes = {state: len(self._in_state[state]) for state in tasks.LISTED_STATES}
        ready = sizes["ready"] + len(self._in_state["suspect"])
        rest = (sizes["delayed"], sizes["running"], sizes["dead"], sizes["blocked"], sizes["cancelled"])
        return Counts(self.name, ready, *rest, self.is_paused)

    def ranked(self, state: ListedState, after: Rank | None = None, with_suspects: bool = True) -> Iterator[Rank]:
        ranks, suspects = self._in_state[state].after(after), self._in_state["suspect"]
        return heapq.merge(ranks, suspects.after(after)) if state == "ready" and suspects and with_suspects else ranks

    def state_of(self, task_id: str) -> Filed | None:
        return self._state_of(rank) if (rank := self._ranks.get(task_id)) else None

    def kept_for(self, task_id: str) -> float:
        """Of a task that is cancelled."""
        return max(0.0, self._forgotten_at[task_id] - self._env.scheduler.now)

    def needing_upkeep(self) -> list[str]:
        return list(self._states)

    def page(self, state: ListedState, after: Rank | None, limit: int) -> RankedPage:
        store, limit = self._env.store, max(1, min(limit, AT_ONCE))
        ranks = islice(self.ranked(state, after), limit)
        page, is_full = key_view.page_of((rank, store.get(self.key, tasks.slot_of(rank[-1]))) for rank in ranks)
        found = [(rank[-1], tasks.current(slot, store.now)) for rank, slot in page]
        listed = [task_listing.describe(task_id, each, store.now) for task_id, each in found if each]
        return RankedPage(listed, page[-1][0] if is_full or len(page) == limit else None)

    def file(self, task_id: str, slot: Slot) -> None:
        if task_id == tasks.PAUSE_ID:
            self.is_paused = bool(slot.live)
            return
        if rank := self._ranks.pop(task_id, None):
            self._in_state[self._state_of(rank)].remove(rank)
            self._suspects.discard(task_id)
            for index in (self._states, self._forgotten_at, self.timeouts, self.suspects_held):
                index.pop(task_id, None)
            if lease := self.leases.pop(task_id, None):
                self.by_lease_id.pop(lease.id, None)
        elif order := tasks.order_if_simply_ready(slot):  # most puts, which every decider files
            rank = self._ranks[task_id] = (0.0, -order[0] or 0.0, order[1], order[2], task_id)
            self._in_state["ready"].add(rank)
            return
        is_stub = len(slot.versions) == 1 and slot.versions[0].expires is not None
        found = None if is_stub else tasks.current(slot, self._env.store.now)
        if task := found.task if found and found.version.expires is None else None:
            self._add(task_id, task)
        if (rank and self._links.dependents) or (task and task.after):
            self._links.file((self.name, task_id), task)

    def promote_some(self) -> bool:
        """Make ready the delayed tasks whose time has come. Returns whether more are due."""
        delayed, now = self._in_state["delayed"], self._env.scheduler.now
        for _ in range(AT_ONCE):
            if (rank := delayed.first) is None or rank[0] > now:
                return False
            delayed.remove(rank)
            rank = self._ranks[rank[-1]] = (0.0, *rank[1:])
            self._in_state[self._state_of(rank)].add(rank)
        return True

    def load_some(self) -> list[str]:
        """Returns the ids that it filed."""
        slots = islice(self._env.store.live(self.key, kinds.TASK, self._loaded_to), AT_ONCE)
        page, is_full = key_view.page_of(slots)
        for slot_id, slot in page:
            self.file(kinds.name_of(slot_id), slot)
        if is_full or len(page) == AT_ONCE:
            self._loaded_to = key_view.just_after(page[-1][0])
        else:
            self.loaded.resolve(None)
        return [kinds.name_of(slot_id) for slot_id, _ in page]

    def _add(self, task_id: str, task: StoredTask) -> None:
        due, now = 0.0, self._env.scheduler.now
        if task.is_suspect:
            self._suspects.add(task_id)
        if task.lease and task.is_held:
            self.leases[task_id], self.by_lease_id[task.lease.id] = task.lease, task_id
            if task.timeout and not task.lease.revoked:
                self.timeouts[task_id] = task.timeout
            if task.is_suspect:
                self.suspects_held[task_id] = task.lease.holder
        if task.stage == "cancelled":  # never more than its whole `keep`, in case a clock was ahead
            self._forgotten_at[task_id] = now + min((task.forgotten or 0.0) - self._env.store.now, task.keep)
        if task.stage != "waiting" and task.stage != "paused":
            self._states[task_id] = task.stage
        elif left := task.due_in(self._env.store.now):
            due = now + left
        rank = self._ranks[task_id] = (due, -task.priority or 0.0, max(task.created, task.due), task.number, task_id)
        self._in_state[self._state_of(rank)].add(rank)

    def _state_of(self, rank: Rank) -> Filed:
        if state := self._states.get(rank[-1]):
            return state
        return "delayed" if rank[0] else "suspect" if rank[-1] in self._suspects else "ready"


class Backlogs:
    """Those of one replica. One that is empty may be dropped, so look a backlog up again after each wait."""

    def __init__(self, env: Environment, feed: ChangeFeed) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._by_name: dict[str, Backlog] = {}
        self.links = Links()
        self._to_load: deque[Backlog] = deque()
        self._search: Promise[None] | None = None
        """On a decider, for the queues that were there when it started. Once that is done, any other is empty."""
        self._used_at = 0.0
        self._listeners: list[Callable[[Backlog, str], None]] = []
        feed.task_listeners.append(self._on_change)

    def listen(self, listener: Callable[[Backlog, str], None]) -> None:
        """It gets the id of each task that was loaded or has changed, once that is filed."""
        self._listeners.append(listener)

    def tick(self) -> None:
        if self._env.name in self._env.config.deciders:
            self._find_all()
        elif self._scheduler.now > self._used_at + _UNUSED_AFTER and not self._to_load:
            self._by_name, self._search = {}, None
            self.links.clear()

    def __getitem__(self, name: str) -> Backlog:
        """It may still be loading."""
        self._used_at = self._scheduler.now
        if (backlog := self._by_name.get(name)) is not None:
            return backlog
        return self._empty(name) if self._has_all else self._open(name)

    @property
    def are_loaded(self) -> bool:
        return self._has_all and not self._to_load

    def state_of(self, ref: TaskRef) -> Filed | None:
        return backlog.state_of(ref[1]) if (backlog := self._by_name.get(ref[0])) else None

    async def loaded(self, name: str | None) -> None:
        """With None, every queue."""
        if name is None:
            await self._find_all()
            while self._to_load:
                await self._to_load[0].loaded
        else:
            await self[name].loaded

    async def up_to_date(self, name: str) -> Backlog:
        """Loaded, and with no delayed task that is due."""
        await self[name].loaded
        while self[name].promote_some():
            await self._scheduler.sleep()
        return self[name]

    async def unfinished(self) -> list[str]:
        """The queues that have unfinished or dead tasks, and perhaps some others."""
        await self._find_all()
        return list(self._by_name)

    async def counts(self, name: str | None) -> list[Counts]:
        """With None, of every queue, also of one that holds only the ids of finished tasks."""
        store, counts = self._env.store, list[Counts]()
        for number, each in enumerate([name] if name else await self._names(store.keys), 1):
            if name or await self._holds_anything(each):
                counts.append((await self.up_to_date(each)).counts())
            if not number % AT_ONCE:
                await self._scheduler.sleep()
        return counts

    async def _holds_anything(self, name: str) -> bool:
        """What has expired, and tombstones, stay in the store until every replica has seen them."""
        store, low = self._env.store, kinds.TASK
        if name in self._by_name and not self._by_name[name].is_empty:
            return True
        while True:
            slots = list(islice(store.scan(tasks.key_of(name), low, kinds.after_tag(kinds.TASK)), _SEARCHED_AT_ONCE))
            if any(tasks.current(slot, store.now) for _, slot in slots):
                return True
            if len(slots) < _SEARCHED_AT_ONCE:
                return False
            low = key_view.just_after(slots[-1][0])
            await self._scheduler.sleep()

    @property
    def _has_all(self) -> bool:
        return self._search is not None and self._search.done

    def _empty(self, name: str) -> Backlog:
        (backlog := Backlog(self._env, name, self.links)).loaded.resolve(None)
        return backlog

    def _open(self, name: str) -> Backlog:
        """Its backlog, which is kept up from now on."""
        if (backlog := self._by_name.get(name)) is None:
            backlog = self._by_name[name] = self._empty(name) if self._has_all else Backlog(self._env, name, self.links)
            if not backlog.loaded.done:
                self._to_load.append(backlog)
                if len(self._to_load) == 1:
                    self._scheduler.spawn(self._load())
        return backlog

    def _find_all(self) -> Promise[None]:
        async def search() -> None:
            for number, name in enumerate(await self._names(self._env.store.live_keys), 1):
                self._open(name)
                if not number % AT_ONCE:
                    await self._scheduler.sleep()

        self._search = self._search or self._scheduler.spawn(search())
        return self._search

    async def _names(self, keys_from: Callable[[str], Iterator[str]]) -> list[str]:
        names, low = list[str](), tasks.KEY_PREFIX
        while True:
            keys = list(islice(takewhile(tasks.is_queue, keys_from(low)), AT_ONCE))
            names += map(tasks.queue_of, keys)
            if len(keys) < AT_ONCE:
                return names
            low = keys[-1] + "\0"
            await self._scheduler.sleep()

    async def _load(self) -> None:
        """A page of one queue in each step. They take turns, so that a short queue does not wait for a long one."""
        while self._to_load:
            await self._scheduler.sleep()
            for task_id in (backlog := self._to_load[0]).load_some():
                for listener in self._listeners:
                    listener(backlog, task_id)
            if not self._to_load.popleft().loaded.done:
                self._to_load.append(backlog)

    def _on_change(self, key: str, slot_id: bytes, slot: Slot) -> None:
        if (backlog := self._by_name.get(name := tasks.queue_of(key))) is None:
            if self._search is None:
                return
            backlog = self._open(name)
        backlog.file(task_id := kinds.name_of(slot_id), slot)
        if backlog.is_empty and backlog.loaded.done and self._has_all:
            del self._by_name[name]
        for listener in self._listeners:
            listener(backlog, task_id)
