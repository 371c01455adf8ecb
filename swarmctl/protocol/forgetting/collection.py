"""The sweep that drops history: tombstones, finished leases, and finished actors in clocks.

- A slot loses history only if its *whole* clock is under the collected point. Every replica then has that slot or a
  later one, so none holds a value that only the dropped tombstone or clock entry would have replaced.
- What goes is a function of the slot and the point alone (`model/slots/history.py`). So replicas sweep without a word
  to each other, and those with the same point end with the same digests.
- A sweep changes no read, so it may stop at any slot. After a restart it begins again.
"""

from __future__ import annotations

from swarmctl.model.slots.history import tidied
from swarmctl.model.slots.slot import Record, Slot
from swarmctl.protocol.forgetting.shedding import Shedding
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.generations import newest_generation
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise

_SLOTS_AT_ONCE, _SLOTS_AT_ONCE_WHEN_LATE = 250, 2000
_BULK_WRITES, _REST = 1500, 0.2
"""A sweep rests while more writes than this come within a rest's time: an agent waits for those, and nobody for it."""
_LATE_AFTER = 60.0
"""From then on its steps are as long as a bulk write's and it never rests, or endless deletes would outrun it."""


class GarbageCollector:
    def __init__(self, env: Environment, collected: Collected) -> None:
        self._env = env
        self._store = env.store
        self._collected = collected
        self._shedding = Shedding(collected)
        self._work: Promise[None] | None = None
        self._writes = self._counted_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._collected.needs_sweep and (self._work is None or self._work.done)

    def tick(self) -> None:
        if self._collected.needs_sweep and (self._work is None or self._work.done):
            self._collected.needs_sweep = False
            self._work = self._env.scheduler.spawn(self._sweep())

    async def _sweep(self) -> None:
        scheduler, collected, generation = self._env.scheduler, self._collected, newest_generation(self._store)

        def swept(record: Record) -> Slot:
            _, slot_id, slot = record
            if (tidy := tidied(slot_id, slot, point)) is slot and generation:
                return self._shedding.swept(record, point, generation.clock)
            return tidy

        self._shedding.start_sweep()
        after, late_at = 0, scheduler.now + _LATE_AFTER
        while True:
            point, is_late = collected.point, scheduler.now >= late_at
            if self._is_amid_bulk_write() and not is_late:
                await scheduler.sleep(_REST)
                continue
            changed, after = self._store.tidy(after, _SLOTS_AT_ONCE_WHEN_LATE if is_late else _SLOTS_AT_ONCE, swept)
            self._env.counters["collected"] += changed
            if not after:
                return
            await scheduler.sleep()

    def _is_amid_bulk_write(self) -> bool:
        """Its spans may each be small, with several turns between them, so writes are counted over a rest's time."""
        writes, now = sum(self._store.progress.values()), self._env.scheduler.now
        is_bulk = writes - self._writes > _BULK_WRITES
        if is_bulk or now >= self._counted_at + _REST:
            self._writes, self._counted_at = writes, now
        return is_bulk
