"""Writes that are made on top of the store, and do not reach it until they are decided.

- Each job reads what the jobs before it drafted, so a batch is as if they had run one after another.
- Nothing here reaches the store, a read or a peer's store. A draft that is not decided is simply started afresh.
- While a batch is kept open, plain writes go on arriving in the store. If one lands under a drafted slot, later jobs
  would not see it, so `resume` has the batch closed.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator
from itertools import chain, starmap
from operator import eq, itemgetter
from typing import NamedTuple

from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, join
from swarmctl.model.slots.slot import Record, Slot
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.runtime.memos import Memos
from swarmctl.protocol.runtime.state import HardState
from swarmctl.protocol.runtime.storage import Provenance, Storage


class DraftAuthor(Author):
    def actor(self) -> str:
        """Only the proposer may choose it: a batch names its dots by one actor."""
        return self._store.state.actor or ""


class Savepoint(NamedTuple):
    writes: int
    counter: int
    size: int


class Draft:
    """A `SlotStore`: reads see the store with the drafted slots over it, and writes go only to the draft."""

    provenance: Provenance = "unbroken"

    def __init__(self, store: Storage) -> None:
        self._store = store
        self.state = HardState()
        self.progress: Clock = {}
        self._slots: dict[str, dict[bytes, Slot]] = {}
        self._tags: dict[str, set[bytes]] = {}
        self._undo: list[tuple[str, bytes, Slot | None]] = []
        self._beneath: dict[tuple[str, bytes], Slot] = {}
        self.size = self.writes = 0

    @property
    def memos(self) -> Memos:
        """Always empty: the store's know nothing of what is drafted."""
        return Memos()

    @property
    def now(self) -> float:
        return self._store.now

    def start(self, actor: str, last_time: float) -> None:
        """With nothing in it. Its writes will be by `actor`."""
        self.state.actor, self.state.marked, self.state.last_time = actor, self._store.state.marked, last_time
        self.state.mending = self._store.state.mending
        self.progress, self._slots, self._tags, self._beneath = dict(self._store.progress), {}, {}, {}
        self._undo = []
        self.size = self.writes = 0

    def savepoint(self) -> Savepoint:
        return Savepoint(len(self._undo), self.progress.get(self.state.actor or "", 0), self.size)

    def roll_back(self, savepoint: Savepoint) -> None:
        """The dots are drawn again, which is safe as they have not left the draft."""
        while len(self._undo) > savepoint.writes:
            key, slot_id, before = self._undo.pop()
            if before:
                self._slots[key][slot_id] = before
            else:
                del self._slots[key][slot_id], self._beneath[key, slot_id]
                self._tags.pop(key, None)
        self._tags |= {key: {at[:1] for at in slots} for key, slots in self._slots.items() if key not in self._tags}
        self.writes, self.progress[self.state.actor or ""], self.size = savepoint

    def resume(self) -> bool:
        """Go on after a pause. Returns False if the draft would hide something that has reached the store since."""
        self.state.marked = self.state.marked or self._store.state.marked
        self.progress = join(self.progress, self._store.progress)
        return all(map(eq, starmap(self._store.get, self._beneath), self._beneath.values()))

    def written(self, key: str, slot_id: bytes) -> Slot | None:
        return self._slots[key].get(slot_id) if key in self._slots else None

    def written_in(self, key: str) -> Container[bytes]:
        return self._slots.get(key, ())

    def records(self) -> list[Record]:
        return [Record(key, slot_id, slot) for key, slots in self._slots.items() for slot_id, slot in slots.items()]

    def get(self, key: str, slot_id: bytes) -> Slot:
        return self.written(key, slot_id) or self._store.get(key, slot_id)

    def issue(self, key: str, slot_id: bytes, slot: Slot, actor: str, counter: int) -> None:
        self._undo.append((key, slot_id, before := self.written(key, slot_id)))
        if not before:
            self._beneath[key, slot_id] = self._store.get(key, slot_id)
        self._slots.setdefault(key, {})[slot_id] = slot
        self._tags.setdefault(key, set()).add(slot_id[:1])
        self.progress[actor] = counter
        self.size += slot.size
        self.writes += 1

    def tags(self, key: str) -> set[bytes]:
        tags = self._store.tags(key)
        return tags | self._tags[key] if key in self._tags and not self._tags[key] <= tags else tags

    def scan(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        return self._over(self._store.scan(key, low, high), key, low, high)

    def live(self, key: str, tag: bytes, low: bytes = b"") -> Iterator[tuple[bytes, Slot]]:
        rows = self._over(self._store.live(key, tag, low), key, max(tag, low), kinds.after_tag(tag))
        return (item for item in rows if item[1].live)

    def entries_before(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        """An actor's drafted entries are later than all of its stored ones."""
        drafted = [item for item in self._slots.get(key, {}).items() if low <= item[0] < high]
        return chain(reversed(drafted), self._store.entries_before(key, low, high))

    def _over(
        self, stored: Iterator[tuple[bytes, Slot]], key: str, low: bytes, high: bytes
    ) -> Iterator[tuple[bytes, Slot]]:
        drafted = {slot_id: slot for slot_id, slot in self._slots.get(key, {}).items() if low <= slot_id < high}
        unchanged = (item for item in stored if item[0] not in drafted)
        return heapq.merge(unchanged, sorted(drafted.items(), key=itemgetter(0)), key=itemgetter(0))
