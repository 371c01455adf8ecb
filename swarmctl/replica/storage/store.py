"""A replica's store: SQLite tables, with the latest changes held in memory and made durable in a journal.

Keeping indexes up to date at every commit would take most of a server's CPU. So a commit appends one row to the
journal, and every few seconds the changed slots go into the indexed tables together. Reads see both.
"""

from __future__ import annotations

import heapq
import math
import sqlite3
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import groupby, islice, starmap
from operator import itemgetter, xor
from random import Random

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.limits import MIB
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, join
from swarmctl.model.slots.slot import EMPTY, NewRow, PackedRecord, Record, Slot, as_stored
from swarmctl.protocol.runtime.memos import Memos
from swarmctl.protocol.runtime.state import HardState
from swarmctl.protocol.runtime.storage import DedupRecord, Provenance
from swarmctl.replica.storage import traits
from swarmctl.replica.storage.journal import Commit, Uncommitted, Unsynced
from swarmctl.replica.storage.schema import check_swarm
from swarmctl.replica.storage.tables import BYTES_PER_WORK, Row, Tables
from swarmctl.replica.storage.touched import TouchedKeys
from swarmctl.replica.storage.witness import Mark, Witness, provenance_of

INDEX_AFTER_SECONDS = 3.0
INDEX_AFTER_BYTES = MIB
"""About 2,000 small writes, which take some 30 ms to index."""
CACHE_BYTES = 2 * MIB
_STEP_WORK = 2000
"""In the units of `Tables.work`: some 50 ms."""
_BYTES_PER_SLOT = 300
_SQLITE_CACHE_KIB, _SHARED_SQLITE_CACHE_KIB, _SQLITE_CACHE_KIB_WHILE_FILLING = 2000, 16_000, 32_000

_COUNTER_RANGES = {tag: kinds.after_tag(tag) for tag in kinds.TAGS["counter"]}
_MOST_IDS = 128

_first = itemgetter(0)


class _Key:
    """What is in memory of one key."""

    __slots__ = ("changed", "ids", "rows", "slots", "tags")

    def __init__(self) -> None:
        self.slots: dict[bytes, Slot] = {}
        self.rows: dict[bytes, Row] = {}
        self.changed: dict[bytes, Slot] = {}
        self.tags: set[bytes] | None = None
        self.ids: dict[bytes, list[bytes]] | None = None
        """By tag, all of a counter's slots: each read of one goes over them."""


class Store:
    """Implements `protocol.runtime.storage.Storage`. After it has raised, make a new one on the same connection."""

    def __init__(
        self, db: sqlite3.Connection, witness: Witness, swarm_id: str, random: Random, *, is_shared: bool = False
    ) -> None:
        self._tables = Tables(db)
        self._sqlite_cache_kib = _SHARED_SQLITE_CACHE_KIB if is_shared else _SQLITE_CACHE_KIB
        self._witness = witness
        self._checkpoint = state = self._tables.state
        check_swarm(state, swarm_id)
        self.progress: Clock = state.progress
        self.state = state.notes
        self.error: str | None = None
        self.now = 0.0
        self.memos = Memos()
        self.followers: list[TouchedKeys] = []

        self._cache: dict[str, _Key] = {}
        self._operations: dict[bytes, DedupRecord] = {}
        self._cached_bytes = 0
        # Not yet in the tables:
        self._changed: dict[str, _Key] = {}
        self._changed_operations: dict[bytes, DedupRecord] = {}
        self._recent: defaultdict[str, list[tuple[int, str, bytes]]] = defaultdict(list)
        self._changed_bytes = 0
        self._first_unindexed_expiry = math.inf
        self._index_at: float | None = None
        self._uncommitted = Uncommitted()
        self._unsynced = Unsynced()
        self.needs_sync = False
        """A commit is in the file, where it outlasts the process. Call `note_sync` once it is on the disk."""

        self._must_commit = self._tables_written = self._journal_has_news = self._is_filling = False
        self._rows_put = 0
        self._tables.set_cache(self._sqlite_cache_kib)
        self._maintained_at: float | None = None
        self._space_checked_at = -1  # which commit
        self._index_after = INDEX_AFTER_SECONDS * random.uniform(0.8, 1.2)  # so that a server's replicas take turns
        self._replay_journal()
        mark = Mark(self.state.life, state.commits)
        self.provenance: Provenance = "damaged" if state.was_damaged else provenance_of(mark, witness.last())
        self._begin_life(random)

    @property
    def is_step_full(self) -> bool:
        return self._tables.work >= _STEP_WORK

    def get(self, key: str, slot_id: bytes) -> Slot:
        held = self._cache.get(key) or self._hold(key)
        slot = held.slots.get(slot_id)
        if slot is None:
            found = self._tables.get(key, slot_id) if held.tags is None or slot_id[:1] in held.tags else None
            if found:
                slot, held.rows[slot_id] = found
                self._cached_bytes += slot.size
            else:
                slot = EMPTY
            held.slots[slot_id] = slot
            self._cached_bytes += _BYTES_PER_SLOT
        return slot

    def prefetch(self, keys: Iterable[str]) -> None:
        if len(unknown := [key for key in keys if key not in self._cache]) > 1:
            stored = self._tables.held(unknown)
            for key in unknown:
                if key not in stored:
                    self._hold(key).tags = set()
            for key, slot, row in self._tables.small_lone_registers(sorted(stored)):
                held = self._hold(key)
                held.tags, held.slots[kinds.REGISTER], held.rows[kinds.REGISTER] = {kinds.REGISTER}, slot, row
                self._cached_bytes += _BYTES_PER_SLOT + slot.size

    def put(self, key: str, slot_id: bytes, slot: Slot) -> None:
        held = self._cache.get(key) or self._hold(key)
        before = (held.slots.get(slot_id) or self.get(key, slot_id)).clock
        held.slots[slot_id] = held.changed[slot_id] = self._uncommitted.slots[key, slot_id] = slot
        self._changed[key] = held
        if key in self.memos:
            self.memos.changed(key, slot_id)
        for follower in self.followers:
            follower.note(key, slot_id)
        self._unsynced.uncommitted.add(key)
        if not before:
            held.ids = None
            if held.tags is not None:
                held.tags.add(slot_id[:1])
        for actor, counter in slot.clock.items():
            if before.get(actor) != counter:
                recent = self._recent[actor]
                if recent and recent[-1][0] > counter:
                    insort(recent, (counter, key, slot_id))
                else:
                    recent.append((counter, key, slot_id))
        size = 0
        for version in slot.versions:
            size += len(version.value or b"")
            if version.expires is not None and version.expires < self._first_unindexed_expiry:
                self._first_unindexed_expiry = version.expires
        self._changed_bytes += _BYTES_PER_SLOT + size
        self._cached_bytes += size
        self._tables.work += 1 + size // BYTES_PER_WORK

    def issue(self, key: str, slot_id: bytes, slot: Slot, actor: str, counter: int) -> None:
        self.put(key, slot_id, slot)
        self.progress[actor] = self._uncommitted.progress[actor] = counter
        self._must_commit = True

    def tags(self, key: str) -> set[bytes]:
        held = self._cache.get(key) or self._hold(key)
        if held.tags is None:
            held.tags = self._tables.tags(key)
            held.tags.update([slot_id[:1] for slot_id in held.changed])
        return held.tags

    def scan(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        if _COUNTER_RANGES.get(low) == high and (ids := self._ids(key, low, high)) is not None:
            return iter([(slot_id, self.get(key, slot_id)) for slot_id in ids])
        return self._with_changes(self._tables.scan(key, low, high), key, low, high)

    def packed(self, key: str, low: bytes) -> Iterator[tuple[bytes, bytes]]:
        if key in self._changed:
            return ((slot_id, pack(as_stored(slot))) for slot_id, slot in self.scan(key, low, kinds.END))
        return self._tables.packed(key, low)

    def live(self, key: str, tag: bytes, low: bytes = b"") -> Iterator[tuple[bytes, Slot]]:
        low, high = max(low, tag), kinds.after_tag(tag)
        found = self._with_changes(self._tables.scan(key, low, high, only_data=True), key, low, high)
        return (item for item in found if item[1].live) if key in self._changed else found

    def keys(self, low: str) -> Iterator[str]:
        return self._keys(low, None)

    def live_keys(self, low: str) -> Iterator[str]:
        return self._keys(low, traits.DATA)

    def listing(self, low: str, high: str, reverse: bool = False) -> Iterator[tuple[str, bytes | None]]:
        stored = self._tables.listing(low, high, reverse)
        changed = sorted([key for key in self._changed if low <= key < high], reverse=not reverse)
        for row in stored:
            while changed and (changed[-1] >= row[0] if reverse else changed[-1] <= row[0]):
                yield changed.pop(), None
            if row[0] not in self._changed:
                yield row
        while changed:
            yield changed.pop(), None

    def unknown_among(self, keys: Sequence[str]) -> set[str]:
        return set(keys).difference(self._tables.held(list(keys)), self._changed)

    def lone_register(self, key: str) -> bytes | None:
        return None if key in self._changed else self._tables.lone_register(key)

    def entries_before(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        return self._with_changes(self._tables.data_before(key, low, high), key, low, high, reverse=True)

    def leased_keys(self, low: str) -> Iterator[str]:
        return self._keys(low, traits.LEASES)

    def with_history(self, after: int) -> Iterator[tuple[int, Record]]:
        self._index()
        return self._tables.with_history(after)

    def count_history(self) -> int:
        return self._tables.count_history()

    def expiring(self, after: float, through: float) -> Iterator[tuple[float, str, bytes]]:
        if self._first_unindexed_expiry <= through and not self.error:
            self._index()
        # A slot that changed since has no version that expires by then, or it would just have been indexed.
        rows, changed = self._tables.expiring(after, through), self._changed
        return (row for row in rows if row[1] not in changed or row[2] not in changed[row[1]].changed)

    def unindexed_keys(self) -> list[str]:
        """Those with changes that another connection to the file would not find."""
        return list(self._changed)

    def unindexed_records(self) -> list[Record] | None:
        """What another connection to the file would not find. None if the tables themselves await a commit."""
        if self._tables_written:
            return None
        return [Record(key, *changed) for key, held in self._changed.items() for changed in held.changed.items()]

    def logs(self) -> list[str]:
        new = [key for key, held in self._changed.items() if any(starmap(traits.makes_a_log, held.changed.items()))]
        return sorted({*self._tables.logs(), *new})

    def since(self, actor: str, after: int) -> Iterator[tuple[int, Record]]:
        recent = self._recent_since(actor, after)
        if after >= self._checkpoint.tops.get(actor, 0):
            return recent
        return heapq.merge(self._stored_since(actor, after), recent, key=_first)

    def packed_since(self, actor: str, after: int) -> Iterator[tuple[int, PackedRecord]]:
        if self._changed and not self.error:
            self._index()
        if self._changed:
            return ((n, (key, slot_id, pack(as_stored(slot)))) for n, (key, slot_id, slot) in self.since(actor, after))
        return self._tables.packed_since(actor, after)

    def put_new(self, records: Sequence[NewRow]) -> list[NewRow]:
        if self._changed or self._changed_operations or self._has_new():
            self._index()
        # The cache is for the indexes, which grow with the number of rows and not with their size.
        self._rows_put += len(records)
        self._tables.set_cache(min(self._sqlite_cache_kib + self._rows_put // 8, _SQLITE_CACHE_KIB_WHILE_FILLING))
        self._cache, self.memos = {}, Memos()
        for follower in self.followers:
            for row in records:
                follower.note(row[0], row[1])
        # The commit can wait for the next indexing. Each one writes out every page of the indexes that it touched.
        self._is_filling = self._tables_written = self._journal_has_news = self._unsynced.may_be_any = True
        return self._tables.insert_new(records)

    def tops(self) -> Clock:
        return join(self._checkpoint.tops, {actor: recent[-1][0] for actor, recent in self._recent.items() if recent})

    def drop(self, key: str, low: bytes, high: bytes, limit: int) -> int:
        if not any(self.scan(key, low, high)):
            return 0
        self._index()
        self._cache.pop(key, None)
        self.memos.changed(key, low)
        for follower in self.followers:
            follower.note(key)
        self._unsynced.uncommitted.add(key)
        self._must_commit = self._tables_written = True
        return self._tables.drop(key, low, high, limit, _STEP_WORK)

    def rewrite(self, records: Sequence[Record]) -> None:
        if records:
            self._index()
            for record in records:
                self._cache.pop(record.key, None)
                self.memos.changed(record.key, record.slot_id)
                for follower in self.followers:
                    follower.note(record.key, record.slot_id)
                self._unsynced.uncommitted.add(record.key)
            self._must_commit = self._tables_written = True
            self._tables.rewrite(records)

    def advance(self, actor: str, counter: int) -> None:
        self.progress[actor] = self._uncommitted.progress[actor] = counter

    def operation(self, name: bytes) -> DedupRecord | None:
        return self._operations.get(name) or self._tables.operation(name)

    def remember(self, name: bytes, operation: DedupRecord) -> None:
        if name not in self._operations:
            self._cached_bytes += _BYTES_PER_SLOT
            self._changed_bytes += _BYTES_PER_SLOT
        self._operations[name] = self._changed_operations[name] = self._uncommitted.operations[name] = operation

    def roots(self) -> dict[str, int]:
        if self._changed and not self.error:
            self._index()
        return {actor: root for actor, root in self._checkpoint.roots.items() if root}

    def settled_root(self) -> int | None:
        return None if self._changed else reduce(xor, self._checkpoint.roots.values(), 0)

    def digests(self, actor: str) -> dict[int, int]:
        return self._tables.digests(actor)

    def in_range(self, actor: str, number: int) -> list[tuple[int, str, bytes]]:
        return self._tables.in_range(actor, number)

    def commit(self, *, is_required: bool = False) -> None:
        self._must_commit |= is_required
        self._tables.work = 0
        if self._changed_bytes > INDEX_AFTER_BYTES or self._cached_bytes > CACHE_BYTES:
            if not self.error:
                self._index()
            if self._cached_bytes > CACHE_BYTES:
                self._cache, self._operations = dict(self._changed), dict(self._changed_operations)
                self._cached_bytes = 0
        if self._must_commit and not self.error:
            if self._tables_written or self._has_new():
                self._write_journal()
            self._unsynced.note_commit(needs_sync=self.needs_sync)
            self._must_commit = False

    def note_sync(self) -> None:
        self.needs_sync = False
        self._unsynced.note_sync(is_loading=self._tables_written)

    def can_read_at_once(self, key: str) -> bool:
        return key not in self._unsynced and self._cached_bytes <= CACHE_BYTES  # only a commit trims the cache

    def maintain(self, now: float) -> None:
        self._checkpoint.age += now - (now if self._maintained_at is None else self._maintained_at)
        self._maintained_at = now
        if self._index_at is not None and now >= self._index_at:
            self._index()
        elif self._index_at is None and self._is_ahead_of_tables():
            self._index_at = now + self._index_after
        elif self._index_at is None and self._is_filling:
            self._is_filling = False
            self._tables.set_cache(self._sqlite_cache_kib)
        if self._space_checked_at != self._checkpoint.commits:
            self._space_checked_at = self._checkpoint.commits
            if self._tables.give_back_space():
                self._must_commit = self._tables_written = True
        self.end_snapshot()

    def end_snapshot(self) -> None:
        """Until then, the connection does not see what another program has written. Call it between steps."""
        if not self._tables_written:
            self._tables.end_snapshot()

    @property
    def room_needed(self) -> int:
        """In bytes, to index the journal and go on for a while."""
        return INDEX_AFTER_BYTES + 2 * self._changed_bytes

    def try_writing(self) -> None:
        """Clears `error`, or raises."""
        self._tables.try_writing()
        self.error = None

    def close(self) -> None:
        """Leaves everything in the tables."""
        if not self.error:
            self._index()
            self.commit()

    def _hold(self, key: str) -> _Key:
        held = self._cache[key] = _Key()
        self._cached_bytes += _BYTES_PER_SLOT + len(key)
        return held

    def _ids(self, key: str, low: bytes, high: bytes) -> list[bytes] | None:
        """None if there are too many to keep in memory."""
        held = self._cache.get(key) or self._hold(key)
        held.ids = held.ids or {}
        if low not in held.ids:
            found = self._with_changes(self._tables.scan(key, low, high), key, low, high)
            held.ids[low] = [slot_id for slot_id, _ in islice(found, _MOST_IDS + 1)]
        return held.ids[low] if len(held.ids[low]) <= _MOST_IDS else None

    def _with_changes(
        self, stored: Iterator[tuple[bytes, Slot]], key: str, low: bytes, high: bytes, *, reverse: bool = False
    ) -> Iterator[tuple[bytes, Slot]]:
        if key not in self._changed:
            return stored
        changed = {slot_id: slot for slot_id, slot in self._changed[key].changed.items() if low <= slot_id < high}
        if not changed:
            return stored
        unchanged = (item for item in stored if item[0] not in changed)
        return heapq.merge(unchanged, sorted(changed.items(), key=_first, reverse=reverse), key=_first, reverse=reverse)

    def _keys(self, low: str, shelf: int | None) -> Iterator[str]:
        changed = sorted([key for key in self._changed if key >= low])
        return (key for key, _ in groupby(heapq.merge(self._tables.keys(low, shelf), changed)))

    def _recent_since(self, actor: str, after: int) -> Iterator[tuple[int, Record]]:
        recent = self._recent.get(actor, [])
        for counter, key, slot_id in recent[bisect_left(recent, (after + 1,)) :]:
            slot = self._changed[key].changed[slot_id]
            if slot.clock[actor] == counter:
                yield counter, Record(key, slot_id, slot)

    def _stored_since(self, actor: str, after: int) -> Iterator[tuple[int, Record]]:
        for counter, (key, slot_id, slot) in self._tables.since(actor, after):
            if key in self._changed:
                slot = self._changed[key].changed.get(slot_id, slot)
            if slot.clock.get(actor) == counter:  # or else it is among the recent
                yield counter, Record(key, slot_id, slot)

    def _has_new(self) -> bool:
        return bool(self._uncommitted) or self.state.has_changes

    def _is_ahead_of_tables(self) -> bool:
        return bool(self._changed or self._changed_operations) or self._journal_has_news or self._has_new()

    def _forget_new(self) -> None:
        self._uncommitted = Uncommitted()
        self.state.take_changes()

    def _write_journal(self) -> None:
        number = self._checkpoint.commits + 1
        contents = self._uncommitted.take(self.state.take_changes())
        self._tables.commit(number, contents)
        self._checkpoint.commits, self._tables_written, self.needs_sync = number, False, True
        self._journal_has_news = self._journal_has_news or any(contents)
        self._witness.record(Mark(self.state.life, number))

    def _index(self) -> None:
        """Move all changes into the tables, in the transaction that the next `commit` ends."""
        self._index_at = None
        if not self._is_ahead_of_tables():
            return
        changes = [
            (key, slot_id, slot, held.rows.get(slot_id))
            for key, held in self._changed.items()
            for slot_id, slot in held.changed.items()
        ]
        for change, row in zip(changes, self._tables.index(changes), strict=True):
            self._changed[change[0]].rows[change[1]] = row
        self._tables.absorb_journal(self._changed_operations)
        for held in self._changed.values():
            held.changed = {}
        self._changed, self._changed_operations, self._changed_bytes = {}, {}, 0
        self._recent.clear()
        self._first_unindexed_expiry = math.inf
        self._journal_has_news = False
        self._forget_new()
        self._must_commit = self._tables_written = True

    def _replay_journal(self) -> None:
        assigned: dict[str, object] = {}
        for number, contents in self._tables.journal():
            if number != self._checkpoint.commits + 1 or contents is None:
                self._checkpoint.was_damaged = True
            self._checkpoint.commits = max(number, self._checkpoint.commits)
            slots, progress, state, operations = contents or Commit([], {}, {}, {})
            for (key, slot_id), slot in slots:
                self.put(key, slot_id, slot)
            self.progress.update(progress)
            assigned.update(state)
            for name, operation in operations.items():
                self.remember(name, operation)
        self.state = self._checkpoint.notes = decode_as(HardState, unpack(pack(self.state)) | assigned)
        self._forget_new()

    def _begin_life(self, random: Random) -> None:
        """This reaches the disk in one commit with what the node makes of `provenance`."""
        self.state.life = random.randbytes(16)
        if self.provenance != "unbroken":
            self.state.lineage = random.randbytes(8)
        if self._checkpoint.was_damaged:
            self._checkpoint.was_damaged = False
            self._changed_bytes += INDEX_AFTER_BYTES + 1  # so that the first commit saves that too
        self._must_commit = True
