"""Reading a store: the tables, with the unindexed rows over them, and a cache of the slots that were unpacked."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter

from swarmctl.model.slots import kinds, traits
from swarmctl.model.slots.clock import Clock, join
from swarmctl.model.slots.rows import Replaced, Row
from swarmctl.model.slots.slot import EMPTY, Place, Slot
from swarmctl.replica.storage.indexing import logs_among
from swarmctl.replica.storage.slot_queries import Indexed, SlotQueries
from swarmctl.replica.storage.tables import Tables
from swarmctl.replica.storage.unindexed import BYTES_PER_SLOT, Unindexed

_COUNTER_RANGES = {tag: kinds.after_tag(tag) for tag in kinds.TAGS["counter"]}
_MOST_IDS, _MOST_LONE = 128, 1024

_first = itemgetter(0)


class CachedKey:
    __slots__ = ("ids", "indexed", "slots", "tags")

    def __init__(self) -> None:
        self.slots: dict[bytes, Slot] = {}
        """EMPTY where it is known that there is none."""
        self.indexed: dict[bytes, Indexed] = {}
        """For those of them that are as the tables have them."""
        self.tags: set[bytes] | None = None
        self.ids: dict[bytes, list[bytes]] | None = None
        """By tag, all of a counter's slots: each read of one goes over them."""


class StoreView:
    """The reads of `protocol.runtime.storage.Storage` that write nothing."""

    def __init__(self, tables: Tables) -> None:
        self._checkpoint = tables.state
        self._queries = SlotQueries(tables)
        self._unindexed = Unindexed()
        self._cache: dict[str, CachedKey] = {}
        self._cached_bytes = 0
        self._lone: dict[str, bytes] = {}
        """A cache too: the small lone registers that were lately read together, still packed."""

    def get(self, key: str, slot_id: bytes) -> Slot:
        held = self._cache.get(key) or self._hold(key)
        slot = held.slots.get(slot_id)
        if slot is None:
            if (changed := self._unindexed.by_key.get(key)) and slot_id in changed:
                slot = changed[slot_id].slot
                self._cached_bytes += slot.size
            elif (held.tags is None or slot_id[:1] in held.tags) and (found := self._queries.get(key, slot_id)):
                slot, held.indexed[slot_id] = found
                self._cached_bytes += slot.size
            else:
                slot = EMPTY
            held.slots[slot_id] = slot
            self._cached_bytes += BYTES_PER_SLOT
        return slot

    def prefetch(self, keys: Iterable[str]) -> None:
        cache, changed = self._cache, self._unindexed.by_key
        if len(unknown := [key for key in keys if key not in cache and key not in changed]) > 1:
            rest = dict.fromkeys(unknown)
            for key, found in self._queries.held_with_registers(unknown):
                rest.pop(key, None)
                if found:
                    self._remember(key, kinds.REGISTER, *found).tags = {kinds.REGISTER}
            for key in rest:
                self._hold(key).tags = set()

    def prefetch_slots(self, places: Iterable[Place]) -> None:
        unknown = self._in_memory(places)[1]
        for found in self._queries.find(unknown) if unknown else ():
            self._remember(*found)
        for key, slot_id in unknown:
            (self._cache.get(key) or self._hold(key)).slots.setdefault(slot_id, EMPTY)
        self._cached_bytes += BYTES_PER_SLOT * len(unknown)

    def tags(self, key: str) -> set[bytes]:
        held = self._cache.get(key) or self._hold(key)
        if held.tags is None:
            held.tags = self._queries.tags(key)
            if changed := self._unindexed.by_key.get(key):
                held.tags.update([slot_id[:1] for slot_id in changed])
        return held.tags

    def scan(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        if _COUNTER_RANGES.get(low) == high and (ids := self._ids(key, low, high)) is not None:
            return iter([(slot_id, self.get(key, slot_id)) for slot_id in ids])
        return self._with_changes(self._queries.scan(key, low, high), key, low, high)

    def packed(self, key: str, low: bytes) -> Iterator[tuple[bytes, bytes]]:
        stored = self._queries.packed(key, low)
        if not (changed := self._unindexed.by_key.get(key)):
            return stored
        newer = sorted([(slot_id, row.body) for slot_id, row in changed.items() if slot_id >= low])
        return heapq.merge((item for item in stored if item[0] not in changed), newer)

    def live(self, key: str, tag: bytes, low: bytes = b"") -> Iterator[tuple[bytes, Slot]]:
        low, high = max(low, tag), kinds.after_tag(tag)
        return self._with_changes(self._queries.scan(key, low, high, only_data=True), key, low, high, only_data=True)

    def entries_before(self, key: str, low: bytes, high: bytes) -> Iterator[tuple[bytes, Slot]]:
        return self._with_changes(self._queries.data_before(key, low, high), key, low, high, reverse=True)

    def keys(self, low: str) -> Iterator[str]:
        return self._keys(low, None)

    def live_keys(self, low: str) -> Iterator[str]:
        return self._keys(low, traits.DATA)

    def leased_keys(self, low: str) -> Iterator[str]:
        return self._keys(low, traits.LEASES)

    def listing(
        self, low: str, high: str, reverse: bool = False, with_values: bool = True
    ) -> Iterator[tuple[str, bytes | None]]:
        stored = self._queries.listing(low, high, reverse, with_values)
        changed = [key for key in self._unindexed.by_key if low <= key < high]
        return _merged_listing(stored, changed, reverse) if changed else stored

    def plain_names(self, low: str, high: str, reverse: bool) -> Iterator[str]:
        if changed := [key for key in self._unindexed.by_key if low <= key < high]:
            low, high = (max(changed) + "\0", high) if reverse else (low, min(changed))
        return self._queries.plain_names(low, high, reverse)

    def small_lone_registers(self, keys: Sequence[str]) -> dict[str, bytes]:
        found, changed = {key: self._lone[key] for key in keys if key in self._lone}, self._unindexed.by_key
        if len(found) < len(keys):
            stored = dict(self._queries.small_lone_bodies([k for k in keys if k not in found and k not in changed]))
            if len(self._lone) + len(stored) > _MOST_LONE:
                self._lone.clear()
            self._lone |= stored
            found |= stored
        return found

    def unknown_among(self, keys: Sequence[str]) -> set[str]:
        return set(keys).difference(self._queries.held(list(keys)), self._unindexed.by_key)

    def lone_register(self, key: str) -> bytes | None:
        return None if key in self._unindexed.by_key else self._queries.lone_register(key)

    def count_history(self) -> int:
        return self._queries.count_history()

    def unindexed_keys(self) -> list[str]:
        """Those with changes that another connection to the file would not find."""
        return list(self._unindexed.by_key)

    def logs(self) -> list[str]:
        return sorted({*self._queries.logs(), *logs_among(self._unindexed.rows())})

    def since(self, actor: str, after: int) -> Iterator[tuple[int, Row]]:
        recent = self._unindexed.since(actor, after)
        if after >= self._checkpoint.tops.get(actor, 0):
            return recent
        if not self._unindexed.by_key:
            return self._queries.since(actor, after)
        return heapq.merge(self._indexed_since(actor, after), recent, key=_first)

    def tops(self) -> Clock:
        return join(self._checkpoint.tops, self._unindexed.tops())

    def digests(self, actor: str) -> dict[int, int]:
        return self._queries.digests(actor)

    def in_range(self, actor: str, number: int) -> list[tuple[int, str, bytes]]:
        return self._queries.in_range(actor, number)

    def _hold(self, key: str) -> CachedKey:
        held = self._cache[key] = CachedKey()
        self._cached_bytes += BYTES_PER_SLOT + len(key)
        return held

    def _remember(self, key: str, slot_id: bytes, slot: Slot, indexed: Indexed) -> CachedKey:
        held = self._cache.get(key) or self._hold(key)
        held.slots[slot_id], held.indexed[slot_id] = slot, indexed
        self._cached_bytes += BYTES_PER_SLOT + slot.size
        return held

    def _in_memory(self, places: Iterable[Place]) -> tuple[dict[Place, Replaced], list[Place]]:
        """What is known to be in these places, and the places that only the tables can tell of."""
        cache, changed, known, unknown = self._cache, self._unindexed.by_key, dict[Place, Replaced](), []
        for place in places:
            key, slot_id = place
            if key in changed and slot_id in changed[key]:
                known[place] = changed[key][slot_id]
            elif key not in cache or (slot := cache[key].slots.get(slot_id)) is None:
                unknown.append(place)
            elif slot is not EMPTY:
                known[place] = slot
        return known, unknown

    def _ids(self, key: str, low: bytes, high: bytes) -> list[bytes] | None:
        """None if there are too many to keep in memory."""
        held = self._cache.get(key) or self._hold(key)
        held.ids = held.ids or {}
        if low not in held.ids:
            found = self._with_changes(self._queries.scan(key, low, high), key, low, high)
            held.ids[low] = [slot_id for slot_id, _ in islice(found, _MOST_IDS + 1)]
        return held.ids[low] if len(held.ids[low]) <= _MOST_IDS else None

    def _with_changes(
        self,
        stored: Iterator[tuple[bytes, Slot]],
        key: str,
        low: bytes,
        high: bytes,
        *,
        reverse: bool = False,
        only_data: bool = False,
    ) -> Iterator[tuple[bytes, Slot]]:
        if not (changed := self._unindexed.by_key.get(key)):
            return stored
        shown = [at for at, row in changed.items() if low <= at < high and (row.shelf == traits.DATA or not only_data)]
        replaced = set(changed)  # as they are now: the caller may write while it reads
        unchanged = (item for item in stored if item[0] not in replaced)
        newer = ((slot_id, self.get(key, slot_id)) for slot_id in sorted(shown, reverse=reverse))
        return heapq.merge(unchanged, newer, key=_first, reverse=reverse)

    def _keys(self, low: str, shelf: int | None) -> Iterator[str]:
        changed = sorted([key for key in self._unindexed.by_key if key >= low])
        return (key for key, _ in groupby(heapq.merge(self._queries.keys(low, shelf), changed)))

    def _indexed_since(self, actor: str, after: int) -> Iterator[tuple[int, Row]]:
        changed = self._unindexed.by_key
        for counter, row in self._queries.since(actor, after):
            if row.key in changed:
                row = changed[row.key].get(row.slot_id, row)
            if row.clock.get(actor) == counter:  # or else it is among the unindexed
                yield counter, row


def _merged_listing(
    stored: Iterator[tuple[str, bytes | None]], changed: list[str], reverse: bool
) -> Iterator[tuple[str, bytes | None]]:
    unindexed, changed = set(changed), sorted(changed, reverse=not reverse)
    for row in stored:
        while changed and (changed[-1] >= row[0] if reverse else changed[-1] <= row[0]):
            yield changed.pop(), None
        if row[0] not in unindexed:
            yield row
    while changed:
        yield changed.pop(), None
