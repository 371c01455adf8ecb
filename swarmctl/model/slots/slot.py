"""A slot is a dotted version vector with its siblings. This one rule merges every kind of key.

Slots and versions are tuples because those are quick to make, and are packed as they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from swarmctl.model.encoding.packing import packed_list, unpack
from swarmctl.model.encoding.records import Malformed
from swarmctl.model.slots.clock import Clock, checked_clock, covers, join, with_dot


class Version(NamedTuple):
    actor: str
    counter: int
    time: float
    writer: str
    depth: int
    """One more than that of the deepest version that it replaced."""
    value: bytes | None
    """Encoded; None in a tombstone."""
    expires: float | None = None
    """From this swarm time on it reads as a tombstone."""

    def is_covered_by(self, clock: Clock) -> bool:
        return clock.get(self.actor, 0) >= self.counter

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and self.expires <= now


class Slot(NamedTuple):
    clock: Clock
    """Every write that this slot has seen since it was last tidied. Those not among `versions` were replaced."""
    versions: tuple[Version, ...]
    """Oldest first."""

    @property
    def live(self) -> list[Version]:
        return [version for version in self.versions if version.value is not None]

    @property
    def values(self) -> list[bytes]:
        return [version.value for version in self.versions if version.value is not None]

    @property
    def depth(self) -> int:
        return depth_of(self.versions)

    @property
    def size(self) -> int:
        """Roughly its bytes, for filling pages."""
        size = 32 * len(self.clock)
        for version in self.versions:
            size += 64 + len(version.value or b"")
        return size

    @staticmethod
    def decoded(raw: Any) -> Slot:
        return slot_from_wire(raw)


EMPTY = Slot({}, ())

Place = tuple[str, bytes]
"""A key, and the id of one of its slots."""


class Record(NamedTuple):
    """A slot with its key and its id. Between stores it travels as a row (`rows.py`)."""

    key: str
    slot_id: bytes
    slot: Slot

    @staticmethod
    def decoded(raw: Any) -> Record:
        key, slot_id, slot = raw
        if type(key) is not str or type(slot_id) is not bytes or not slot_id:
            raise Malformed("not a record")
        return _new(Record, (key, slot_id, slot_from_wire(slot)))


PackedRecord = tuple[str, bytes, bytes]
"""A key, a slot's id, and the slot as a store keeps it: what a backup holds of a row."""


def depth_of(versions: Iterable[Sequence[Any]]) -> int:
    """Of the deepest. They may be as they were unpacked."""
    depth = 0
    for version in versions:  # max() takes three times as long, on every replica for every write
        if version[4] > depth:
            depth = version[4]
    return depth


def age_order(version: Version) -> tuple[float, str, int]:
    return version.time, version.actor, version.counter


def merge(ours: Slot, theirs: Slot) -> Slot:
    """Keep each version unless the other side saw it and replaced it. Returns `ours` itself if nothing is new."""
    if ours is EMPTY:
        return theirs if theirs.clock else ours
    # A clock that covers the other's does not settle it: the lesser side may know of a delete that was since tidied.
    kept = [v for v in ours.versions if theirs.clock.get(v[0], 0) < v[1] or v in theirs.versions]
    new = [v for v in theirs.versions if ours.clock.get(v[0], 0) < v[1]]
    if not kept and len(new) == len(theirs.versions) and covers(theirs.clock, ours.clock):
        return theirs
    if len(kept) == len(ours.versions) and covers(ours.clock, theirs.clock):
        return ours
    # Only made-up contexts can have each side replace the other. A slot can't be without a version, so the latest
    # stays.
    versions = kept + new or sorted(ours.versions + theirs.versions, key=age_order)[-1:]
    return Slot(join(ours.clock, theirs.clock), tuple(sorted(versions, key=age_order)))


def as_of(slot: Slot, now: float) -> Slot:
    """With tombstones in place of the values that have expired."""
    for version in slot.versions:
        if version.has_expired(now):
            masked = [v._replace(value=None, expires=None) if v.has_expired(now) else v for v in slot.versions]
            return Slot(slot.clock, tuple(masked))
    return slot


def survivors(slot: Slot, seen: Clock) -> list[Version]:
    """The live versions that a write with this context leaves as its siblings."""
    return [version for version in slot.versions if version.value is not None and not version.is_covered_by(seen)]


def written(slot: Slot, version: Version, seen: Clock | None = None, siblings: Iterable[Version] = ()) -> Slot:
    """The slot once `version` has replaced everything in it, and in `seen`, but `siblings`."""
    clock = with_dot(join(slot.clock, seen) if seen else slot.clock, version.actor, version.counter)
    return _new(Slot, (clock, tuple(sorted([*siblings, version], key=age_order)) if siblings else (version,)))


def as_stored(slot: Slot) -> object:
    """Its shortest form, which `slot_from_wire` reads too."""
    clock, versions = slot
    if len(versions) == 1 and versions[0].expires is None:
        return clock, (versions[0][:_WITHOUT_EXPIRY],)
    return clock, [version[:_WITHOUT_EXPIRY] if version.expires is None else version for version in versions]


_new = tuple.__new__
_WITHOUT_EXPIRY = 6


def unpacked(body: bytes) -> Slot:
    """For one that was packed `as_stored`, and whose checksum shows that it has not changed since."""
    clock, stored = unpack(body)
    versions: tuple[Version, ...] = ()
    for fields in stored:
        versions += (_new(Version, (*fields, None) if len(fields) == _WITHOUT_EXPIRY else fields),)
    return _new(Slot, (clock, versions))


def sole_values(bodies: Sequence[bytes]) -> list[bytes | None]:
    """Of many such. None for each that has siblings, expires or is a tombstone."""
    return [
        stored[0][-1] if len(stored) == 1 and len(stored[0]) == _WITHOUT_EXPIRY else None
        for _, stored in unpack(packed_list(bodies))
    ]


def slot_from_wire(fields: Any) -> Slot:
    """Raises ValueError or TypeError if it is not a slot."""
    clock, packed_versions = fields
    checked_clock(clock)
    versions = []
    for packed in packed_versions:
        if len(packed) == _WITHOUT_EXPIRY:
            packed = (*packed, None)
        actor, counter, time, writer, depth, value, expires = packed
        if not (
            type(counter) is type(depth) is int
            and 0 < counter <= clock.get(actor, 0)
            and type(time) is float
            and type(writer) is str
            and (type(value) is bytes or value is None)
            and (expires is None or type(expires) is float)
        ):
            raise Malformed("not a version")
        versions.append(_new(Version, packed))
    if not versions:
        raise Malformed("a slot without versions")
    return _new(Slot, (clock, tuple(versions)))
