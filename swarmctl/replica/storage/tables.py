"""All the SQL that a running store does."""

from __future__ import annotations

import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import chain, starmap
from typing import Any, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import EMPTY, NewRow, PackedRecord, Record, Slot, as_stored, slot_from_wire
from swarmctl.protocol.runtime.storage import DedupRecord
from swarmctl.replica.storage import schema
from swarmctl.replica.storage.journal import Commit
from swarmctl.replica.storage.schema import RANGE_BITS, RowsDamaged, anchor, checksum
from swarmctl.replica.storage.traits import BACK, DATA, LEASES, makes_a_log, shelf_of_shard, traits_of

_BODY = "CAST(body AS BLOB), checksum"
_LOG_TAGS, _COUNTER_TAGS = kinds.TAGS["log"], kinds.TAGS["counter"]
_DOUBLES = f"""
SELECT new.id FROM slots AS new CROSS JOIN slots AS old ON old.key = new.key AND old.slot = new.slot
WHERE new.id >= ?
AND old.shelf = CASE WHEN new.shelf != {BACK} THEN {BACK} WHEN new.slot = ? THEN {LEASES} ELSE {DATA} END
"""
"""New rows of slots that were there already, on the one other shelf where they can be."""
_KEYS_AT_ONCE = 256
_SMALL_BYTES = 2048
_PAST_ZEROS = kinds.after_tag(kinds.ZERO)
_SPARE_PAGES = 256
_PAGES_AT_ONCE = 500
BYTES_PER_WORK = 8 * limits.KIB
_ROWS_PER_STATEMENT = 100


def _on_every_shelf(columns: str, condition: str) -> str:
    """With an ORDER BY, SQLite merges the parts, and sorts nothing."""
    return " UNION ALL ".join(
        f"SELECT {columns} FROM slots WHERE shelf = {n} AND {condition}" for n in (BACK, DATA, LEASES)
    )


@cache
def _which_are_held(count: int) -> str:
    is_held = f"EXISTS ({_on_every_shelf('1', 'key = column1')})"
    return f"SELECT column1 FROM (VALUES {', '.join(['(?)'] * count)}) WHERE {is_held}"


@cache
def _small_lone_registers(count: int) -> str:
    among = f"shelf = {DATA} AND key IN ({', '.join('?' * count)}) AND length(body) <= {_SMALL_BYTES}"
    return f"SELECT key, id, {_BODY} FROM slots AS one WHERE {among} AND {_IS_LONE}"


_AT = _on_every_shelf(f"id, {_BODY}", "key = ?1 AND slot = ?2") + " LIMIT 1"
_WITHIN = "key = ?1 AND slot >= ?2 AND slot < ?3"
_NEXT_SLOT = _on_every_shelf("slot", "key = ?1 AND slot >= ?2") + " ORDER BY slot LIMIT 1"
_NEXT_KEY = _on_every_shelf("key", "key >= ?1") + " ORDER BY key LIMIT 1"
_NEXT_KEY_ON_SHELF = "SELECT key FROM slots WHERE shelf = ?2 AND key >= ?1 ORDER BY key LIMIT 1"
_SCAN = _on_every_shelf(f"slot, {_BODY}, id", _WITHIN) + " ORDER BY slot"
_SCAN_DATA = f"SELECT slot, {_BODY}, id FROM slots WHERE shelf = {DATA} AND {_WITHIN} ORDER BY slot"
_IS_LONE = f"""slot = x'{kinds.REGISTER.hex()}' AND expires IS NULL
AND NOT EXISTS (SELECT 1 FROM slots WHERE shelf = {BACK} AND key = one.key)
AND NOT EXISTS (SELECT 1 FROM slots WHERE shelf = {LEASES} AND key = one.key)
AND NOT EXISTS (SELECT 1 FROM slots WHERE shelf = {DATA} AND key = one.key AND id != one.id)"""
_LISTED = f"SELECT key, CASE WHEN {_IS_LONE} THEN CAST(body AS BLOB) END, checksum FROM slots AS one"
_LISTING = f"{_LISTED} WHERE shelf = {DATA} AND key >= ? AND key < ? ORDER BY key"
_LONE_AT = f"SELECT {_BODY} FROM slots AS one WHERE shelf = {DATA} AND key = ? AND {_IS_LONE}"
_BY_DOT = "FROM dots CROSS JOIN slots ON slots.id = dots.slot WHERE actor = ? AND counter"


class Row(NamedTuple):
    """What the tables hold of a slot: enough to take it out of the indexes again."""

    id: int
    clock: Clock
    checksum: int


class Tables:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        if db.in_transaction:
            db.execute("ROLLBACK")
        db.execute("BEGIN")
        self._data_version = db.execute("PRAGMA data_version").fetchone()
        self.state = schema.state_in(db.execute(schema.STATE_ROW).fetchone())
        if db.execute("SELECT id FROM edited").fetchone():
            raise RowsDamaged("another program removed rows from the store")
        self._last_row: int = db.execute("SELECT coalesce(max(id), 0) FROM slots").fetchone()[0]
        self.work = 0
        """Rows read, where a large one counts as several. The store adds its own, and sets it back."""
        self._first_expiry: float | None = None  # None until it is asked for, after each change

    def journal(self) -> Iterator[tuple[int, Commit | None]]:
        """Each commit's number and contents; None for contents that fail their checksum."""
        for number, body, stored in self._run(f"SELECT number, {_BODY} FROM journal ORDER BY number").fetchall():
            yield number, decode_as(Commit, unpack(body)) if checksum(body) == stored else None

    def commit(self, number: int, contents: Commit) -> None:
        body = pack(contents)
        # If nothing was read, there is no snapshot to check, and this one statement is the whole transaction.
        self._db.execute("REPLACE INTO journal VALUES (?, ?, ?)", (number, body, checksum(body)))
        if self._db.in_transaction:
            self._db.execute("COMMIT")

    def end_snapshot(self) -> None:
        """Call only with nothing written since the last commit."""
        if self._db.in_transaction:
            self._db.execute("COMMIT")

    def get(self, key: str, slot_id: bytes) -> tuple[Slot, Row] | None:
        found = self._run(_AT, (key, slot_id)).fetchone()
        if found is None:
            return None
        slot = self._read(key, slot_id, found[1], found[2])
        return slot, Row(found[0], slot.clock, found[2])

    def held(self, keys: list[str]) -> set[str]:
        """Those that have any row."""
        return {key for (key,) in self._for_keys(_which_are_held, keys)}

    def small_lone_registers(self, keys: list[str]) -> Iterator[tuple[str, Slot, Row]]:
        for key, number, body, stored in self._for_keys(_small_lone_registers, keys):
            slot = _decoded(key, kinds.REGISTER, body, stored)
            yield key, slot, Row(number, slot.clock, stored)

    def tags(self, key: str) -> set[bytes]:
        tags, low = set(), b""
        while found := self._run(_NEXT_SLOT, (key, low)).fetchone():
            tags.add(found[0][:1])
            low = kinds.after_tag(found[0][:1])
        return tags

    def scan(self, key: str, low: bytes, high: bytes, *, only_data: bool = False) -> Iterator[tuple[bytes, Slot]]:
        for slot_id, body, stored, _ in self._run(_SCAN_DATA if only_data else _SCAN, (key, low, high)):
            yield slot_id, self._read(key, slot_id, body, stored)

    def packed(self, key: str, low: bytes) -> Iterator[tuple[bytes, bytes]]:
        for slot_id, body, stored, _ in self._run(_SCAN, (key, low, kinds.END)):
            _check(key, slot_id, body, stored)
            yield slot_id, body

    def keys(self, low: str, shelf: int | None) -> Iterator[str]:
        query, which = (_NEXT_KEY, ()) if shelf is None else (_NEXT_KEY_ON_SHELF, (shelf,))
        while found := self._run(query, (low, *which)).fetchone():
            yield found[0]
            low = found[0] + "\0"

    def listing(self, low: str, high: str, reverse: bool) -> Iterator[tuple[str, bytes | None]]:
        """One statement, which starts afresh only to skip the other rows of a key that has several."""
        last = None
        while True:
            for key, body, stored in self._run(f"{_LISTING} DESC" if reverse else _LISTING, (low, high)):
                if key == last:
                    low, high = (low, key) if reverse else (key + "\0", high)
                    break
                if body is not None:
                    _check(key, kinds.REGISTER, body, stored)
                yield (last := key), body
            else:
                return

    def lone_register(self, key: str) -> bytes | None:
        if found := self._run(_LONE_AT, (key,)).fetchone():
            _check(key, kinds.REGISTER, *found)
        return found[0] if found else None

    def data_before(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        for slot_id, body, stored, _ in self._run(f"{_SCAN_DATA} DESC", (key, low, high)):
            yield slot_id, _decoded(key, slot_id, body, stored)

    def with_history(self, after: int) -> Iterator[tuple[int, Record]]:
        query = f"SELECT id, key, slot, {_BODY} FROM slots WHERE history AND id > ? ORDER BY id"
        for number, key, slot_id, body, stored in self._run(query, (after,)):
            yield number, Record(key, slot_id, _decoded(key, slot_id, body, stored))

    def count_history(self) -> int:
        return int(self._run("SELECT count(*) FROM slots WHERE history").fetchone()[0])

    def expiring(self, after: float, through: float) -> Iterator[tuple[float, str, bytes]]:
        """It is asked at every tick, and seldom needs to look."""
        if self._first_expiry is None:
            first = self._run("SELECT min(expires) FROM slots WHERE expires IS NOT NULL").fetchone()[0]
            self._first_expiry = math.inf if first is None else first
        query = "SELECT expires, key, slot FROM slots WHERE expires > ? AND expires <= ? ORDER BY expires"
        return self._run(query, (after, through)) if self._first_expiry <= through else iter(())

    def logs(self) -> list[str]:
        return [key for (key,) in self._run("SELECT key FROM logs")]

    def since(self, actor: str, after: int) -> Iterator[tuple[int, Record]]:
        query = f"SELECT counter, key, slots.slot, {_BODY} {_BY_DOT} > ? ORDER BY counter"
        for counter, key, slot_id, body, stored in self._run(query, (self.state.actors[actor], after)):
            yield counter, Record(key, slot_id, _decoded(key, slot_id, body, stored))

    def packed_since(self, actor: str, after: int) -> Iterator[tuple[int, PackedRecord]]:
        query = f"SELECT counter, key, slots.slot, {_BODY} {_BY_DOT} > ? ORDER BY counter"
        for counter, key, slot_id, body, stored in self._run(query, (self.state.actors.get(actor), after)):
            _check(key, slot_id, body, stored)
            yield counter, (key, slot_id, body)

    def digests(self, actor: str) -> dict[int, int]:
        query = "SELECT range, digest FROM digests WHERE actor = ?"
        return dict(self._run(query, (self.state.actors.get(actor),)))

    def in_range(self, actor: str, number: int) -> list[tuple[int, str, bytes]]:
        bounds = (self.state.actors.get(actor), number << RANGE_BITS, ((number + 1) << RANGE_BITS) - 1)
        return self._run(f"SELECT checksum, key, slots.slot {_BY_DOT} BETWEEN ? AND ?", bounds).fetchall()

    def operation(self, name: bytes) -> DedupRecord | None:
        found = self._run("SELECT sequence, actor, counter, results FROM operations WHERE name = ?", (name,)).fetchone()
        return DedupRecord(*found) if found else None

    def index(self, changes: Iterable[tuple[str, bytes, Slot, Row | None]]) -> list[Row]:
        """Write slots over the rows that they had, if any. Returns their rows now."""
        rows, inserts, updates, logs, counted = [], [], [], set(), []
        indexes = Indexes(self.state)
        for key, slot_id, slot, old in changes:
            body = pack(as_stored(slot))
            stored = checksum(key.encode(), slot_id, body)
            if old is None:
                self._last_row += 1
                row = Row(self._last_row, slot.clock, stored)
                inserts.append((row.id, key, slot_id, body, stored, *traits_of(slot_id, slot)))
                indexes.add(row.id, slot.clock, stored)
            else:
                row = Row(old.id, slot.clock, stored)
                updates.append((body, stored, *traits_of(slot_id, slot), row.id))
                indexes.move(old, row)
            if slot_id != kinds.REGISTER and makes_a_log(slot_id, slot):
                logs.add((key,))
            if slot_id[:1] in _COUNTER_TAGS:
                counted.append((key, slot_id[1:]))
            rows.append(row)
        self._begin()
        self._first_expiry = None
        self._db.executemany("INSERT INTO slots VALUES (?, ?, ?, ?, ?, ?, ?, ?)", inserts)
        self._db.executemany(
            "UPDATE slots SET body = ?, checksum = ?, shelf = ?, history = ?, expires = ? WHERE id = ?", updates
        )
        self._db.executemany("INSERT OR IGNORE INTO logs VALUES (?)", logs)
        deleted = {key for key in {key for key, _ in counted} if any(self.scan(key, kinds.ZERO, _PAST_ZEROS))}
        for key, actor in counted:
            if key in deleted:
                shelve_shard(self._db, key, actor)
        indexes.write(self._db)
        return rows

    def insert_new(self, records: Sequence[NewRow]) -> list[NewRow]:
        """Returns those that have a row already. Call only once `index` has had every changed slot."""
        first = self._last_row + 1
        plain: list[object] = []
        others, sums = [], []
        for number, (key, slot_id, body, _, slot) in enumerate(records, first):
            sums.append(stored := checksum(key.encode(), slot_id, body))
            if slot is None:
                plain += number, key, bytearray(slot_id), bytearray(body), stored  # bytes take longer to bind
            else:
                others.append((number, key, slot_id, body, stored, *traits_of(slot_id, slot)))
        self._last_row += len(records)
        self._first_expiry = None
        self._begin()
        count = _insert_many(self._db, "INSERT OR IGNORE INTO slots", f"(?, ?, ?, ?, ?, {DATA}, 0, NULL)", plain)
        count += self._db.executemany("INSERT OR IGNORE INTO slots VALUES (?, ?, ?, ?, ?, ?, ?, ?)", others).rowcount
        doubles = self._run(_DOUBLES, (first, kinds.LEASE)).fetchall()
        self._delete(doubles)
        inserted = None
        if doubles or count < len(records):
            inserted = {number for (number,) in self._run("SELECT id FROM slots WHERE id >= ?", (first,))}
        indexes, left, logs = Indexes(self.state), [], set()
        for number, record in enumerate(records, first):
            if inserted is not None and number not in inserted:
                left.append(record)
                continue
            key, slot_id, _, clock, _ = record
            indexes.add(number, clock, sums[number - first])
            if slot_id == kinds.REGISTER:
                continue
            if slot_id[:1] in _LOG_TAGS:
                logs.add((key,))
            elif slot_id[:1] in _COUNTER_TAGS:
                shelve_shard(self._db, key, slot_id[1:])
        self._db.executemany("INSERT OR IGNORE INTO logs VALUES (?)", logs)
        indexes.write(self._db)
        self.absorb_journal({})
        return left

    def set_cache(self, kibibytes: int) -> None:
        self._db.execute(f"PRAGMA cache_size = -{kibibytes}")

    def drop(self, key: str, low: bytes, high: bytes, limit: int, most_work: int) -> int:
        """Call only once `index` has had every changed slot."""
        rows = []
        with closing(self._run(f"{_SCAN} LIMIT ?4", (key, low, high, limit))) as found:
            for *row, number in found:
                rows.append(Row(number, self._read(key, *row).clock, row[2]))
                if self.work >= most_work:
                    break
        self._remove(rows)
        return len(rows)

    def rewrite(self, records: Iterable[Record]) -> None:
        """Call only once `index` has had every changed slot."""
        held = [(*record, found[1]) for record in records if (found := self.get(record.key, record.slot_id))]
        self.index([change for change in held if change[2].versions])
        self._remove([row for _, _, slot, row in held if not slot.versions])

    def give_back_space(self) -> bool:
        """Returns whether it wrote, which the next commit must then finish."""
        if (spare := self._run("PRAGMA freelist_count").fetchone()[0]) <= _SPARE_PAGES:
            return False
        for _ in range(min(spare, _PAGES_AT_ONCE)):  # Python runs only the first step of this pragma
            self._db.execute("PRAGMA incremental_vacuum(1)").close()
        return bool(self._run("PRAGMA freelist_count").fetchone()[0] < spare)

    def _delete(self, ids: list[tuple[int]]) -> None:
        self._db.executemany("DELETE FROM slots WHERE id = ?", ids)
        self._db.execute("DELETE FROM edited")

    def _remove(self, rows: list[Row]) -> None:
        indexes = Indexes(self.state)
        for row in rows:
            indexes.move(row, None)
        self._first_expiry = None
        self._delete([(row.id,) for row in rows])
        indexes.write(self._db)
        self.absorb_journal({})  # the state is saved, so a journal from before it would read as a gap

    def absorb_journal(self, operations: dict[bytes, DedupRecord]) -> None:
        """Once `index` has had every changed slot: store the rest of what the journal held, and empty it."""
        age = self.state.age
        self._run("DELETE FROM journal")
        schema.save_state(self._db, self.state)
        rows = [(name, *operation, age) for name, operation in operations.items()]
        columns = "name, sequence, actor, counter, results, age"
        self._db.executemany(f"REPLACE INTO operations ({columns}) VALUES (?, ?, ?, ?, ?, ?)", rows)
        expired = "SELECT name FROM operations WHERE age < ? LIMIT ?"
        self._run(f"DELETE FROM operations WHERE name IN ({expired})", (age - limits.OP_ID_SECONDS, 2 * len(rows) + 50))

    def try_writing(self) -> None:
        """Raises unless a small commit reaches the disk."""
        self.end_snapshot()
        self._db.execute("REPLACE INTO state VALUES (2, x'', 0)")
        self._db.execute("DELETE FROM state WHERE id = 2")

    def _read(self, key: str, slot_id: bytes, body: bytes, stored: int) -> Slot:
        slot = _decoded(key, slot_id, body, stored)
        self.work += 1 + len(body) // BYTES_PER_WORK
        return slot

    def _for_keys(self, query: Callable[[int], str], keys: list[str]) -> Iterator[Any]:
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            count = 1 << (len(some) - 1).bit_length()  # so that a few prepared statements serve
            yield from self._run(query(count), (*some, *[None] * (count - len(some))))

    def _run(self, query: str, parameters: tuple[object, ...] = ()) -> sqlite3.Cursor:
        if not self._db.in_transaction:
            self._begin()
        return self._db.execute(query, parameters)

    def _begin(self) -> None:
        """Every statement runs in a snapshot that no other program has written to."""
        if not self._db.in_transaction:
            self._db.execute("BEGIN")
            if self._db.execute("PRAGMA data_version").fetchone() != self._data_version:
                raise RowsDamaged("another program wrote to the store")


class Indexes:
    """Changes to `dots` and `digests`, gathered so that each table takes them in one call."""

    def __init__(self, state: schema.Checkpoint) -> None:
        self._state = state
        self.added: list[tuple[int, int, int]] = []
        self._removed: list[tuple[int, int, int]] = []
        self.digests: defaultdict[tuple[str, int], int] = defaultdict(int)

    def add(self, number: int, clock: Clock, stored: int) -> None:
        """A quicker `move` for a new row."""
        if len(clock) == 1:
            ((actor, counter),) = clock.items()
            if (known := self._state.actors.get(actor)) is not None:
                self.digests[actor, counter >> RANGE_BITS] ^= stored
                self.added.append((known, counter, number))
                if counter > self._state.tops.get(actor, -1):
                    self._state.tops[actor] = counter
                return
        self.move(None, Row(number, clock, stored))

    def move(self, old: Row | None, new: Row | None) -> None:
        actors, tops = self._state.actors, self._state.tops
        before = old.clock if old else {}
        if old:
            self.digests[anchor(before)] ^= old.checksum
            after = new.clock if new else {}
            self._removed += [(actors[actor], n, old.id) for actor, n in before.items() if after.get(actor) != n]
        if new:
            self.digests[anchor(new.clock)] ^= new.checksum
            for actor, counter in new.clock.items():
                if before.get(actor) != counter:
                    if counter > tops.get(actor, -1):
                        tops[actor] = counter
                        actors.setdefault(actor, len(actors))
                    self.added.append((actors[actor], counter, new.id))

    def write(self, db: sqlite3.Connection) -> None:
        state = self._state
        db.executemany("DELETE FROM dots WHERE actor = ? AND counter = ? AND slot = ?", self._removed)
        _insert_many(db, "INSERT OR IGNORE INTO dots", "(?, ?, ?)", list(chain.from_iterable(self.added)))
        digests = [(state.actors[actor], number, digest) for (actor, number), digest in self.digests.items()]
        xor = "(digest | excluded.digest) & ~(digest & excluded.digest)"
        db.executemany(
            f"INSERT INTO digests VALUES (?, ?, ?) ON CONFLICT (actor, range) DO UPDATE SET digest = {xor}", digests
        )
        if self._removed:
            db.executemany("DELETE FROM digests WHERE actor = ? AND range = ? AND digest = 0", [d[:2] for d in digests])
        for (actor, _), digest in self.digests.items():
            state.roots[actor] = state.roots.get(actor, 0) ^ digest


def every_record(cursor: sqlite3.Cursor) -> Iterator[PackedRecord]:
    """As the file is at this call, however long the reading takes."""

    def checked(key: str, slot_id: bytes, body: bytes, stored: int) -> PackedRecord:
        _check(key, slot_id, body, stored)
        return key, slot_id, body

    return starmap(checked, cursor.execute(f"SELECT key, slot, {_BODY} FROM slots"))


def shelve_shard(db: sqlite3.Connection, key: str, actor: bytes) -> None:
    def slot_at(slot_id: bytes) -> Slot:
        found = db.execute(_AT, (key, slot_id)).fetchone()
        return _decoded(key, slot_id, *found[1:]) if found else EMPTY

    shelf = shelf_of_shard(slot_at(kinds.SHARD + actor), slot_at(kinds.ZERO + actor))
    db.execute(
        "UPDATE slots SET shelf = ? WHERE shelf = ? AND key = ? AND slot = ?",
        (shelf, DATA if shelf == BACK else BACK, key, kinds.SHARD + actor),
    )


def _insert_many(db: sqlite3.Connection, insert: str, row: str, values: list[object]) -> int:
    """Returns how many rows went in. Many to a statement take little more than half the time."""
    width = row.count("?")
    step = _ROWS_PER_STATEMENT * width
    whole = len(values) - len(values) % step
    count = 0
    for rows, start, end in ((_ROWS_PER_STATEMENT, 0, whole), (1, whole, len(values))):
        if parts := [values[at : at + rows * width] for at in range(start, end, rows * width)]:
            count += db.executemany(f"{insert} VALUES {', '.join([row] * rows)}", parts).rowcount
    return count


def _check(key: str, slot_id: bytes, body: bytes, stored: int) -> None:
    if type(key) is not str or type(slot_id) is not bytes or checksum(key.encode(), slot_id, body) != stored:
        raise RowsDamaged("a row fails its checksum")


def _decoded(key: str, slot_id: bytes, body: bytes, stored: int) -> Slot:
    _check(key, slot_id, body, stored)
    return slot_from_wire(unpack(body))
