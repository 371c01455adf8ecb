"""Reading a key: its slots go in, and one value comes out, the same on every replica."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import field
from functools import cached_property
from typing import Any, TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.packing import unpack
from swarmctl.model.encoding.values import decode, encode
from swarmctl.model.errors import NotShardable
from swarmctl.model.keys import sharding
from swarmctl.model.keys.context import Context, context_of, summed_up, to_token
from swarmctl.model.keys.sharding import ABSENT, Basis, base_of, basis_of, fits, small_basis_of
from swarmctl.model.slots import kinds, retirement
from swarmctl.model.slots.bookkeeping import deleted_tally, floor_in, marker_in, shard_gain, shard_tally
from swarmctl.model.slots.cleared import without_cleared
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.leases import grants_in
from swarmctl.model.slots.slot import EMPTY, Slot, Version, age_order, unpacked


@frozen
class Sibling:
    """One version in one of a key's slots."""

    value: Any
    writer: str
    time: float
    actor: str
    counter: int
    deleted: bool
    field: str | None
    """A map's field, or a per-agent row's agent."""
    expires: float | None = None


@frozen
class LeaseState:
    """The last claim of a key. Whether it has run out is for the deciders to say. A released one is soon forgotten."""

    holder: str
    token: int
    ttl: float
    time: float
    released: bool


@frozen
class KeyInfo:
    key: str
    kind: str


@frozen
class Read:
    key: str
    exists: bool
    kind: str | None
    value: Any
    siblings: list[Any]
    """A register's concurrent values, oldest first. Any other kind has just its value."""
    rows: dict[str, Any] = field(repr=False)
    """A per-agent key's values, by agent."""
    other_kinds: dict[str, Any] = field(repr=False)
    """The values of the other kinds that replicas made this key as."""
    sharded: str | None = field(repr=False)
    lease: LeaseState | None = field(repr=False)
    _slots: Mapping[bytes, Slot] = field(repr=False)
    _folded: str | None = field(repr=False)
    _progress: Clock = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.exists

    def again(self) -> Read:
        """With values of its own, since the caller may have changed this one's in place."""
        return fold(self.key, self._slots, self._progress)

    @cached_property
    def context(self) -> str:
        """Give it to a write, which then replaces only what this read saw."""
        return self.again().context_as_read()

    def context_as_read(self) -> str:
        """Only while nobody has changed its value in place."""
        is_in_full = self._folded == "map" or not self.exists  # a `put` to a sharded map writes the fields that differ
        return to_token(self.key, self.seen_in_short(), self.basis() if is_in_full else small_basis_of(self.value))

    @property
    def expires(self) -> float | None:
        """The swarm time at which the key will be gone, if all of its values have a `ttl`."""
        times = [v.expires for slot_id, slot in self._slots.items() if slot_id[:1] in kinds.DATA for v in slot.live]
        return None if None in times else max(filter(None, times), default=None)

    def context_of_kinds(self, names: Collection[str]) -> str:
        """For a delete that takes away only these of the key's kinds."""
        folded = [self._folded] if self._folded and "register" in names else []
        tags = {tag for kind in (*names, *folded) for tag in kinds.TAGS[kind]}
        seen = context_of({slot_id: slot for slot_id, slot in self._slots.items() if slot_id[:1] in tags})
        return to_token(self.key, seen, ABSENT)

    @cached_property
    def versions(self) -> list[Sibling]:
        """Who wrote what, and when, in each slot that holds the user's data."""
        return [
            Sibling(
                shard_tally(slot).total if slot_id[:1] == kinds.SHARD else decode(version.value or _NONE),
                retirement.WRITER if retirement.is_generation(version.actor) else version.writer,
                version.time,
                version.actor,
                version.counter,
                deleted=not version.value,
                field=kinds.name_of(slot_id) if slot_id[:1] in (kinds.FIELD, kinds.ROW) else None,
                expires=version.expires,
            )
            for slot_id, slot in sorted(self._slots.items())
            if slot_id[:1] in kinds.DATA
            for version in slot.versions
        ]

    def siblings_by_field(self, name: str) -> list[Any]:
        """A map as it would be with each of the concurrent values of one field, oldest first."""
        values = self._slots.get(kinds.named(kinds.FIELD, name), EMPTY).values if self.kind == "map" else []
        if len(values := list(filter(None, values))) < 2:
            return []
        return [fold(self.key, self._slots).value | {name: decode(value)} for value in values]

    def register_clock(self) -> Clock:
        slots = self._slots
        return slots.clock if type(slots) is _PackedRegister else slots.get(kinds.REGISTER, EMPTY).clock

    def seen(self) -> Context:
        return context_of(self._slots, self._folded)

    def seen_in_short(self) -> Context:
        """With many members summed up, so that it is small whatever the key's size."""
        return summed_up(self.seen(), self._progress, self._slots) if self._progress else self.seen()

    def seen_of_fields(self, names: Collection[str]) -> Context:
        """Only these, and the register that they may be on top of."""
        wanted = [kinds.REGISTER, *(kinds.named(kinds.FIELD, name) for name in names)]
        return context_of({at: self._slots[at] for at in wanted if at in self._slots}, self.sharded)

    def fingerprint(self) -> int:
        """Differs, within one process, between two reads of a key if a write to its data came in between."""
        return sum(hash(v[:2]) for slot_id, slot in self._slots.items() if slot_id != kinds.LEASE for v in slot.live)

    def basis(self) -> Basis:
        return basis_of(self.value) if self.exists else ABSENT


Parts = dict[str, list[Any]]
"""By kind, what a key holds of it, in order: versions, gains, elements, or names with their versions."""
_ByTag = Mapping[bytes, dict[bytes, Slot]]
R = TypeVar("R", bound=Read)
_REMOVED = object()
_NONE = encode(None)
_VALUE = Version._fields.index("value")
_NO_PROGRESS: Clock = {}


class _PackedRegister(Mapping[bytes, Slot]):
    """A key's only slot. Few who read many keys ask for more than their values, so it is unpacked when they do."""

    __slots__ = ("clock", "packed")
    clock: Clock
    packed: bytes

    def __getitem__(self, slot_id: bytes) -> Slot:
        if slot_id != kinds.REGISTER:
            raise KeyError(slot_id)
        return unpacked(self.packed)

    def __iter__(self) -> Iterator[bytes]:
        return iter((kinds.REGISTER,))

    def __len__(self) -> int:
        return 1


def fold(key: str, slots: Mapping[bytes, Slot], progress: Clock | None = None, members: Parts | None = None) -> Read:
    """With the `progress` of the store that they came from, a large key's context is small.

    `members` are parts that were folded beforehand, a page at a time. They stand in place of those slots.
    """
    if len(slots) == 1 and (values := list(map(decode, slots.get(kinds.REGISTER, EMPTY).values))):  # most keys
        return Read(key, True, "register", values[-1], values, {}, {}, None, None, slots, None, {})
    parts = parts_of(slots := without_cleared(slots)) | (members or {})
    marker = marker_in(slots.get(kinds.MARKER, EMPTY))
    lease = _lease(slots.get(kinds.LEASE, EMPTY))
    kind: str | None = None
    siblings: list[Any] = []
    rows: dict[str, Any] = {}

    if marker and ("register" in parts or marker.kind in parts):
        base, added = parts.pop("register", []), parts.pop(marker.kind, [])
        if marker.active:
            kind, siblings = marker.kind, [_value(marker.kind, added, base)]
            rows = _rows([*((version.writer, version) for version in base), *added]) if kind == "per-agent" else {}
        else:
            kind, siblings = "register", _with_leftovers(marker.kind, added, base)
        if (marker.active or added) and (misfits := [v for v in base if not fits(marker.kind, v)]):
            parts["register"] = misfits
    elif parts:
        kind = next(name for name in kinds.KINDS if name in parts)
        part = parts.pop(kind)
        siblings = [_decoded(version) for version in part] if kind == "register" else [_value(kind, part, [])]
        rows = _rows(part) if kind == "per-agent" else {}

    return Read(
        key,
        exists=bool(siblings),
        kind=kind or ("lease" if lease else None),
        value=siblings[-1] if siblings else None,
        siblings=siblings,
        rows=rows,
        other_kinds={name: _value(name, part, []) for name, part in parts.items()},
        sharded=marker.kind if marker and marker.active else None,
        lease=lease,
        _slots=slots,
        _folded=marker.kind if marker else None,
        _progress=progress or {},
    )


def fold_packed(key: str, packed: bytes, made_as: type[R]) -> R:
    """As `fold`, for a key that is only a register with a value, from that slot as it is stored."""
    slots = _PackedRegister()
    slots.packed = packed
    slots.clock, versions = unpack(packed)
    values = [decode(versions[0][_VALUE])] if len(versions) == 1 else list(map(decode, unpacked(packed).values))
    return made_as(key, True, "register", values[-1], values, {}, {}, None, None, slots, None, _NO_PROGRESS)


def value_once_sharded(read: Read, kind: str) -> Any:
    """Raises if the key can't be sharded as `kind`."""
    if read.sharded == sharding.check_kind(kind):
        return read.value
    sharding.check_is_register(read.key, read.kind if read.exists else None, read.sharded)
    if any(version.expires is not None for version in read.versions):
        raise NotShardable(f"{read.key!r} expires, and a sharded key can't. Write it again without a `ttl` first.")
    if kind == "per-agent":
        return read.value
    for sibling in read.siblings:
        if not sharding.can_be(kind, sibling):
            raise NotShardable(
                f"{read.key!r} holds a value of type {type(sibling).__name__}, and a {kind} needs "
                f"{' or '.join(each.__name__ for each in sharding.BASE_TYPES[kind])}. "
                "See `swarmctl contention-report`."
            )
    return base_of(kind, read.siblings)


def parts_of(slots: Mapping[bytes, Slot]) -> Parts:
    by_tag: defaultdict[bytes, dict[bytes, Slot]] = defaultdict(dict)
    for slot_id, slot in slots.items():
        by_tag[slot_id[:1]][slot_id] = slot
    return {kind: part for kind, tags in kinds.TAGS.items() if tags[0] in by_tag if (part := _PARTS[kind](by_tag))}


def _register_part(by_tag: _ByTag) -> list[Version]:
    return by_tag[kinds.REGISTER][kinds.REGISTER].live


def _counter_part(by_tag: _ByTag) -> list[int | float]:
    """What each shard has gained since a delete last saw it."""
    gains = []
    for slot_id, slot in by_tag[kinds.SHARD].items():
        deleted = deleted_tally(by_tag[kinds.ZERO].get(kinds.ZERO + slot_id[1:], EMPTY))
        if slot.versions[-1].counter > deleted.counter:
            gains.append(shard_gain(slot, deleted))
    return gains


def _named_part(slots: dict[bytes, Slot]) -> list[tuple[str, Version]]:
    """Each name's latest version. A value beats a concurrent removal."""
    return [
        (kinds.name_of(slot_id), live[0] if len(live) == 1 else max(live, key=lambda v: (bool(v.value), age_order(v))))
        for slot_id, slot in sorted(slots.items())
        if (live := slot.live)
    ]


def _set_part(by_tag: _ByTag) -> list[bytes]:
    return [values[0] for slot in by_tag[kinds.ELEMENT].values() if (values := slot.values)]


def _log_part(by_tag: _ByTag) -> list[Version]:
    hidden = {kinds.name_of(slot_id): floor_in(slot).hidden for slot_id, slot in by_tag[kinds.FLOOR].items()}
    entries = [slot.versions[0] for slot in by_tag[kinds.ENTRY].values()]
    return sorted([entry for entry in entries if not entry.is_covered_by(hidden)], key=age_order)


_PARTS: dict[str, Any] = {
    "register": _register_part,
    "counter": _counter_part,
    "map": lambda by_tag: _named_part(by_tag[kinds.FIELD]),
    "set": _set_part,
    "per-agent": lambda by_tag: _named_part(by_tag[kinds.ROW]),
    "log": _log_part,
}


def _value(kind: str, part: list[Any], base: list[Version]) -> Any:
    """One kind's part of a key, on top of the register that it was sharded from."""
    if kind == "register":
        return _decoded(part[-1])
    if kind == "set":
        return [element for _, element in sorted(map(_element_order, part), key=lambda pair: pair[0])]
    if kind == "per-agent":
        return _decoded(max([*base, *(version for _, version in part)], key=age_order))
    start = base_of(kind, [_decoded(version) for version in base])
    if kind == "counter":
        # fsum rounds once, so neither the order of the shards nor their grouping makes a difference.
        floats = [number for number in (start, *part) if type(number) is float]
        whole = sum(number for number in (start, *part) if type(number) is int)
        return math.fsum([whole, *floats]) if floats else whole
    if kind == "log":
        return start + [_decoded(entry) for entry in part]
    fields = start | {name: decode(version.value) if version.value else _REMOVED for name, version in part}
    return {name: value for name, value in sorted(fields.items()) if value is not _REMOVED}


def _with_leftovers(kind: str, part: list[Any], base: list[Version]) -> list[Any]:
    """A register's siblings after an undo, with the sharded writes that the undo did not see."""
    if not part:
        return [_decoded(version) for version in base]
    if kind == "per-agent":
        return [_decoded(version) for version in sorted([*base, *(row for _, row in part)], key=age_order)]
    return [_value(kind, part, [version]) for version in base if fits(kind, version)] or [_value(kind, part, [])]


def _rows(rows: list[tuple[str, Version]]) -> dict[str, Any]:
    return {agent: _decoded(version) for agent, version in rows}


def _decoded(version: Version) -> Any:
    assert version.value is not None
    return decode(version.value)


def _element_order(encoded: bytes) -> tuple[tuple[int, Any, bytes], Any]:
    """Numbers by size, then strings, then the rest."""
    element = decode(encoded)
    if type(element) in (int, float):
        return (0, element, encoded), element
    return (1, element, encoded) if type(element) is str else (2, 0, encoded), element


def _lease(slot: Slot) -> LeaseState | None:
    if not slot.versions:
        return None
    grant, version = max(zip(grants_in(slot), slot.live, strict=True))
    return LeaseState(grant.holder, grant.token, grant.ttl, version.time, grant.released)
