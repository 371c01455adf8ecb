"""Dropping history: tombstones, finished leases, and finished actors in clocks.

The *collected point* is a clock that every replica has covered. A slot whose whole clock is under it needs no history:
progress alone says that a value under the point, and not held, is gone. A store that falls behind the point, by being
wiped or put back, is dealt with in `replication/pull.py`.
"""

from __future__ import annotations

import math
from itertools import islice

from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.model.slots.history import tidied
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.keyspace.generations import newest_generation
from swarmctl.protocol.keyspace.key_view import page_of
from swarmctl.protocol.keyspace.shedding import Shedding
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise

_SLOTS_AT_ONCE = 250
_PAUSE = 30.0
_LONGEST_NEW_CHAIN = 100


class Collector:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._store = env.store
        self._work: Promise[None] | None = None
        self._paused_until = -math.inf
        self.has_work = bool(self.point)
        self.total = sum(self.point.values())
        self.shedding = Shedding()

    @property
    def point(self) -> Clock:
        return self._store.state.collected

    @property
    def is_idle(self) -> bool:
        return not self.has_work and (self._work is None or self._work.done)

    def depth_gained(self, before: Slot, after: Slot) -> int:
        """A new chain starts just past `total`, as its author had that."""
        if before.versions:
            return after.depth - before.depth
        return gained if 0 < (gained := after.depth - self.total) <= _LONGEST_NEW_CHAIN else 1

    def pause(self) -> None:
        """Hold the point still for a while: a dump must get the tombstone of each value that it has copied."""
        self._paused_until = self._env.scheduler.now + _PAUSE

    def offer(self, point: Clock) -> None:
        """From the swarm, and taken only by a store that holds all the history under it."""
        is_ready = not (self._store.error or self._store.state.mending or self._env.scheduler.now < self._paused_until)
        if is_ready and covers(self._store.progress, point):
            self.advance(point)

    def advance(self, point: Clock) -> None:
        if not covers(self.point, point):
            self._store.state.collected = join(self.point, point)
            self._store.require_commit()  # of the progress that covers it, too
            self.total, self.has_work = sum(self.point.values()), True

    def tick(self) -> None:
        if self.has_work and (self._work is None or self._work.done):
            self.has_work = False
            self._work = self._env.scheduler.spawn(self._sweep())

    async def _sweep(self) -> None:
        after, generation = 0, newest_generation(self._store)
        self.shedding.start_sweep()
        while True:
            found = islice(self._store.with_history(after), _SLOTS_AT_ONCE)
            page, _ = page_of(((number, record), record.slot) for number, record in found)
            if not page:
                return
            changes = []
            for (_, record), slot in page:
                if (tidy := tidied(record.slot_id, slot, self.point)) is slot and generation:
                    tidy = self.shedding.swept(record, self.point, generation.clock)
                if tidy is not slot:
                    changes.append(record._replace(slot=tidy))
            self._store.rewrite(changes)
            self._env.counters["collected"] += len(changes)
            after = page[-1][0][0]
            await self._env.scheduler.sleep()
