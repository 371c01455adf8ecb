"""A Bloom filter of what the tables hold, so that a new key or slot is known to be new without a statement.

It is only in memory. It is filled a little at each tick, from the same index that the statements use, and until then
anything may be present. Nothing is ever taken out, so it is made afresh once it has taken in too much.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Place
from swarmctl.replica.storage.tables import Tables

T = TypeVar("T")

ROWS_PER_TICK = 10_000
FEWEST_BITS, _MOST_BITS = 2**20, 2**24
_BITS_PER_ROW, _BITS_PER_ADDITION = 32, 8
_AFTER = """SELECT shelf, key, slot FROM slots WHERE (shelf, key, slot) > (?, ?, ?)
ORDER BY shelf, key, slot LIMIT ?"""
_KNOWN_BY_KEY = (kinds.REGISTER, kinds.SHARD)
"""Any other slot has a mark of its own. A delete moves a shard to another shelf, where the filling could miss it."""


class _Bits:
    def __init__(self, size: int) -> None:
        self.bytes, self.mask = bytearray(size // 8), size - 1
        self.room = size // _BITS_PER_ADDITION

    def add(self, places: Sequence[Place]) -> None:
        marks, mask = self.bytes, self.mask
        for place in places:
            bit = hash(place[0]) & mask
            marks[bit >> 3] |= 1 << (bit & 7)
            if place[1][:1] not in _KNOWN_BY_KEY:
                bit = hash(place) & mask
                marks[bit >> 3] |= 1 << (bit & 7)

    def among(self, things: Sequence[T], names: Sequence[object]) -> list[T]:
        marks, mask = self.bytes, self.mask
        return [
            it for it, bit in zip(things, map(hash, names), strict=True) if marks[(bit & mask) >> 3] >> (bit & 7) & 1
        ]


class Presence:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._bits: _Bits | None = None
        self._next: _Bits | None = None
        self._filled_to: tuple[int, str, bytes] = (-1, "", b"")

    def may_have(self, key: str, slot_id: bytes = kinds.REGISTER) -> bool:
        """By default, whether it may have any slot of the key."""
        if (bits := self._bits) is None:
            return True
        bit = hash(key if slot_id[:1] in _KNOWN_BY_KEY else (key, slot_id)) & bits.mask
        return bits.bytes[bit >> 3] >> (bit & 7) & 1 == 1

    def keys_among(self, keys: list[str]) -> list[str]:
        """Those that it may have."""
        return keys if self._bits is None else self._bits.among(keys, keys)

    def places_among(self, places: Sequence[Place]) -> Sequence[Place]:
        if self._bits is None:
            return places
        return self._bits.among(places, [place[0] if place[1][:1] in _KNOWN_BY_KEY else place for place in places])

    def add(self, new: Sequence[Place], rewritten: Iterable[Place]) -> None:
        """Call with all that is written to the tables. A row may move behind the point that the filling has reached."""
        if self._bits:
            self._bits.add(new)
            self._bits.room -= len(new)
        if self._next:
            self._next.add([*new, *rewritten])

    def tick(self) -> None:
        if self._next is None:
            if self._bits and self._bits.room > 0:
                return
            rows = self._tables.run("SELECT coalesce(max(id), 0) FROM slots").fetchone()[0]
            self._next = _Bits(min(max(1 << (rows * _BITS_PER_ROW).bit_length(), FEWEST_BITS), _MOST_BITS))
            self._filled_to = (-1, "", b"")
        found = self._tables.run(_AFTER, (*self._filled_to, ROWS_PER_TICK)).fetchall()
        self._next.add([row[1:] for row in found])
        if len(found) < ROWS_PER_TICK:
            self._bits, self._next = self._next, None
        else:
            self._filled_to = found[-1]
