"""The sweep that drops history: tombstones, finished leases, and finished actors in clocks.

- A slot loses history only if its *whole* clock is under the collected point. Every replica then has that slot or a
  later one, so none holds a value that only the dropped tombstone or clock entry would have replaced.
- What goes is a function of the slot and the point alone (`model/slots/history.py`). So replicas sweep without a word
  to each other, and those with the same point end with the same digests.
- A sweep changes no read, so it may stop at any slot. After a restart it begins again.
"""

from __future__ import annotations

from itertools import islice

from swarmctl.model.slots.history import tidied
from swarmctl.protocol.forgetting.shedding import Shedding
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.generations import newest_generation
from swarmctl.protocol.keyspace.key_view import page_of
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise

_SLOTS_AT_ONCE = 250


class GarbageCollector:
    def __init__(self, env: Environment, collected: Collected) -> None:
        self._env = env
        self._store = env.store
        self._collected = collected
        self._shedding = Shedding(collected)
        self._work: Promise[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._collected.needs_sweep and (self._work is None or self._work.done)

    def tick(self) -> None:
        if self._collected.needs_sweep and (self._work is None or self._work.done):
            self._collected.needs_sweep = False
            self._work = self._env.scheduler.spawn(self._sweep())

    async def _sweep(self) -> None:
        after, generation = 0, newest_generation(self._store)
        self._shedding.start_sweep()
        while True:
            rows = islice(self._store.with_history(after), _SLOTS_AT_ONCE)
            page, _ = page_of(((number, record), record.slot) for number, record in rows)
            if not page:
                return
            changes = []
            for (_, record), slot in page:
                if (tidy := tidied(record.slot_id, slot, self._collected.point)) is slot and generation:
                    tidy = self._shedding.swept(record, self._collected.point, generation.clock)
                if tidy is not slot:
                    changes.append(record._replace(slot=tidy))
            self._store.rewrite(changes)
            self._env.counters["collected"] += len(changes)
            after = page[-1][0][0]
            await self._env.scheduler.sleep()
