"""Taking in what other replicas wrote. Every replica does this for every write, so it is the hottest path."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, covers
from swarmctl.model.slots.history import lasting, tidied, without_collected
from swarmctl.model.slots.slot import EMPTY, NewRow, Record, Slot, is_lone_value, merge, slot_from_wire
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.keyspace.sharded_slots import note_marker
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.frames import checked

_NOTED = (kinds.FLOOR, kinds.MARKER, kinds.TASK, kinds.CLEARED)
"""Their arrival sets more in motion."""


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
        self.advanced: set[str] = set()
        """The actors for which it did, until the relay takes them."""
        self.fence: Clock | None = None
        """While a store that was behind is being purged: the collected point that it will have."""
        self.taken: set[tuple[str, bytes]] | None = None
        """If set, it gathers the places of all that is merged."""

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

    def take_packed(self, packed: Sequence[object], source: Clock) -> int:
        """As `take`, but what is new here goes straight into the store, and watchers are not told."""
        progress, is_doubted = self._store.progress, bool(self._doubted_under(source))
        new, others = [], []
        for row in checked(_checked_rows, packed, "page"):
            if is_doubted or row[1][:1] in _NOTED or covers(progress, row[3]):
                others.append(row)
            else:
                new.append(row)
        held = self._store.put_new(new) if new else []
        self.applied += len(new) - len(held)
        records = [Record(key, at, slot or slot_from_wire(unpack(body))) for key, at, body, _, slot in held + others]
        return len(new) - len(held) + self.take(records, source)

    def is_doubtful(self, records: Iterable[Record]) -> bool:
        """Whether they have a value that we collected, or lost to damage. Only its source's progress can tell."""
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

    def purge(self, current: Iterable[tuple[tuple[str, bytes], Slot | None]], point: Clock) -> int:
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
                self.advanced.add(actor)

    def _doubted_under(self, source: Clock | None) -> Clock:
        """A store that covers the collected point holds nothing that was deleted under it. Any other may."""
        point = self._collected.point if self.fence is None else self.fence
        return {} if source is not None and covers(source, point) else point

    def _is_only_history(self, slot_id: bytes, ours: Slot, merged: Slot) -> bool:
        """A peer that collected later than we did holds more of the past, and no more of the present."""
        new = {actor: counter for actor, counter in merged.clock.items() if counter > ours.clock.get(actor, 0)}
        return lasting(slot_id, merged) == lasting(slot_id, ours) and covers(self._store.progress, new)

    def _keep(self, key: str, slot_id: bytes, before: Slot, slot: Slot) -> None:
        if self.taken is not None:
            self.taken.add((key, slot_id))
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
