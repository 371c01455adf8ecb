"""A row is a slot as it is stored and as it travels: packed and summed once, by whoever made it.

Beside the packed slot it has all that it takes to index it, and to tell whether it is news. So a replica keeps the row
as it came, and unpacks it only for a reader, or when it collides with a write that it did not see.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import repeat
from typing import Any, NamedTuple, Protocol
from zlib import crc32

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import Malformed
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, covers
from swarmctl.model.slots.slot import Slot, as_stored, unpacked
from swarmctl.model.slots.traits import BACK, DATA, traits_of

_EMPTY_DIGEST = blake2b(digest_size=8)
_PLAIN_TAGS = kinds.DATA | {kinds.TASK}
_new = tuple.__new__


class Row(NamedTuple):
    key: str
    slot_id: bytes
    body: bytes
    checksum: int
    """Of the three fields above. The rest follow from the body."""
    shelf: int
    history: int
    expires: float | None
    clock: Clock
    time: float
    """Of its newest version."""
    depth: int
    oldest: Clock | None
    """For each actor with a value in the slot, the counter of its first. None where that is just the clock."""
    author: str | None
    """If the slot has one version, and that is its actor's last in the clock, the actor."""

    @property
    def slot(self) -> Slot:
        return unpacked(self.body)

    def replaces(self, clock: Clock) -> bool:
        """Whether it is one write that a slot with this clock lacks, and that saw all of it. A merge would give it."""
        author = self.author
        return author is not None and clock.get(author, 0) < self.clock[author] and covers(self.clock, clock)

    def has_value_under(self, point: Clock) -> bool:
        for actor, counter in (self.clock if self.oldest is None else self.oldest).items():
            if counter <= point.get(actor, 0):
                return True
        return False


class Replaced(Protocol):
    """What is still known of a slot that a row has replaced."""

    @property
    def clock(self) -> Clock: ...

    @property
    def depth(self) -> int: ...


def checksum(*parts: bytes) -> int:
    digest = _EMPTY_DIGEST.copy()  # quicker than making one
    digest.update(b"\0".join(parts))
    return int.from_bytes(digest.digest(), "big", signed=True)


def register_checksums(keys: Iterable[str], bodies: Iterable[bytes]) -> tuple[int, ...]:
    """The `checksum` of each one's row, in half the time."""
    digests = []
    for joined in map(b"\0".join, zip(map(str.encode, keys), repeat(kinds.REGISTER), bodies, strict=False)):
        digest = _EMPTY_DIGEST.copy()
        digest.update(joined)
        digests.append(digest.digest())
    return struct.unpack(f">{len(digests)}q", b"".join(digests))


def row_of(key: str, slot_id: bytes, slot: Slot) -> Row:
    body = pack(as_stored(slot))
    return row_around(key, slot_id, body, checksum(key.encode(), slot_id, body), slot)


def row_around(key: str, slot_id: bytes, body: bytes, summed: int, slot: Slot) -> Row:
    """For a slot that is packed and summed already."""
    clock, versions = slot
    actor, counter, time, _, depth, value, expires = versions[-1]
    author = actor if len(versions) == 1 and clock[actor] == counter else None
    if author and expires is None and slot_id[:1] in _PLAIN_TAGS:  # most rows
        if value is None:
            return _new(Row, (key, slot_id, body, summed, BACK, 1, None, clock, time, depth, {}, author))
        if value and len(clock) == 1:
            return _new(Row, (key, slot_id, body, summed, DATA, 0, None, clock, time, depth, None, author))
    oldest: Clock = {}
    for each in versions:
        if each.value is not None and each.counter <= oldest.get(each.actor, each.counter):
            oldest[each.actor] = each.counter
    return _new(Row, (key, slot_id, body, summed, *traits_of(slot_id, slot), clock, time, slot.depth, oldest, author))


class Bundle(NamedTuple):
    """Rows on their way. One CRC shows that they are as their sender made them, in place of a check of every field."""

    packed: bytes
    crc: int

    @staticmethod
    def of(rows: Sequence[object]) -> Bundle:
        """They may be a block (`blocks.py`)."""
        return _new(Bundle, (packed := pack(rows), crc32(packed)))

    @staticmethod
    def decoded(raw: Any) -> Bundle:
        packed, crc = raw
        if type(packed) is not bytes or crc32(packed) != crc:
            raise Malformed("rows that fail their checksum")
        return _new(Bundle, (packed, crc))

    def rows(self) -> list[Row]:
        return list(map(_new, repeat(Row), unpack(self.packed)))


NO_ROWS = Bundle.of([])
