"""Taking in what other replicas wrote. Every replica does this for every write, so it is the hottest path.

- Merging slots is commutative and idempotent (`model/slots/slot.py`), so they may come in any order, and twice.
- Taking slots and raising progress are two steps. A slot may be taken from anybody at any time. Progress rises only
  in `adopt`, whose caller vouches that nothing under it is missing.
- A deleted value must not come back once its tombstone is collected. So a value under the collected point that we don't
  hold is dropped, unless it comes from a store that covers the point too. Such a store has had every tombstone, so its
  value is live, and ours was lost to damage.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, covers
from swarmctl.model.slots.history import lasting, tidied, without_collected
from swarmctl.model.slots.slot import EMPTY, NewRow, Record, Slot, is_lone_value, merge, slot_from_wire
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.collected import Collected, Place
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.keyspace.sharded_slots import note_marker
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.frames import checked

_WITH_EFFECTS = (kinds.FLOOR, kinds.MARKER, kinds.TASK, kinds.CLEARED)
"""`_keep` tells other parts of these, so they can't go straight into the store."""


class Merger:
    def __init__(
        self, env: Environment, author: Author, pruner: Pruner, collected: Collected, feed: ChangeFeed
    ) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._pruner = pruner
        self._collected = collected
        self._feed = feed
        self.applied = 0
        self.advances = 0
        """Rises whenever progress does."""
        self._advanced: set[str] = set()
        """The actors for which it did, since the last `take_advanced`."""
        self._fence: Clock | None = None
        self._noted: set[Place] | None = None

    @property
    def is_fenced(self) -> bool:
        return self._fence is not None

    @contextmanager
    def fenced(self, point: Clock) -> Iterator[None]:
        """Meanwhile, treat `point` as collected already. Or else what a purge has dropped could come in behind it."""
        self._fence = point
        try:
            yield
        finally:
            self._fence = None

    @contextmanager
    def noting(self, places: set[Place] | None) -> Iterator[None]:
        """Meanwhile, add the place of each slot that changes to `places`. With None, note none."""
        outer, self._noted = self._noted, places
        try:
            yield
        finally:
            self._noted = outer

    def take(self, records: Iterable[Record], source: Clock | None = None) -> int:
        """Merge slots from a store with the progress `source`, if that is known. Returns how many changed ours."""
        store, progress, feed = self._store, self._store.progress, self._feed
        changed, point = 0, self._doubted_under(source)
        for key, slot_id, theirs in records:
            # Under our progress we hold it or have dropped it, and either way there is no need to look.
            if covers(progress, theirs.clock):
                continue
            ours = store.get(key, slot_id)
            if point and slot_id[:1] in kinds.FORGETTABLE:
                theirs = without_collected(theirs, ours, point)
            if (merged := merge(ours, theirs)) is not ours:
                if self._collected.shed:
                    merged = self._collected.without_shed(key, slot_id, ours, merged)
                self._keep(key, slot_id, ours, merged)
                changed += 1
            if feed.is_watched:  # even if we held it: an entry shows only once progress reaches it
                feed.note(key)
        self.applied += changed
        return changed

    def take_packed(self, packed: Sequence[object], source: Clock | None) -> int:
        """As `take`, but what is new here goes straight into the store, and watchers are not told."""
        progress, doubted = self._store.progress, self._doubted_under(source).keys()
        new, others = [], []
        for row in checked(_checked_rows, packed, "page"):
            if not doubted.isdisjoint(row[3]) or row[1][:1] in _WITH_EFFECTS or covers(progress, row[3]):
                others.append(row)
            else:
                new.append(row)
        held = self._store.put_new(new) if new else []
        self.applied += len(new) - len(held)
        records = [Record(key, at, slot or slot_from_wire(unpack(body))) for key, at, body, _, slot in held + others]
        return len(new) - len(held) + self.take(records, source)

    def is_doubtful(self, records: Iterable[Record]) -> bool:
        """Whether they have an old value that we lack. Only its source's progress can tell if it is deleted or lost."""
        if point := self._doubted_under(None):
            for key, slot_id, theirs in records:
                for version in theirs.versions if slot_id[:1] in kinds.FORGETTABLE else ():
                    is_old = version.is_covered_by(point) and version.value is not None
                    if is_old and version not in self._store.get(key, slot_id).versions:
                        return True
        return False

    def mend(self, records: Iterable[Record], source: Clock, *, dry_run: bool = False) -> int:
        """Merge slots whatever progress says, as anti-entropy must. Returns how many were more than history."""
        changed, point, collected = 0, self._doubted_under(source), self._collected.point
        for key, slot_id, theirs in records:
            if slot_id[:1] == kinds.ENTRY and self._pruner.is_pruned(key, theirs):
                continue
            ours = self._store.get(key, slot_id)
            if point and slot_id[:1] in kinds.FORGETTABLE:
                theirs = without_collected(theirs, ours, point)
            merged = merge(ours, theirs)
            if merged is ours or tidied(slot_id, merged, collected) == tidied(slot_id, ours, collected):
                continue
            changed += not self._is_only_history(slot_id, ours, merged)
            if not dry_run:
                self._keep(key, slot_id, ours, merged)
                self._collected.needs_sweep |= covers(collected, merged.clock)
                self.applied += 1
                if self._feed.is_watched:
                    self._feed.note(key)
        return changed

    def purge(self, current: Iterable[tuple[Place, Slot | None]], point: Clock) -> int:
        """Drop each value under `point` that these slots, of a store that covers it, no longer hold."""
        changes = []
        for (key, slot_id), theirs in current:
            if theirs:  # it may have what replaced the value only just now
                self.take([Record(key, slot_id, theirs)], point)
            ours = self._store.get(key, slot_id)
            if (kept := without_collected(ours, theirs or EMPTY, point)) is not ours:
                changes.append(Record(key, slot_id, kept))
        self._store.rewrite(changes)
        for change in changes:
            if change.slot_id[:1] == kinds.TASK:
                self._feed.note_task(*change)
        return len(changes)

    def adopt(self, vector: Mapping[str, int]) -> None:
        """Call only when every slot that the sender held under `vector` has been taken."""
        store = self._store
        for actor, counter in vector.items():
            if counter > store.progress.get(actor, 0):
                if actor == store.state.actor:
                    self._env.report(f"a peer holds writes of {actor} that this store lacks; it gets a new actor")
                    self._author.end_actor()
                store.advance(actor, counter)
                self.advances += 1
                self._advanced.add(actor)

    def take_advanced(self) -> set[str]:
        advanced, self._advanced = self._advanced, set()
        return advanced

    def _doubted_under(self, source: Clock | None) -> Clock:
        """A store that covers the collected point holds nothing that was deleted under it. Any other may."""
        point = self._collected.point if self._fence is None else self._fence
        return {} if source is not None and covers(source, point) else point

    def _is_only_history(self, slot_id: bytes, ours: Slot, merged: Slot) -> bool:
        """Whether `merged` only adds tombstones and clock entries that we have collected, and the peer has not yet."""
        new = {actor: counter for actor, counter in merged.clock.items() if counter > ours.clock.get(actor, 0)}
        return lasting(slot_id, merged) == lasting(slot_id, ours) and covers(self._store.progress, new)

    def _keep(self, key: str, slot_id: bytes, before: Slot, slot: Slot) -> None:
        if self._noted is not None:
            self._noted.add((key, slot_id))
        self._store.put(key, slot_id, slot)
        if slot.versions:
            self._env.time.note_stamp(slot.versions[-1].time)
        if (tag := slot_id[:1]) in kinds.CHAINED:
            self._env.counters["depth_gained"] += self._collected.depth_gained(before, slot)
        elif tag == kinds.FLOOR:
            self._pruner.floor_changed(key, slot_id, slot)
        elif tag == kinds.TASK:
            self._feed.note_task(key, slot_id, slot)
        elif tag == kinds.MARKER:
            note_marker(self._store, key)
        elif tag == kinds.CLEARED and slot.values != before.values:
            self._store.state.clearing = {**self._store.state.clearing, key: self._store.now}


def _checked_rows(packed: Any) -> list[NewRow]:
    rows: list[NewRow] = []
    for key, slot_id, body in packed:
        fields = unpack(body)
        if type(key) is str and type(slot_id) is bytes and slot_id[:1] in kinds.DATA and is_lone_value(fields):
            rows.append((key, slot_id, body, fields[0], None))
        else:
            slot = Record.decoded((key, slot_id, fields)).slot
            rows.append((key, slot_id, body, slot.clock, slot))
    return rows
