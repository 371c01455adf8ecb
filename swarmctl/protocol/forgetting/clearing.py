"""Writing the tombstones of members that were cleared at once (`model/slots/cleared.py`), so they can be collected.

Any replica may do it, and two that both do harm nothing. The one that was asked for the delete starts at once. The
others wait their turn, and wait again for as long as they see the work go on. They usually find nothing left.

Reads hide the members from the moment that the clearing slot arrives, so nothing depends on how far this has got. Every
replica that gets the slot notes the key in `state.clearing`, in the same commit, so no crash leaves the work undone.
"""

from __future__ import annotations

from itertools import islice

from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.forgetting import expiry
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise


class Clearing:
    def __init__(self, env: Environment, author: Author) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._under_way: dict[str, Promise[None]] = {}
        self._fronts: dict[str, bytes | None] = {}
        """By key, its first member to be erased, as of when the wait began."""

    def is_due(self, key: str) -> bool:
        return key in self._store.state.clearing and not (self._store.error or self._env.is_held)

    def finish(self, key: str) -> Promise[None]:
        if (work := self._under_way.get(key)) is None:
            work = self._under_way[key] = self._env.scheduler.spawn(self._erase(key))
            work.then(lambda _: self._under_way.pop(key))
        return work

    def tick(self, replicas_before: int) -> None:
        state, now, fronts = self._store.state, self._store.now, self._fronts
        self._fronts = fronts = {key: fronts[key] if key in fronts else self._front(key) for key in state.clearing}
        for key, noted in state.clearing.items():
            if key in self._under_way or abs(now - noted) <= expiry.GRACE * (replicas_before + 1):
                continue
            if (front := self._front(key)) in (None, fronts[key]):
                self.finish(key)
            else:
                fronts[key], state.clearing = front, {**state.clearing, key: now}

    def _front(self, key: str) -> bytes | None:
        for tag in kinds.MEMBERS:
            clock = key_view.cleared(self._store, key, tag)
            for slot_id, slot in self._page(key, tag, tag) if clock else ():
                if any(each.is_covered_by(clock) for each in slot.live):
                    return slot_id
        return None

    def _page(self, key: str, tag: bytes, low: bytes) -> list[tuple[bytes, Slot]]:
        return key_view.page_of(islice(self._store.live(key, tag, low), key_view.FEW_MEMBERS))[0]

    async def _erase(self, key: str) -> None:
        state = self._store.state
        while self.is_due(key):
            clocks = [key_view.cleared(self._store, key, tag) for tag in kinds.MEMBERS]
            for tag in [tag for tag, clock in zip(kinds.MEMBERS, clocks, strict=True) if clock]:
                low: bytes | None = tag
                while low is not None:
                    await self._author.between_steps()
                    if not self.is_due(key):
                        return
                    low = self._erase_page(key, tag, low)
            if clocks == [key_view.cleared(self._store, key, tag) for tag in kinds.MEMBERS]:
                state.clearing = {other: noted for other, noted in state.clearing.items() if other != key}

    def _erase_page(self, key: str, tag: bytes, low: bytes) -> bytes | None:
        """Returns where to go on."""
        clock = key_view.cleared(self._store, key, tag)
        page = self._page(key, tag, low)
        for slot_id, slot in page:
            if len(kept := [each for each in slot.live if not each.is_covered_by(clock)]) < len(slot.live):
                self._author.write(key, slot_id, slot, None, self._env.name, slot.depth, None, kept)
        return key_view.just_after(page[-1][0]) if page else None
