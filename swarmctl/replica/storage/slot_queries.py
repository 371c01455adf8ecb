"""The statements that find slots in the tables. Each row that they give was checked against its checksum."""

from __future__ import annotations

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import chain, compress, pairwise, repeat, starmap, takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.packing import unpack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import ABSENT, NO_BODY, Block, StoredRegisters
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.digests import counters_in
from swarmctl.model.slots.rows import Row, checksum, register_checksums, row_around
from swarmctl.model.slots.slot import EMPTY, PackedRecord, Place, Record, Slot, depth_of, unpacked
from swarmctl.model.slots.traits import BACK, DATA, LEASES
from swarmctl.replica.storage.presence import Presence
from swarmctl.replica.storage.schema import RowsDamaged
from swarmctl.replica.storage.tables import Tables

BYTES_PER_WORK = 8 * limits.KIB
_BODY = "CAST(body AS BLOB), checksum"
_INDEX_AND_TABLE = "slots AS one LEFT JOIN slots AS whole ON whole.id = one.id"
"""A damaged entry of the index that leads to no row shows as NULLs, so that it is noticed and the rest can be kept."""
_SOUGHT_AT_ONCE = 256
_SMALL_BYTES = 2048
_FEWEST_NEIGHBOURS = 32

_new, _first, _second = tuple.__new__, itemgetter(0), itemgetter(1)


def _on_every_shelf(columns: str, condition: str) -> str:
    """With an ORDER BY, SQLite merges the parts, and sorts nothing."""
    return " UNION ALL ".join(
        f"SELECT {columns} FROM slots WHERE shelf = {n} AND {condition}" for n in (BACK, DATA, LEASES)
    )


@cache
def _seeking(query: str, count: int, width: int) -> str:
    """With room for so many things to seek, in place of its `{}`."""
    return query.format(", ".join([f"({', '.join('?' * width)})"] * count))


@cache
def _listing(reverse: bool, with_values: bool) -> str:
    """A key is looked for on the other shelves only if it lies between their first and their last in the range."""
    among_others = " OR ".join(
        f"one.key BETWEEN (SELECT min(key) {others}) AND (SELECT max(key) {others})"
        for others in (f"FROM slots WHERE shelf = {n} AND key >= ?1 AND key < ?2" for n in (BACK, LEASES))
    )
    is_plain = f"""one.slot = x'{kinds.REGISTER.hex()}' AND whole.expires IS NULL
    AND (({among_others}) IS NOT TRUE OR {_HAS_ONLY_DATA})"""
    if with_values:
        columns = f"one.key, CASE WHEN {is_plain} THEN CAST(whole.body AS BLOB) END, whole.checksum"
    else:
        # A column costs more than all the rest, so the key's type tells: text if it is plain, and NULL if the copies in
        # the index and the table differ.
        is_small = f"length(whole.body) <= {2 * BYTES_PER_WORK}"  # `expires` is reached through the body
        columns = f"""CASE WHEN whole.key IS NOT one.key THEN NULL
        WHEN {is_small} AND {is_plain} THEN one.key ELSE CAST(one.key AS BLOB) END"""
    return f"""SELECT {columns} FROM {_INDEX_AND_TABLE}
    WHERE one.shelf = {DATA} AND one.key >= ?1 AND one.key < ?2 ORDER BY one.key {"DESC" * reverse}"""


_AT = _on_every_shelf(f"id, {_BODY}", "key = ?1 AND slot = ?2") + " LIMIT 1"
_WITHIN = "key = ?1 AND slot >= ?2 AND slot < ?3"
_NEXT_SLOT = _on_every_shelf("slot", "key = ?1 AND slot >= ?2") + " ORDER BY slot LIMIT 1"
_NEXT_KEY = _on_every_shelf("key", "key >= ?1") + " ORDER BY key LIMIT 1"
_NEXT_KEY_ON_SHELF = "SELECT key FROM slots WHERE shelf = ?2 AND key >= ?1 ORDER BY key LIMIT 1"
_SCAN = _on_every_shelf(f"slot, {_BODY}, id", _WITHIN) + " ORDER BY slot"
_SCAN_DATA = f"SELECT slot, {_BODY}, id FROM slots WHERE shelf = {DATA} AND {_WITHIN} ORDER BY slot"
_HAS_ONLY_DATA = f"""NOT EXISTS (SELECT 1 FROM slots WHERE shelf = {BACK} AND key = one.key)
AND NOT EXISTS (SELECT 1 FROM slots WHERE shelf = {LEASES} AND key = one.key)"""
_IS_LONE = f"""slot = x'{kinds.REGISTER.hex()}' AND expires IS NULL AND {_HAS_ONLY_DATA}
AND NOT EXISTS (SELECT 1 FROM slots WHERE shelf = {DATA} AND key = one.key AND id != one.id)"""
_IS_HELD = f"EXISTS ({_on_every_shelf('1', 'key = column1')})"
_IS_SMALL_AND_LONE = f"shelf = {DATA} AND length(body) <= {_SMALL_BYTES} AND {_IS_LONE}"
_HELD = f"SELECT column1 FROM (VALUES {{}}) WHERE {_IS_HELD}"
_HELD_WITH_REGISTERS = f"""SELECT column1, id, {_BODY} FROM (VALUES {{}})
LEFT JOIN slots AS one ON shelf IN ({DATA}, {BACK}) AND key = column1 AND slot = x'{kinds.REGISTER.hex()}'
AND length(body) <= {_SMALL_BYTES} AND expires IS NULL
AND NOT EXISTS ({_on_every_shelf("1", "key = one.key AND id != one.id")}) WHERE id IS NOT NULL OR {_IS_HELD}"""
_SMALL_LONE_REGISTERS = f"SELECT key, {_BODY} FROM slots AS one WHERE key IN ({{}}) AND {_IS_SMALL_AND_LONE}"
_REGISTERS_BETWEEN = f"""SELECT one.id,
CASE WHEN one.slot = x'{kinds.REGISTER.hex()}' AND length(whole.body) <= {_SMALL_BYTES} THEN
CASE WHEN whole.expires IS NULL THEN CAST(whole.body AS BLOB) END END, whole.checksum
FROM {_INDEX_AND_TABLE} WHERE one.shelf = {DATA} AND one.key BETWEEN ?1 AND ?2 ORDER BY one.key
LIMIT ?3 * NOT EXISTS (SELECT 1 FROM slots WHERE shelf IN ({BACK}, {LEASES}) AND key BETWEEN ?1 AND ?2)"""
"""It gives nothing if another shelf has a key in the range. In the WHERE, that test would scan the range to say so."""
_CHECKSUMS_BETWEEN = f"""SELECT id, checksum FROM slots WHERE shelf = {DATA} AND key BETWEEN ? AND ?
ORDER BY key LIMIT ?"""
_ID_AT_PLACE = ", ".join(
    f"(SELECT id FROM slots WHERE shelf = {n} AND key = column1 AND slot = column2)" for n in (DATA, BACK, LEASES)
)
# The checksum is tried on the place that was sought, so it fails if the index leads to another row, or to none.
_AT_PLACES = f"""SELECT column1, column2, id, ifnull(CAST(body AS BLOB), x''), checksum FROM (VALUES {{}})
LEFT JOIN slots ON id = coalesce({_ID_AT_PLACE}) WHERE coalesce(id, {_ID_AT_PLACE}) IS NOT NULL"""
_LONE_AT = f"SELECT {_BODY} FROM slots AS one WHERE shelf = {DATA} AND key = ? AND {_IS_LONE}"
_WITH_HISTORY = f"SELECT id, key, slot, {_BODY} FROM slots WHERE history AND id > ? ORDER BY id LIMIT ?"
_BY_DOT = "FROM dots CROSS JOIN slots ON slots.id = dots.slot WHERE actor = ? AND counter"


class Indexed(NamedTuple):
    """What the tables hold of a slot: enough to tell what replaces it, and to take it out of the indexes again."""

    id: int
    clock: Clock
    checksum: int
    depth: int


class SlotQueries:
    def __init__(self, tables: Tables) -> None:
        self._run = tables.run
        self._state = tables.state
        self.presence = Presence(tables)
        self.work = 0
        """Rows read, where a large one counts as several. The store adds its own, and sets it back."""
        self.first_expiry: float | None = None
        """Set it to None whenever the tables change."""

    def get(self, key: str, slot_id: bytes) -> tuple[Slot, Indexed] | None:
        found = self._run(_AT, (key, slot_id)).fetchone() if self.presence.may_have(key, slot_id) else None
        if found is None:
            return None
        slot = self._read(key, slot_id, found[1], found[2])
        return slot, _new(Indexed, (found[0], slot.clock, found[2], slot.depth))

    def find(self, places: Sequence[Place]) -> Iterator[tuple[str, bytes, Slot, Indexed]]:
        """Those that have a row, with one statement for hundreds."""
        for key, slot_id, number, body, stored in self._for_places(places):
            slot = unpacked(body)
            self.work += 1 + len(body) // BYTES_PER_WORK
            yield key, slot_id, slot, _new(Indexed, (number, slot.clock, stored, slot.depth))

    def indexed_at(self, places: Sequence[Place]) -> dict[Place, Indexed]:
        """The same without their slots, for rows that are about to be replaced."""
        found, size = {}, 0
        for key, slot_id, number, body, stored in self._for_places(places):
            clock, versions = unpack(body)
            found[key, slot_id] = _new(Indexed, (number, clock, stored, depth_of(versions)))
            size += len(body)
        self.work += len(found) + size // BYTES_PER_WORK
        return found

    def registers(self, keys: list[str]) -> StoredRegisters:
        """Of the first keys, up to one that has a row and is no small lone register. The keys must all differ."""
        if neighbours := self._neighbours(keys):
            return neighbours
        found = {row[0]: row for row in self._for_keys(_HELD_WITH_REGISTERS, keys)}
        _, ids, bodies, stored = zip(*[found.get(key) or (key, ABSENT, NO_BODY, ABSENT) for key in keys], strict=True)
        if None in ids:
            end = ids.index(None)
            ids, bodies, stored = ids[:end], bodies[:end], stored[:end]
        _check_registers(compress(keys, ids), compress(bodies, ids), compress(stored, ids))
        return StoredRegisters(ids, bodies, stored)

    def ids_replaced_by(self, block: Block) -> Sequence[int] | None:
        """None unless the tables hold just the rows that it names. A checksum covers its row's key, too."""
        keys, wanted = block.keys, tuple(block.replaced_checksums)
        rows = [] if ABSENT in wanted else self._run(_CHECKSUMS_BETWEEN, (keys[0], keys[-1], len(keys))).fetchall()
        if tuple(map(_second, rows)) != wanted:
            found = {row[0]: (row[2], row[4]) for row in self._seek(list(zip(keys, repeat(kinds.REGISTER))))}
            rows = list(map(found.get, keys, repeat((ABSENT, ABSENT))))
        ids, stored = zip(*rows, strict=True)
        return ids if stored == wanted else None

    def held(self, keys: list[str]) -> set[str]:
        """Those that have any row."""
        return {key for (key,) in self._for_keys(_HELD, keys)}

    def held_with_registers(self, keys: list[str]) -> Iterator[tuple[str, tuple[Slot, Indexed] | None]]:
        """The same, each with its register if that is small, or a tombstone, and all that it has."""
        checked = self._neighbours(keys)
        rows = zip(keys, *checked, strict=True) if checked else self._for_keys(_HELD_WITH_REGISTERS, keys)
        for key, number, body, stored in rows:
            if number is None:
                yield key, None
            else:
                slot = unpacked(body) if checked else _decoded(key, kinds.REGISTER, body, stored)
                yield key, (slot, _new(Indexed, (number, slot.clock, stored, slot.depth)))

    def tags(self, key: str) -> set[bytes]:
        tags, low = set(), b""
        while self.presence.may_have(key) and (found := self._run(_NEXT_SLOT, (key, low)).fetchone()):
            tags.add(found[0][:1])
            low = kinds.after_tag(found[0][:1])
        return tags

    def scan(self, key: str, low: bytes, high: bytes, *, only_data: bool = False) -> Iterator[tuple[bytes, Slot]]:
        for slot_id, body, stored, _ in self._run(_SCAN_DATA if only_data else _SCAN, (key, low, high)):
            yield slot_id, self._read(key, slot_id, body, stored)

    def first_indexed(self, key: str, low: bytes, high: bytes, limit: int, most_work: int) -> list[Indexed]:
        found = []
        with closing(self._run(f"{_SCAN} LIMIT ?4", (key, low, high, limit))) as rows:
            for slot_id, body, stored, number in rows:
                slot = self._read(key, slot_id, body, stored)
                found.append(Indexed(number, slot.clock, stored, slot.depth))
                if self.work >= most_work:
                    break
        return found

    def packed(self, key: str, low: bytes) -> Iterator[tuple[bytes, bytes]]:
        for slot_id, body, stored, _ in self._run(_SCAN, (key, low, kinds.END)):
            _check(key, slot_id, body, stored)
            yield slot_id, body

    def keys(self, low: str, shelf: int | None) -> Iterator[str]:
        query, which = (_NEXT_KEY, ()) if shelf is None else (_NEXT_KEY_ON_SHELF, (shelf,))
        while found := self._run(query, (low, *which)).fetchone():
            yield found[0]
            low = found[0] + "\0"

    def listing(self, low: str, high: str, reverse: bool, with_values: bool) -> Iterator[tuple[str, bytes | None]]:
        """One statement, which starts afresh only to skip the other rows of a key that has several."""
        while True:
            last = found = None  # a key is given once the next row shows that it has no other
            for row in self._run(_listing(reverse, with_values), (low, high)):
                if with_values:
                    key, body, stored = row
                    if body is not None:
                        _check(key, kinds.REGISTER, body, stored)
                elif type(key := row[0]) is str:
                    body = kinds.REGISTER
                else:
                    key, body = _name_in(key), None
                if key == last:
                    yield key, None
                    low, high = (low, key) if reverse else (key + "\0", high)
                    break
                if last is not None:
                    yield last, found
                last, found = key, body
            else:
                if last is not None:
                    yield last, found
                return

    def plain_names(self, low: str, high: str, reverse: bool) -> Iterator[str]:
        """Each is given once the next row shows that it has no other. No line of Python runs for a row."""
        names = chain.from_iterable(self._run(_listing(reverse, False), (low, high)))
        return map(_first, pairwise(takewhile(str.__instancecheck__, names)))

    def small_lone_bodies(self, keys: list[str]) -> Iterator[tuple[str, bytes]]:
        if neighbours := self._neighbours(keys):
            return zip(keys, neighbours.bodies, strict=True)
        rows = list(self._for_keys(_SMALL_LONE_REGISTERS, keys))
        found, bodies, stored = zip(*rows, strict=True) if rows else ((),) * 3
        _check_registers(found, bodies, stored)
        return zip(found, bodies, strict=True)

    def lone_register(self, key: str) -> bytes | None:
        if found := self._run(_LONE_AT, (key,)).fetchone():
            _check(key, kinds.REGISTER, *found)
        return found[0] if found else None

    def data_before(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        for slot_id, body, stored, _ in self._run(f"{_SCAN_DATA} DESC", (key, low, high)):
            yield slot_id, _decoded(key, slot_id, body, stored)

    def with_history(self, after: int, limit: int) -> list[tuple[Record, Indexed]]:
        """Fewer if they are large."""
        found, room = [], limit * _SMALL_BYTES
        with closing(self._run(_WITH_HISTORY, (after, limit))) as rows:
            for number, key, slot_id, body, stored in rows:
                slot = _decoded(key, slot_id, body, stored)
                indexed = _new(Indexed, (number, slot[0], stored, depth_of(slot[1])))
                found.append((_new(Record, (key, slot_id, slot)), indexed))
                if (room := room - len(body)) <= 0:
                    break
        return found

    def count_history(self) -> int:
        return int(self._run("SELECT count(*) FROM slots WHERE history").fetchone()[0])

    def expiring(self, after: float, through: float) -> Iterator[tuple[float, str, bytes]]:
        """It is asked at every tick, and seldom needs to look."""
        if self.first_expiry is None:
            first = self._run("SELECT min(expires) FROM slots WHERE expires IS NOT NULL").fetchone()[0]
            self.first_expiry = math.inf if first is None else first
        query = "SELECT expires, key, slot FROM slots WHERE expires > ? AND expires <= ? ORDER BY expires"
        return self._run(query, (after, through)) if self.first_expiry <= through else iter(())

    def logs(self) -> list[str]:
        return [key for (key,) in self._run("SELECT key FROM logs")]

    def since(self, actor: str, after: int) -> Iterator[tuple[int, Row]]:
        query = f"SELECT counter, key, slots.slot, {_BODY} {_BY_DOT} > ? ORDER BY counter"
        for counter, key, slot_id, body, stored in self._run(query, (self._state.actors[actor], after)):
            yield counter, row_around(key, slot_id, body, stored, _decoded(key, slot_id, body, stored))

    def digests(self, actor: str) -> dict[int, int]:
        query = "SELECT range, digest FROM digests WHERE actor = ?"
        return dict(self._run(query, (self._state.actors.get(actor),)))

    def in_range(self, actor: str, number: int) -> list[tuple[int, str, bytes]]:
        bounds = (self._state.actors.get(actor), *counters_in(number))
        return self._run(f"SELECT checksum, key, slots.slot {_BY_DOT} BETWEEN ? AND ?", bounds).fetchall()

    def _read(self, key: str, slot_id: bytes, body: bytes, stored: int) -> Slot:
        slot = _decoded(key, slot_id, body, stored)
        self.work += 1 + len(body) // BYTES_PER_WORK
        return slot

    def _for_keys(self, query: str, keys: list[str]) -> Iterator[Any]:
        return self._for_many(query, self.presence.keys_among(keys), 1)

    def _neighbours(self, keys: list[str]) -> StoredRegisters | None:
        """Their rows, if they are small lone registers that follow each other, as the keys of a listing do.

        One pass over the index then takes a third of the time of seeking each. The checksums tell whether the rows are
        those of these keys. If not, seeking each will show whether one is damaged.
        """
        if len(keys) < _FEWEST_NEIGHBOURS or keys != sorted(keys) or not self.presence.may_have(keys[0]):
            return None
        rows = self._run(_REGISTERS_BETWEEN, (keys[0], keys[-1], len(keys) + 1)).fetchall()
        if len(rows) != len(keys):
            return None
        found = StoredRegisters(*zip(*rows, strict=True))
        return found if all(found.bodies) and register_checksums(keys, found.bodies) == found.checksums else None

    def _for_places(self, places: Sequence[Place]) -> Iterator[Any]:
        """Checked, and one at a time, since they may be large."""
        registers = [key for key, slot_id in places if slot_id == kinds.REGISTER]
        if len(registers) == len(places) and (neighbours := self._neighbours(registers)):
            yield from zip(registers, repeat(kinds.REGISTER), *neighbours, strict=False)
            return
        for row in self._seek(places):
            _check(row[0], row[1], row[3], row[4])
            yield row

    def _seek(self, places: Sequence[Place]) -> Iterable[Any]:
        return self._for_many(_AT_PLACES, list(chain.from_iterable(self.presence.places_among(places))), 2)

    def _for_many(self, query: str, values: list[Any], width: int) -> Iterator[Any]:
        """`width` values name each thing that is sought."""
        for start in range(0, len(values), _SOUGHT_AT_ONCE * width):
            some = values[start : start + _SOUGHT_AT_ONCE * width]
            count = 1 << (len(some) // width - 1).bit_length()  # so that a few prepared statements serve
            yield from self._run(_seeking(query, count, width), some + [None] * (count * width - len(some)))


def every_record(cursor: sqlite3.Cursor) -> Iterator[PackedRecord]:
    """As the file is at this call, however long the reading takes."""

    def checked(key: str, slot_id: bytes, body: bytes, stored: int) -> PackedRecord:
        _check(key, slot_id, body, stored)
        return key, slot_id, body

    return starmap(checked, cursor.execute(f"SELECT key, slot, {_BODY} FROM slots"))


def slot_at(db: sqlite3.Connection, key: str, slot_id: bytes) -> Slot:
    found = db.execute(_AT, (key, slot_id)).fetchone()
    return _decoded(key, slot_id, *found[1:]) if found else EMPTY


def has_tag(db: sqlite3.Connection, key: str, tag: bytes) -> bool:
    found = db.execute(_NEXT_SLOT, (key, tag)).fetchone()
    return found is not None and found[0][:1] == tag


def _name_in(encoded: bytes | None) -> str:
    if encoded is None:
        raise RowsDamaged("a row's key is not the one in its index")
    return encoded.decode()


def _check(key: str, slot_id: bytes, body: bytes, stored: int) -> None:
    if type(key) is not str or type(slot_id) is not bytes or checksum(key.encode(), slot_id, body) != stored:
        raise RowsDamaged("a row fails its checksum")


def _check_registers(keys: Iterable[str], bodies: Iterable[bytes], stored: Iterable[int]) -> None:
    """For rows that were found by these keys, which therefore are text."""
    if register_checksums(keys, bodies) != tuple(stored):
        raise RowsDamaged("a row fails its checksum")


def _decoded(key: str, slot_id: bytes, body: bytes, stored: int) -> Slot:
    _check(key, slot_id, body, stored)
    return unpacked(body)
