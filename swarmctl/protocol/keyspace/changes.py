"""Which keys changed, for watchers. They ask and then read, so a slow one costs the replica nothing.

One bounded list serves them all. A watcher that has fallen off its end is told to scan again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import islice

from swarmctl.model.keys import tasks
from swarmctl.model.slots import kinds
from swarmctl.model.slots.leases import PLACE_PREFIX
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.requests import Changed, Position

REMEMBERED_CHANGES = 10_000
LONGEST_WAIT = 10.0
_FORGET_WATCHERS_AFTER = 120.0


class ChangeFeed:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self.is_watched = False
        self.task_listeners: list[Callable[[str, bytes, Slot], None]] = []
        self._changes: deque[str] = deque(maxlen=REMEMBERED_CHANGES)
        self._count = 0
        self._series = env.random.getrandbits(48)
        self._asked_at = 0.0
        self._waiting: dict[Promise[None], str] = {}

    def note(self, key: str) -> None:
        """Callers check `is_watched` first, to save the call."""
        if tasks.is_queue(key) or key.startswith(PLACE_PREFIX):
            return
        if key == kinds.NO_KEY:
            return
        self._changes.append(key)
        self._count += 1
        if self._waiting:
            for woken in [woken for woken, prefix in self._waiting.items() if key.startswith(prefix)]:
                del self._waiting[woken]
                woken.resolve(None)

    def note_task(self, key: str, slot_id: bytes, slot: Slot) -> None:
        for listener in self.task_listeners:
            listener(key, slot_id, slot)

    def restart(self) -> None:
        """Have every watcher scan again."""
        self._series += 1
        self._changes.clear()
        for woken in self._waiting:
            woken.resolve(None)

    def tick(self) -> None:
        if self.is_watched and self._env.scheduler.now - self._asked_at > _FORGET_WATCHERS_AFTER:
            self.is_watched = False
            self.restart()

    async def changes(self, prefix: str, position: Position | None, wait: float) -> Changed:
        """The keys that changed since `position`, waiting a while for one; None if the watcher must scan."""
        scheduler = self._env.scheduler
        self.is_watched, self._asked_at = True, scheduler.now
        keys = self._since(prefix, position)
        if keys == []:
            position = Position(self._series, self._count)
            woken: Promise[None] = scheduler.promise()
            self._waiting[woken] = prefix
            await scheduler.first([woken], wait if 0 <= wait < LONGEST_WAIT else LONGEST_WAIT)
            if self._waiting.pop(woken, None) is None or woken.done:
                keys = self._since(prefix, position)
        return Changed(keys, Position(self._series, self._count))

    def _since(self, prefix: str, position: Position | None) -> list[str] | None:
        if (
            position is None
            or position.series != self._series
            or not 0 <= self._count - position.changes <= len(self._changes)
        ):
            return None
        newest_first = dict.fromkeys(islice(reversed(self._changes), self._count - position.changes))
        return [key for key in reversed(newest_first) if key.startswith(prefix)]
