"""A watcher's copy of a log, which it brings up to date by asking only for the new entries."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from swarmctl.api.plan import Plan, ask
from swarmctl.model.encoding.values import decode
from swarmctl.model.keys.read import Read, fold
from swarmctl.model.slots import kinds, retirement
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot, Version, age_order
from swarmctl.protocol.wire.queries import ReadLogTail

WORTH_KEEPING = 32
"""Entries."""


class _SlotsSoFar(Mapping[bytes, Slot]):
    """The slots so far, of a list that only grows. Few reads need them, so they are not copied until one does."""

    def __init__(self, slots: list[tuple[bytes, Slot]]) -> None:
        self._all, self._count = slots, len(slots)

    @cached_property
    def _by_id(self) -> dict[bytes, Slot]:
        return dict(self._all[: self._count])

    def __getitem__(self, slot_id: bytes) -> Slot:
        return self._by_id[slot_id]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._by_id)

    def __len__(self) -> int:
        return self._count


class LogCopy:
    def __init__(self, read: Read) -> None:
        slots = read._slots
        self._slots = list(slots.items())
        self._read = read = fold(read.key, slots)  # the watcher may change the value that it was given
        self._bookkeeping = {i: slot for i, slot in slots.items() if i[:1] not in (kinds.ENTRY, kinds.GENERATION)}
        self._heads: Clock = {}
        self._tails: Clock = {}
        entries = sorted((s.versions[0] for i, s in slots.items() if i[:1] == kinds.ENTRY), key=age_order)
        self._order = list(map(age_order, entries))
        self._base = len(read.value) - len(entries)  # a sharded log starts with the items of its register
        self.fingerprint = read.fingerprint()
        stand_in, retired = retirement.dots_in(slots)
        if stand_in:
            self._heads[stand_in.actor], self._tails[stand_in.actor] = stand_in.counter, 1
        for entry in entries:
            if not entry.is_covered_by(retired):
                self._note(entry)

    @staticmethod
    def is_for(read: Read) -> bool:
        return read.kind == "log" and not read.other_kinds and len(read.value) >= WORTH_KEEPING

    def refreshed(self) -> Plan[Read | None]:
        """None if more has happened than appends. The copy is of no use then."""
        more = True
        while more:
            tail = yield from ask(ReadLogTail(1, self._read.key, dict(self._tails)))
            if tail is None or dict(tail.bookkeeping) != self._bookkeeping:
                return None
            if any(tail.heads.get(actor) != head for actor, head in self._heads.items()):
                return None
            more = tail.more
            for entry in tail.entries:
                self._insert(entry)
        value = list(self._read.value)
        return replace(self._read, value=value, siblings=[value], _slots=_SlotsSoFar(self._slots))

    def _insert(self, entry: Version) -> None:
        place = bisect(self._order, age_order(entry))
        self._order.insert(place, age_order(entry))
        self._read.value.insert(self._base + place, decode(entry.value or b""))
        self._slots.append((kinds.entry_id(*entry[:2]), Slot({entry.actor: entry.counter}, (entry,))))
        self.fingerprint += hash(entry[:2])
        self._note(entry)

    def _note(self, entry: Version) -> None:
        self._heads.setdefault(entry.actor, entry.counter)
        self._tails[entry.actor] = entry.counter
