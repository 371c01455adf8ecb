"""Deleting the values whose time is up. Reads hide them from that instant; a tombstone then makes it final.

- A tombstone can't be taken back, so it is written only while a majority of the servers' clocks agree on the time.
- It replaces only the versions that have expired. A sibling, or a write that has yet to arrive, survives it.
- Any replica may write it, and two that both do harm nothing. To spare the work, they take turns by their rank.
"""

from __future__ import annotations

import math
from itertools import islice

from swarmctl.model.keys import tasks
from swarmctl.model.slots import kinds
from swarmctl.protocol.keyspace.changes import REMEMBERED_CHANGES, ChangeFeed
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise

GRACE = 30.0
"""How long a replica leaves the work to each that comes before it. Two that both did it would do no harm."""
_SLOTS_AT_ONCE = 250


class Expiry:
    def __init__(self, env: Environment, author: Author, feed: ChangeFeed) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._feed = feed
        self._told_through = env.time.now
        self._work: Promise[None] | None = None

    def tell_watchers(self) -> None:
        after, self._told_through = self._told_through, self._store.now
        if self._feed.is_watched:
            expired = list(islice(self._store.expiring(after, self._told_through), REMEMBERED_CHANGES + 1))
            for _, key, _ in expired:  # one more than the feed remembers makes the watchers scan again
                self._feed.note(key)

    def tick(self, replicas_before: int) -> None:
        if (self._work is None or self._work.done) and self._due(replicas_before, 1):
            self._work = self._env.scheduler.spawn(self._delete(replicas_before))

    def _due(self, replicas_before: int, most: int) -> list[tuple[float, str, bytes]]:
        if not self._env.time.is_agreed or self._store.state.mending or self._store.error:
            return []
        return list(islice(self._store.expiring(-math.inf, self._env.time.now - GRACE * replicas_before), most))

    async def _delete(self, replicas_before: int) -> None:
        while due := self._due(replicas_before, _SLOTS_AT_ONCE):
            for _, key, slot_id in due:
                slot = self._store.get(key, slot_id)
                kept = [version for version in slot.live if not version.has_expired(self._env.time.now)]
                if slot_id[:1] == kinds.TASK:
                    kept = tasks.outliving(slot, self._env.time.now)
                if len(kept) < len(slot.live):
                    self._author.write(key, slot_id, slot, None, self._env.name, slot.depth, None, kept)
                    self._env.counters["expired"] += 1
                    if self._store.is_step_full:
                        break
            await self._author.between_steps()
