"""Finding rows that were changed behind the replica's back, and taking them out. Peers then refill what is missing."""

from __future__ import annotations

import sqlite3
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiosqlite

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.rows import checksum
from swarmctl.model.slots.slot import slot_from_wire
from swarmctl.model.slots.traits import BACK, Traits, traits_of
from swarmctl.replica.storage import schema
from swarmctl.replica.storage.indexing import Indexes, shelve_shard
from swarmctl.replica.storage.schema import RowsDamaged, StoreCorrupt

_ROWS_AT_ONCE = 200
_SLOTS = (
    "SELECT id, CAST(key AS BLOB), CAST(slot AS BLOB), CAST(body AS BLOB), checksum, typeof(key) || typeof(slot), "
    f"shelf, history, expires FROM slots WHERE id > ? ORDER BY id LIMIT {_ROWS_AT_ONCE}"
)
_SET_TRAITS = "UPDATE OR REPLACE slots SET shelf = ?, history = ?, expires = ? WHERE id = ?"
_DOTS = (
    "SELECT actor, counter, slot FROM dots WHERE (actor, counter, slot) > (?, ?, ?) "
    f"ORDER BY actor, counter, slot LIMIT {10 * _ROWS_AT_ONCE}"
)

_Inspection = Generator[tuple[str, tuple[int, ...]], list[Any], int]
"""Yields queries and takes their rows, so that it can run inline or in the background."""


async def count_damage(path: Path) -> int:
    """Looks at a snapshot, without stalling the replica, and changes nothing."""
    async with aiosqlite.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, isolation_level=None) as db:
        await db.execute("BEGIN")
        inspection = _inspect()
        try:
            query = next(inspection)
            while True:
                query = inspection.send(list(await db.execute_fetchall(*query)))
        except StopIteration as finished:
            return int(finished.value)


def mend(db: sqlite3.Connection) -> int:
    """Set bad rows aside and index the rest anew. Returns how much was damaged; with 0, nothing changed."""
    if db.in_transaction:
        db.execute("ROLLBACK")
    db.execute("BEGIN IMMEDIATE")
    inspection = _inspect()
    try:
        query = next(inspection)
        while True:
            query = inspection.send(db.execute(*query).fetchall())
    except StopIteration as finished:
        damage = int(finished.value)
    if damage:
        _rebuild(db)
    db.execute("DELETE FROM edited WHERE true")  # with no WHERE it writes even if empty, and the disk may be full
    db.execute("COMMIT")
    return damage


def _inspect() -> _Inspection:
    ((verdict,),) = yield "PRAGMA integrity_check(1)", ()
    if verdict != "ok":
        raise StoreCorrupt(" ".join(verdict.split()))
    state = schema.state_in(next(iter((yield schema.STATE_ROW, ())), None))
    indexes, logs = Indexes(state), set()
    bad_rows = dots = 0
    last = -(2**63)
    while rows := (yield _SLOTS, (last,)):
        bad, misfiled, found_logs = _take(rows, indexes)
        bad_rows, last = bad_rows + len(bad) + len(misfiled), rows[-1][0]
        logs |= found_logs
        dots += sum(map(hash, zip(*[iter(indexes.added)] * 3, strict=True)))
        indexes.added.clear()
    last_dot = (-1, -1, -1)
    while rows := (yield _DOTS, last_dot):
        dots, last_dot = dots - sum(map(hash, rows)), rows[-1]

    digests = {(state.actors[actor], number, digest) for (actor, number), digest in indexes.digests.items() if digest}
    stored = set((yield "SELECT actor, range, digest FROM digests WHERE digest", ()))
    differing = len({digest[:2] for digest in digests ^ stored})
    roots = dict(state.roots)
    for (actor, _), digest in indexes.digests.items():
        roots[actor] = roots.get(actor, 0) ^ digest
    listed = {key for (key,) in (yield "SELECT CAST(key AS BLOB) FROM logs", ())}
    return max(bad_rows, differing, bool(dots or any(roots.values()) or logs - listed))


def _take(rows: Iterable[Any], indexes: Indexes | None) -> tuple[list[int], list[tuple[Traits, int]], set[bytes]]:
    """Index the good rows. Returns the ids of the bad ones, the traits that others lack, and the keys that are logs."""
    bad, misfiled, logs = [], [], set()
    for number, key, slot_id, body, stored, types, shelf, history, expires in rows:
        if types != "textblob" or checksum(key, slot_id, body) != stored:
            bad.append(number)
            continue
        slot = slot_from_wire(unpack(body))
        if indexes:
            indexes.add(number, slot.clock, stored)
        traits = traits_of(slot_id, slot)
        if traits != (shelf, history, expires) and (slot_id[:1] != kinds.SHARD or shelf != BACK):
            misfiled.append((traits, number))
        if slot_id[:1] in kinds.TAGS["log"]:
            logs.add(key)
    return bad, misfiled, logs


def set_traits(db: sqlite3.Connection) -> None:
    """Of the good rows. Call `shelve_shards` next."""
    last = -(2**63)
    while rows := db.execute(_SLOTS, (last,)).fetchall():
        last = rows[-1][0]
        db.executemany(_SET_TRAITS, [(*traits, number) for traits, number in _take(rows, None)[1]])


def shelve_shards(db: sqlite3.Connection) -> None:
    shards = "SELECT key, slot FROM slots WHERE substr(slot, 1, 1) = ?"
    for key, slot_id in db.execute(shards, (kinds.SHARD,)).fetchall():
        with suppress(RowsDamaged):  # the audit will find it
            shelve_shard(db, key, slot_id[1:])


def _rebuild(db: sqlite3.Connection) -> None:
    state = schema.state_in(db.execute(schema.STATE_ROW).fetchone())
    state.roots, state.tops, state.was_damaged = {}, {}, True
    db.execute("DELETE FROM dots")
    db.execute("DELETE FROM digests")
    last = -(2**63)
    while rows := db.execute(_SLOTS, (last,)).fetchall():
        indexes, last = Indexes(state), rows[-1][0]
        bad, misfiled, logs = _take(rows, indexes)
        indexes.write(db)
        db.executemany("INSERT OR IGNORE INTO logs VALUES (?)", [(key.decode(),) for key in logs])
        for number in bad:
            db.execute("INSERT INTO damaged SELECT key, slot, body, checksum FROM slots WHERE id = ?", (number,))
            db.execute("DELETE FROM slots WHERE id = ?", (number,))
        db.executemany(_SET_TRAITS, [(*traits, number) for traits, number in misfiled])
    shelve_shards(db)
    schema.save_state(db, state)
