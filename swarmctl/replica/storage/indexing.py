"""Moving rows into the tables and out of them. A row brings all that the indexes need, so none is unpacked."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import Row
from swarmctl.model.slots.slot import Place
from swarmctl.model.slots.traits import BACK, DATA, makes_a_log, shelf_of_shard
from swarmctl.replica.storage import schema
from swarmctl.replica.storage.slot_queries import Indexed, has_tag, slot_at

_LOG_TAGS, _COUNTER_TAGS = kinds.TAGS["log"], kinds.TAGS["counter"]
_ROWS_PER_STATEMENT = 100
_NEW_SLOT, _CHANGED_SLOT = "(?, ?, ?, ?, ?, ?, ?, nullif(?, 0))", "(?, '', x'', ?, ?, ?, ?, nullif(?, 0))"
_INSERT = "INSERT OR FAIL INTO slots VALUES {}"
_UPDATE = f"""{_INSERT} ON CONFLICT (id) DO UPDATE SET body = excluded.body, checksum = excluded.checksum,
shelf = excluded.shelf, history = excluded.history, expires = excluded.expires"""
"""Unlike an UPDATE, it takes many rows. Each keeps its key and its slot, so those need not be given."""
_DELETE_DOTS = "DELETE FROM dots WHERE (actor, counter, slot) IN (SELECT * FROM (VALUES {}))"

_key = itemgetter(0)


def write_rows(
    db: sqlite3.Connection, state: schema.Checkpoint, rows: Sequence[Row], replaced: Mapping[Place, Indexed]
) -> list[Place]:
    """`replaced` has what the tables hold in the places that are not new. Returns the other places."""
    number = db.execute("SELECT coalesce(max(id), 0) FROM slots").fetchone()[0]
    indexes, inserts, updates, new = Indexes(state), list[object](), list[object](), []
    # In order, they go into the index quicker. sqlite3 binds a bytearray in a fraction of the time that it takes over
    # bytes, and 0 than None.
    for key, slot_id, body, summed, shelf, history, expires, clock, _, _, _, _ in sorted(rows, key=_key):
        if old := replaced.get(place := (key, slot_id)):
            updates += old[0], bytearray(body), summed, shelf, history, expires or 0
            indexes.move(old, clock, summed)
        else:
            number += 1
            new.append(place)
            inserts += number, key, bytearray(slot_id), bytearray(body), summed, shelf, history, expires or 0
            indexes.add(number, clock, summed)
    _run_on_many(db, _INSERT, _NEW_SLOT, inserts)
    _run_on_many(db, _UPDATE, _CHANGED_SLOT, updates)
    indexes.write(db)
    others = [row for row in rows if row[1] != kinds.REGISTER]
    db.executemany("INSERT OR IGNORE INTO logs VALUES (?)", [(key,) for key in logs_among(others)])
    counted = [row for row in others if row.slot_id[:1] in _COUNTER_TAGS]
    deleted = {key for key in {row.key for row in counted} if has_tag(db, key, kinds.ZERO)}
    for row in counted:
        if row.key in deleted:
            shelve_shard(db, row.key, row.slot_id[1:])
    return new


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
    """Changes to `dots` and `digests`, gathered so that each table takes them in one call.

    A row goes into the digest of the first actor in its clock, for the range that this actor's counter is in.
    """

    def __init__(self, state: schema.Checkpoint) -> None:
        self._state = state
        self.added: list[int] = []
        """The columns of one row of `dots` after another."""
        self._removed: list[int] = []
        self.digests: defaultdict[tuple[str, int], int] = defaultdict(int)

    def add(self, number: int, clock: Clock, summed: int, but: Clock | None = None) -> None:
        """It leaves out the dots in `but`, which the row had before."""
        actors, tops, first = self._state.actors, self._state.tops, None
        for actor, counter in clock.items():
            if first is None or actor < first:
                first = actor
            if but is None or but.get(actor) != counter:
                if counter > tops.get(actor, -1):
                    tops[actor] = counter
                    if actor not in actors:
                        actors[actor] = len(actors)
                self.added += actors[actor], counter, number
        if first is not None:
            self.digests[first, clock[first] >> schema.RANGE_BITS] ^= summed

    def move(self, old: Indexed, clock: Clock, summed: int) -> None:
        """With an empty clock, the row is gone."""
        (number, before, old_sum, _), actors, first = old, self._state.actors, ""
        for actor, counter in before.items():
            if not first or actor < first:
                first = actor
            if clock.get(actor) != counter:
                self._removed += actors[actor], counter, number
        self.digests[first, before[first] >> schema.RANGE_BITS] ^= old_sum
        if clock:
            self.add(number, clock, summed, before)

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


def _run_on_many(db: sqlite3.Connection, statement: str, row: str, values: Sequence[object]) -> None:
    """Many rows to a statement take little more than half the time."""
    width = row.count("?")
    whole = len(values) - len(values) % (_ROWS_PER_STATEMENT * width)
    for rows, start, end in ((_ROWS_PER_STATEMENT, 0, whole), (1, whole, len(values))):
        if parts := [values[at : at + rows * width] for at in range(start, end, rows * width)]:
            db.executemany(statement.format(", ".join([row] * rows)), parts)
