"""A replica's store: SQLite tables, with the latest changes held in memory and made durable in a journal.

Keeping indexes up to date at every commit would take most of a server's CPU. So a commit appends its rows to the
journal, and every few seconds they go into the indexed tables together. This is the writing; `view.py` reads both.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import repeat
from operator import itemgetter, xor
from random import Random

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.limits import MIB
from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import Block, StoredRegisters
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import Replaced, Row, row_of
from swarmctl.model.slots.slot import EMPTY, Place, Record, Slot
from swarmctl.protocol.runtime.memos import Memos
from swarmctl.protocol.runtime.state import HardState
from swarmctl.protocol.runtime.storage import DedupRecord, Provenance
from swarmctl.replica.storage.indexing import remove_rows, write_block, write_rows
from swarmctl.replica.storage.journal import Commit, Uncommitted, Unsynced
from swarmctl.replica.storage.recent_blocks import RecentBlocks
from swarmctl.replica.storage.schema import check_swarm
from swarmctl.replica.storage.slot_queries import BYTES_PER_WORK, Indexed
from swarmctl.replica.storage.tables import Tables
from swarmctl.replica.storage.touched import TouchedKeys
from swarmctl.replica.storage.unindexed import BYTES_PER_SLOT, Unindexed
from swarmctl.replica.storage.view import StoreView
from swarmctl.replica.storage.witness import Mark, Witness, provenance_of

INDEX_AFTER_SECONDS = 3.0
INDEX_AFTER_BYTES = 2 * MIB
"""About 4,000 small writes, which take some 30 ms to index."""
_MOST_JOURNALLED = 1500
"""More rows in one commit go straight into the tables, and so are written once."""
CACHE_BYTES = 2 * MIB
_STEP_WORK = 2000
"""In the units of `SlotQueries.work`: some 50 ms."""
_SQLITE_CACHE_KIB, _SHARED_SQLITE_CACHE_KIB, _SQLITE_CACHE_KIB_WHILE_FILLING = 2000, 16_000, 32_000

_key, _place = itemgetter(0), itemgetter(0, 1)


class Store(StoreView):
    """Implements `protocol.runtime.storage.Storage`. After it has raised, make a new one on the same connection."""

    def __init__(
        self, db: sqlite3.Connection, witness: Witness, swarm_id: str, random: Random, *, is_shared: bool = False
    ) -> None:
        self._tables = Tables(db)
        super().__init__(self._tables)
        self._sqlite_cache_kib = _SHARED_SQLITE_CACHE_KIB if is_shared else _SQLITE_CACHE_KIB
        self._witness = witness
        state = self._checkpoint
        check_swarm(state.swarm_id, swarm_id)
        self.progress: Clock = state.progress
        self.state = state.notes
        self.error: str | None = None
        self.now = 0.0
        self.memos = Memos()
        self.followers: list[TouchedKeys] = []

        self._operations: dict[bytes, DedupRecord] = {}
        self._unindexed_operations: dict[bytes, DedupRecord] = {}
        self._index_at: float | None = None
        self._uncommitted = Uncommitted()
        self._unsynced = Unsynced()
        self._blocks = RecentBlocks()
        self.needs_sync = False
        """A commit is in the file, where it outlasts the process. Call `note_sync` once it is on the disk."""

        self._must_commit = self._tables_written = self._journal_has_news = False
        self._rows_filled = 0
        self._rows_in_blocks = 0
        """Of those that peers sent in this step."""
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
        return self._queries.work >= _STEP_WORK

    def put(self, key: str, slot_id: bytes, slot: Slot, row: Row | None = None) -> None:
        held = self._cache.get(key) or self._hold(key)
        before = held.slots.get(slot_id) or self.get(key, slot_id)
        row = row or row_of(key, slot_id, slot)
        self._keep({(key, slot_id): row}, [(row, before)])
        held.slots[slot_id] = slot
        self._cached_bytes += len(row.body)

    def put_newer(self, rows: Sequence[Row]) -> tuple[Sequence[tuple[Row, Replaced]], list[Row]]:
        coming = dict(zip(map(_place, rows), rows, strict=True))
        left = [row for row in rows if coming[row[:2]] is not row] if len(coming) < len(rows) else []
        ours, unknown = self._in_memory(coming)
        stored = self._queries.indexed_at(unknown) if unknown else {}
        ours.update(stored)
        for place, before in ours.items():
            if not coming[place].replaces(before.clock):
                left.append(coming.pop(place))
                stored.pop(place, None)
        self._unindexed.replaced.update(stored)
        self._keep(coming, kept := list(zip(coming.values(), map(ours.get, coming, repeat(EMPTY)), strict=True)))
        return kept, left

    def issue(self, key: str, slot_id: bytes, slot: Slot, actor: str, counter: int) -> None:
        self.put(key, slot_id, slot)
        self.progress[actor] = self._uncommitted.progress[actor] = counter
        self._must_commit = True

    def registers_to_replace(self, keys: Sequence[str]) -> list[Slot]:
        cache, changed, slots = self._cache, self._unindexed.by_key, dict[str, Slot]()
        unknown = [key for key in keys if key not in cache and key not in changed]
        stored = dict(self._queries.held_with_registers(unknown))
        for key in keys:
            if key in slots:
                break
            if key not in stored and key not in cache and key not in changed:
                slots[key] = EMPTY
            elif found := stored.get(key):
                slots[key], self._unindexed.replaced[key, kinds.REGISTER] = found
            elif self.tags(key) <= kinds.PLAIN_REGISTER and not (slots and self.is_step_full):
                slots[key] = self.get(key, kinds.REGISTER)
            else:
                for other in [other for other, found in stored.items() if not found and other not in cache]:
                    self._hold(other)  # or a run of such keys would be sought again for each of them
                break
        return list(slots.values())

    def issue_rows(self, changes: Sequence[tuple[Row, Slot]], actor: str, counter: int) -> None:
        self._keep({row[:2]: row for row, _ in changes}, changes)
        self.progress[actor] = self._uncommitted.progress[actor] = counter
        self._must_commit = True

    def registers_for_block(self, keys: list[str], fewest: int) -> StoredRegisters | None:
        found = self._queries.registers(keys)
        if len(found.ids) >= fewest and not self._unindexed.by_key.keys().isdisjoint(keys):
            self._index()
            found = self._queries.registers(keys)
        return found if len(found.ids) >= fewest else None

    def issue_block(self, block: Block, ids: Sequence[int]) -> None:
        self._index()
        self.progress[block.actor] = block.last
        self._write_block(block, ids)

    def put_block(self, block: Block) -> bool:
        with self._commit_put_off():
            self._index()
            if ids := self._queries.ids_replaced_by(block):
                self._write_block(block, ids)
        self._rows_in_blocks += len(block.keys)
        return bool(ids)

    def blocks_since(self, actor: str, after: int) -> list[Block]:
        return self._blocks.between(actor, after, self.progress.get(actor, 0))

    def advance(self, actor: str, counter: int) -> None:
        self.progress[actor] = self._uncommitted.progress[actor] = counter

    def drop(self, key: str, low: bytes, high: bytes, limit: int) -> int:
        if not any(self.scan(key, low, high)):
            return 0
        self._index()
        self._cache.pop(key, None)
        self.memos.changed(key, low)
        for follower in self.followers:
            follower.note(key)
        self._unsynced.uncommitted.add(key)
        self._remove(doomed := self._queries.first_indexed(key, low, high, limit, _STEP_WORK))
        return len(doomed)

    def rewrite(self, records: Sequence[Record]) -> None:
        if records:
            self._index()
            held = self._queries.indexed_at([record[:2] for record in records])
            self._rewrite([(record, held[record[:2]]) for record in records if record[:2] in held])

    def tidy(self, after: int, limit: int, tidied: Callable[[Record], Slot]) -> tuple[int, int]:
        self._index()
        found, changes = self._queries.with_history(after, limit), []
        for record, indexed in found:
            if (slot := tidied(record)) is not record[2]:
                changes.append((tuple.__new__(Record, (record[0], record[1], slot)), indexed))
        self._rewrite(changes)
        return len(changes), found[-1][1].id if found else 0

    def operation(self, name: bytes) -> DedupRecord | None:
        return self._operations.get(name) or self._tables.operation(name)

    def remember(self, name: bytes, operation: DedupRecord) -> None:
        if name not in self._operations:
            self._cached_bytes += BYTES_PER_SLOT
            self._unindexed.size += BYTES_PER_SLOT
        self._operations[name] = self._unindexed_operations[name] = self._uncommitted.operations[name] = operation

    # These reads need the indexes, and so bring them up to date first.

    def expiring(self, after: float, through: float) -> Iterator[tuple[float, str, bytes]]:
        if self._unindexed.first_expiry <= through and not self.error:
            self._index()
        # A slot that changed since has no version that expires by then, or it would just have been indexed.
        rows, changed = self._queries.expiring(after, through), self._unindexed.by_key
        return (row for row in rows if row[2] not in changed.get(row[1], ()))

    def roots(self) -> dict[str, int]:
        if self._unindexed.by_key and not self.error:
            self._index()
        return {actor: root for actor, root in self._checkpoint.roots.items() if root}

    def settled_root(self) -> int | None:
        return None if self._unindexed.by_key else reduce(xor, self._checkpoint.roots.values(), 0)

    def unindexed_rows(self) -> list[Row] | None:
        """What another connection to the file would not find. None if the tables themselves await a commit."""
        return None if self._tables_written else self._unindexed.rows()

    def commit(self, *, is_required: bool = False) -> None:
        self._must_commit |= is_required
        self._queries.work = 0
        is_due = self._unindexed.size > INDEX_AFTER_BYTES or len(self._uncommitted.rows) > _MOST_JOURNALLED
        in_blocks, self._rows_in_blocks = self._rows_in_blocks, 0
        if is_due and self._must_commit and not self.error:
            self._index()
        elif (is_due or in_blocks) and not (self._must_commit or self.error):
            self._fill(len(self._uncommitted.rows) + in_blocks)
        if self._cached_bytes > CACHE_BYTES:
            self._cache, self._operations, self._cached_bytes = {}, dict(self._unindexed_operations), 0
        if self._must_commit and not self.error:
            if self._tables_written or self._has_new():
                self._write_journal()
            self._unsynced.note_commit(needs_sync=self.needs_sync)
            self._must_commit = False

    def note_sync(self) -> None:
        if self.needs_sync:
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
        elif self._index_at is None and self._rows_filled:
            self._rows_filled = 0
            self._tables.set_cache(self._sqlite_cache_kib)
        self._queries.presence.tick()
        self._blocks.tick(now)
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
        return MIB + 2 * self._unindexed.size

    def try_writing(self) -> None:
        """Clears `error`, or raises."""
        self._tables.try_writing()
        self.error = None

    def close(self) -> None:
        """Leaves everything in the tables."""
        if not self.error:
            self._index()
            self.commit()

    def _keep(self, rows: Mapping[Place, Row], changes: Sequence[tuple[Row, Replaced]]) -> None:
        """The same rows twice: by their places, and each with what it replaces."""
        cache, unindexed, size = self._cache, self._unindexed, self._unindexed.size
        self._uncommitted.rows.update(rows)
        unindexed.add(changes)
        self._queries.work += len(rows) + (unindexed.size - size - BYTES_PER_SLOT * len(rows)) // BYTES_PER_WORK
        self._note_changes(rows)
        for row, before in changes:
            if held := cache.get(row[0]):
                held.slots.pop(slot_id := row[1], None)
                if before is EMPTY:
                    held.ids = None
                    if held.tags is not None:
                        held.tags.add(slot_id[:1])
                elif slot_id in held.indexed:
                    unindexed.replaced[row[:2]] = held.indexed.pop(slot_id)

    def _note_changes(self, places: Collection[Place]) -> None:
        self._unsynced.uncommitted.update(map(_key, places))
        for key, _ in places if self._lone else ():
            self._lone.pop(key, None)
        for key, slot_id in places if self.memos else ():
            if key in self.memos:
                self.memos.changed(key, slot_id)
        for follower in self.followers:
            for key, slot_id in () if follower.is_overrun else places:
                follower.note(key, slot_id)

    def _has_new(self) -> bool:
        new = self._uncommitted
        return bool(new.rows or new.progress or new.operations) or self.state.has_changes

    def _is_ahead_of_tables(self) -> bool:
        return bool(self._unindexed.by_key or self._unindexed_operations) or self._journal_has_news or self._has_new()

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
        if rows := self._unindexed.rows():
            self._write_rows(rows, self._unindexed.replaced)
            for key in self._unindexed.by_key.keys() & self._cache.keys():  # it does not know their new rows
                del self._cache[key]
        self._tables.absorb_journal(self._unindexed_operations)
        self._unindexed, self._unindexed_operations = Unindexed(), {}
        self._journal_has_news = False
        self._forget_new()
        self._must_commit = self._tables_written = True

    def _fill(self, rows: int) -> None:
        """Index so many more rows of a bulk load that nobody waits for."""
        # The cache is for the indexes, which grow with the number of rows and not with their size.
        self._rows_filled += rows
        self._tables.set_cache(min(self._sqlite_cache_kib + self._rows_filled // 8, _SQLITE_CACHE_KIB_WHILE_FILLING))
        with self._commit_put_off():
            self._index()
        self._unsynced.stop_listing()

    @contextmanager
    def _commit_put_off(self) -> Iterator[None]:
        """What goes into the tables meanwhile brings no commit forward: each writes out every page that was touched."""
        commit_at, must_commit = self._index_at, self._must_commit
        yield
        self._index_at, self._must_commit, self._journal_has_news = commit_at, must_commit, True

    def _write_rows(self, rows: Sequence[Row], replaced: Mapping[Place, Indexed]) -> None:
        self._queries.presence.add(write_rows(self._tables.snapshot(), self._checkpoint, rows, replaced), replaced)
        self._queries.first_expiry = None

    def _write_block(self, block: Block, ids: Sequence[int]) -> None:
        """Call only once all changes are indexed."""
        places = list(zip(block.keys, repeat(kinds.REGISTER)))
        self._note_rewritten(places)
        self._queries.work += len(places) + sum(map(len, block.bodies)) // BYTES_PER_WORK
        self._queries.presence.add(write_block(self._tables.snapshot(), self._checkpoint, block, ids), places)
        self._note_tables_written()
        self._blocks.add(block)

    def _rewrite(self, changes: Sequence[tuple[Record, Indexed]]) -> None:
        """Call only once all changes are indexed."""
        if changes:
            held = {record[:2]: indexed for record, indexed in changes}
            self._note_rewritten(held)
            self._write_rows([row_of(*record) for record, _ in changes if record.slot.versions], held)
            self._remove([indexed for record, indexed in changes if not record.slot.versions])

    def _remove(self, rows: Sequence[Indexed]) -> None:
        """Call only once all changes are indexed."""
        remove_rows(self._tables.snapshot(), self._checkpoint, rows)
        self._note_tables_written()

    def _note_rewritten(self, places: Collection[Place]) -> None:
        for key in self._cache.keys() & map(_key, places):
            del self._cache[key]
        self._note_changes(places)

    def _note_tables_written(self) -> None:
        self._queries.first_expiry = None
        self._tables.absorb_journal({})  # the state is saved, so a journal from before it would read as a gap
        self._must_commit = self._tables_written = True

    def _replay_journal(self) -> None:
        assigned: dict[str, object] = {}
        for number, contents in self._tables.journal():
            if number != self._checkpoint.commits + 1 or contents is None:
                self._checkpoint.was_damaged = True
            self._checkpoint.commits = max(number, self._checkpoint.commits)
            rows, progress, state, operations = contents or Commit([], {}, {}, {})
            for row in self.put_newer(rows)[1]:
                self.put(row.key, row.slot_id, row.slot, row)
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
            self._unindexed.size += INDEX_AFTER_BYTES + 1  # so that the first commit saves that too
        self._must_commit = True
