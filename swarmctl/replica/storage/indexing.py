"""Moving rows into the tables and out of them. A row brings all that the indexes need, so none is unpacked.

New rows get their ids in the order of their keys. Neighbours then share pages, and a delete by prefix rewrites few.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, count
from operator import itemgetter, not_
from typing import Any

from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import Block
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.digests import range_of
from swarmctl.model.slots.rows import Row
from swarmctl.model.slots.slot import Place
from swarmctl.model.slots.traits import BACK, DATA, makes_a_log, shelf_of_shard
from swarmctl.replica.storage import schema
from swarmctl.replica.storage.slot_queries import Indexed, has_tag, slot_at

_LOG_TAGS, _COUNTER_TAGS = kinds.TAGS["log"], kinds.TAGS["counter"]
_ROWS_PER_STATEMENT = 100
_SLOT, _REGISTER = "(?, ?, ?, ?, ?, ?, ?, nullif(?, 0))", f"(?, ?, x'{kinds.REGISTER.hex()}', ?, ?, ?, ?, NULL)"
_INSERT = "INSERT OR FAIL INTO slots VALUES {}"
_REPLACE = "REPLACE INTO slots VALUES {}"
"""Unlike an UPDATE it takes many rows, and it is quicker than an upsert."""
_LAST_ID = "SELECT coalesce(max(id), 0) FROM slots"
_DELETE_DOTS = "DELETE FROM dots WHERE (actor, counter, slot) IN (SELECT * FROM (VALUES {}))"

_key = itemgetter(0)


def write_rows(
    db: sqlite3.Connection, state: schema.Checkpoint, rows: Sequence[Row], replaced: Mapping[Place, Indexed]
) -> list[Place]:
    """`replaced` has what the tables hold in the places that are not new. Returns the other places."""
    number = db.execute(_LAST_ID).fetchone()[0]
    indexes, inserts, updates, new = Indexes(state), list[object](), list[object](), []
    # sqlite3 binds a bytearray in a fraction of the time that it takes over bytes, and 0 than None.
    for key, slot_id, body, summed, shelf, history, expires, clock, _, _, _, _ in sorted(rows, key=_key):
        if old := replaced.get(place := (key, slot_id)):
            updates += old[0], key, bytearray(slot_id), bytearray(body), summed, shelf, history, expires or 0
            indexes.move(old, clock, summed)
        else:
            number += 1
            new.append(place)
            inserts += number, key, bytearray(slot_id), bytearray(body), summed, shelf, history, expires or 0
            indexes.add(number, clock, summed)
    _run_on_many(db, _INSERT, _SLOT, inserts)
    _run_on_many(db, _REPLACE, _SLOT, updates)
    indexes.write(db)
    others = [row for row in rows if row[1] != kinds.REGISTER]
    db.executemany("INSERT OR IGNORE INTO logs VALUES (?)", [(key,) for key in logs_among(others)])
    counted = [row for row in others if row.slot_id[:1] in _COUNTER_TAGS]
    deleted = {key for key in {row.key for row in counted} if has_tag(db, key, kinds.ZERO)}
    for row in counted:
        if row.key in deleted:
            shelve_shard(db, row.key, row.slot_id[1:])
    return new


def write_block(db: sqlite3.Connection, state: schema.Checkpoint, block: Block, replaced: Sequence[int]) -> list[Place]:
    """As `write_rows`. `replaced` has the id of each row that it replaces, or ABSENT."""
    keys, numbers = block.keys, list(replaced)
    new = sorted(compress(count(), map(not_, replaced)), key=keys.__getitem__)
    for number, position in enumerate(new, db.execute(_LAST_ID).fetchone()[0] + 1):
        numbers[position] = number
    columns = (numbers, keys, list(map(bytearray, block.bodies)), block.checksums, block.shelves, block.histories)
    _run_on_many(db, _INSERT, _REGISTER, _row_by_row(columns, new))
    _run_on_many(db, _REPLACE, _REGISTER, _row_by_row(columns, _in_order(replaced)))
    indexes = Indexes(state)
    indexes.add_block(block, numbers)
    indexes.write(db)
    return [(keys[position], kinds.REGISTER) for position in new]


def remove_rows(db: sqlite3.Connection, state: schema.Checkpoint, rows: Sequence[Indexed]) -> None:
    indexes = Indexes(state)
    for row in rows:
        indexes.move(row, {}, 0)
    _run_on_many(db, "DELETE FROM slots WHERE id IN ({})", "?", [row[0] for row in rows])
    db.execute("DELETE FROM edited")
    indexes.write(db)


def logs_among(rows: Iterable[Row]) -> set[str]:
    return {
        row.key
        for row in rows
        if row.slot_id[:1] in _LOG_TAGS or (row.slot_id == kinds.MARKER and makes_a_log(row.slot))
    }


def shelve_shard(db: sqlite3.Connection, key: str, actor: bytes) -> None:
    shelf = shelf_of_shard(slot_at(db, key, kinds.SHARD + actor), slot_at(db, key, kinds.ZERO + actor))
    db.execute(
        "UPDATE slots SET shelf = ? WHERE shelf = ? AND key = ? AND slot = ?",
        (shelf, DATA if shelf == BACK else BACK, key, kinds.SHARD + actor),
    )


class Indexes:
    """Changes to `dots` and `digests`, gathered so that each table takes them in one call."""

    def __init__(self, state: schema.Checkpoint) -> None:
        self._state = state
        self.added: list[int] = []
        """The columns of one row of `dots` after another."""
        self._removed: list[int] = []
        self.digests: defaultdict[tuple[str, int], int] = defaultdict(int)

    def add(self, number: int, clock: Clock, summed: int, but: Clock | None = None) -> None:
        """It leaves out the dots in `but`, which the row had before."""
        actors, tops = self._state.actors, self._state.tops
        for actor, counter in clock.items():
            if but is None or but.get(actor) != counter:
                if counter > tops.get(actor, -1):
                    self._raise_top(actor, counter)
                self.added += actors[actor], counter, number
        if clock:
            self.digests[range_of(clock)] ^= summed

    def move(self, old: Indexed, clock: Clock, summed: int) -> None:
        """With an empty clock, the row is gone."""
        (number, before, old_sum, _), actors = old, self._state.actors
        for actor, counter in before.items():
            if clock.get(actor) != counter:
                self._removed += actors[actor], counter, number
        self.digests[range_of(before)] ^= old_sum
        if clock:
            self.add(number, clock, summed, before)

    def add_block(self, block: Block, numbers: Sequence[int]) -> None:
        if block.last > self._state.tops.get(block.actor, -1):
            self._raise_top(block.actor, block.last)
        actor, before = [self._state.actors[block.actor]] * len(numbers), block.replaced_counters
        self.added += _row_by_row((actor, range(block.first, block.last + 1), numbers), list(range(len(numbers))))
        self._removed += _row_by_row((actor, before, numbers), _in_order(before))
        for first, number, digest in block.digests:
            self.digests[first, number] ^= digest

    def write(self, db: sqlite3.Connection) -> None:
        state = self._state
        _run_on_many(db, _DELETE_DOTS, "(?, ?, ?)", self._removed)
        _run_on_many(db, "INSERT OR IGNORE INTO dots VALUES {}", "(?, ?, ?)", self.added)
        digests = [(state.actors[actor], number, digest) for (actor, number), digest in self.digests.items()]
        xor = "(digest | excluded.digest) & ~(digest & excluded.digest)"
        db.executemany(
            f"INSERT INTO digests VALUES (?, ?, ?) ON CONFLICT (actor, range) DO UPDATE SET digest = {xor}", digests
        )
        if self._removed:
            db.executemany("DELETE FROM digests WHERE actor = ? AND range = ? AND digest = 0", [d[:2] for d in digests])
        for (actor, _), digest in self.digests.items():
            state.roots[actor] = state.roots.get(actor, 0) ^ digest

    def _raise_top(self, actor: str, counter: int) -> None:
        self._state.tops[actor] = counter
        self._state.actors.setdefault(actor, len(self._state.actors))


def _in_order(numbers: Sequence[int]) -> list[int]:
    """The positions of those that are not 0, from the least up, so that each row goes to the page of the one before."""
    return sorted(compress(count(), numbers), key=numbers.__getitem__)


def _row_by_row(columns: Sequence[Sequence[Any]], positions: list[int]) -> list[Any]:
    """The rows at these positions, one after another. It makes no tuple for each, which would take twice as long."""
    values: list[Any] = [None] * (len(columns) * len(positions))
    is_each = len(positions) == len(columns[0]) and sorted(positions) == positions
    for at, column in enumerate(columns):
        values[at :: len(columns)] = column if is_each else [column[position] for position in positions]
    return values


def _run_on_many(db: sqlite3.Connection, statement: str, row: str, values: Sequence[object]) -> None:
    """Many rows to a statement take little more than half the time."""
    width = row.count("?")
    whole = len(values) - len(values) % (_ROWS_PER_STATEMENT * width)
    for rows, start, end in ((_ROWS_PER_STATEMENT, 0, whole), (1, whole, len(values))):
        if parts := [values[at : at + rows * width] for at in range(start, end, rows * width)]:
            db.executemany(statement.format(", ".join([row] * rows)), parts)
