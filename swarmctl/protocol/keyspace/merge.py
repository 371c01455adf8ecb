"""Taking in what other replicas wrote. Every replica does this for every write, so it is the hottest path.

- Merging slots is commutative and idempotent (`model/slots/slot.py`), so they may come in any order, and twice.
- A row is stored as it came, if we lack its slot or it simply replaces ours. Only the others are unpacked and merged.
  A block is stored whole if we hold just the rows that it replaces (`model/slots/blocks.py`).
- Taking slots and raising progress are two steps. A slot may be taken from anybody at any time. Progress rises only
  in `adopt`, whose caller vouches that nothing under it is missing.
- A deleted value must not come back once its tombstone is collected. So a value under the collected point that we don't
  hold is dropped, unless it comes from a store that covers the point too. Such a store has had every tombstone, so its
  value is live, and ours was lost to damage.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import ABSENT, Block
from swarmctl.model.slots.clock import Clock, covers
from swarmctl.model.slots.history import lasting, tidied, without_collected
from swarmctl.model.slots.rows import Bundle, Replaced, Row
from swarmctl.model.slots.slot import EMPTY, Place, Record, Slot, merge
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.keyspace.sharded_slots import note_marker
from swarmctl.protocol.runtime.environment import Environment

_WITH_EFFECTS = frozenset((kinds.FLOOR, kinds.MARKER, kinds.CLEARED))
"""Other parts read these as they come (`_keep`), so they are always unpacked."""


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

    def take_rows(self, rows: Iterable[Row], source: Clock | None = None) -> int:
        """Merge rows from a store with the progress `source`, if that is known. Returns how many changed ours."""
        store, point, shed = self._store, self._doubted_under(source), self._collected.shed
        progress, plain, others = store.progress, [], []
        for row in rows:
            # Under our progress we hold it or have dropped it, and either way there is no need to look.
            if covers(progress, row.clock):
                continue
            if row.slot_id[:1] in _WITH_EFFECTS or (point and row.has_value_under(point)) or (shed and row[:2] in shed):
                others.append(row)
            else:
                plain.append(row)
        kept, collided = store.put_newer(plain) if plain else ([], [])
        if changed := len(kept):
            self._note_kept(kept)
        if len(others := collided + others) > 1:
            store.prefetch_slots([row[:2] for row in others])
        for row in others:
            changed += self._merge(row.key, row.slot_id, row.slot, point, row)
        return changed

    def take_whole_blocks(self, bundles: Iterable[Bundle]) -> list[Row]:
        """Returns the rows of those that can't be kept whole, for `take_rows`."""
        store, point, rows = self._store, self._doubted_under(None), []
        for block in map(Block.out_of, bundles):
            is_news = block.first > max(store.progress.get(block.actor, 0), point.get(block.actor, 0))
            if is_news and store.put_block(block):
                count, new = len(block.keys), block.replaced_checksums.count(ABSENT)
                gained = count - new + new * self._collected.first_gain(block.first_depth)
                self._env.time.note_stamp(block.time)
                self._note_stored(count, ((key, kinds.REGISTER) for key in block.keys), gained)
            else:
                rows += block.rows()
        return rows

    def take(self, records: Sequence[Record], source: Clock | None = None) -> int:
        """The same for slots that this replica has unpacked already."""
        progress, point = self._store.progress, self._doubted_under(source)
        records = [record for record in records if not covers(progress, record.slot.clock)]
        if len(records) > 1:
            self._store.prefetch_slots([record[:2] for record in records])
        return sum([self._merge(key, slot_id, slot, point) for key, slot_id, slot in records])

    def is_doubtful(self, rows: Iterable[Row]) -> bool:
        """Whether they have an old value that we lack. Only its source's progress can tell if it is deleted or lost."""
        if point := self._doubted_under(None):
            for row in rows:
                if row.has_value_under(point) and row.slot_id[:1] in kinds.FORGETTABLE:
                    theirs, ours = row.slot, self._store.get(row.key, row.slot_id)
                    if without_collected(theirs, ours, point) is not theirs:
                        return True
        return False

    def mend(self, rows: Iterable[Row], source: Clock, *, dry_run: bool = False) -> int:
        """Merge slots whatever progress says, as anti-entropy must. Returns how many were more than history."""
        changed, point, collected = 0, self._doubted_under(source), self._collected.point
        for key, slot_id, theirs in ((row.key, row.slot_id, row.slot) for row in rows):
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

    def _note_kept(self, kept: Sequence[tuple[Row, Replaced]]) -> None:
        """All that `_merge` would have done besides storing them, from what a row says of its slot."""
        time, first_gain, gained = self._env.time, self._collected.first_gain, 0
        for row, before in kept:
            if row.time >= time.now:
                time.note_stamp(row.time)
            if (tag := row.slot_id[:1]) in kinds.CHAINED:
                gained += first_gain(row.depth) if before is EMPTY else row.depth - before.depth
            elif tag == kinds.TASK:
                self._feed.note_task(row.key, row.slot_id, row.slot)
        self._note_stored(len(kept), (row[:2] for row, _ in kept), gained)

    def _note_stored(self, count: int, places: Iterable[Place], depth_gained: int) -> None:
        self._env.counters["depth_gained"] += depth_gained
        self.applied += count
        for place in places if self._noted is not None or self._feed.is_watched else ():
            if self._noted is not None:
                self._noted.add(place)
            if self._feed.is_watched:
                self._feed.note(place[0])

    def _merge(self, key: str, slot_id: bytes, came: Slot, point: Clock, row: Row | None = None) -> bool:
        """Returns whether ours changed. If theirs replaces it outright, their row is kept as it came."""
        ours, theirs = self._store.get(key, slot_id), came
        if point and slot_id[:1] in kinds.FORGETTABLE:
            theirs = without_collected(theirs, ours, point)
        if is_new := (merged := merge(ours, theirs)) is not ours:
            if self._collected.shed:
                merged = self._collected.without_shed(key, slot_id, ours, merged)
            self._keep(key, slot_id, ours, merged, row if merged is came else None)
        if self._feed.is_watched:  # even if we held it: an entry shows only once progress reaches it
            self._feed.note(key)
        return is_new

    def _keep(self, key: str, slot_id: bytes, before: Slot, slot: Slot, row: Row | None = None) -> None:
        self.applied += 1
        if self._noted is not None:
            self._noted.add((key, slot_id))
        self._store.put(key, slot_id, slot, row)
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
