"""The tallies of one stretch of time, cut down to a fixed number of bytes.

A bucket that is too full keeps the keys that weigh most in it and those that have long been hot. Conflicts are counted
as writes less the depth gained, and dropping a key only lowers its writes. So it can hide conflicts, but invents none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest

import msgpack

from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.recording.contention import KeyTally, TallyRow, add_tally

HEAT_KEYS = 2000
HEAT_HALF_LIFE = 3600.0
_ENTRY_OVERHEAD, _SMALLEST_ENTRY = 16, 64

Entry = tuple[int, int, int, int, int, bytes]
"""As it is stored: a key's `Weight`, and then its tallies, still packed."""
Entries = dict[str, Entry]


class Heat:
    """Which keys have been written most of late, so that a hot key is kept in its quiet moments too."""

    def __init__(self) -> None:
        self.of: dict[str, float] = {}
        self._cooled = 0.0

    def warm(self, weights: Mapping[str, int], now: float) -> None:
        heat = self.of
        heaviest = sorted(weights, key=weights.__getitem__)[-2 * HEAT_KEYS - 1 :]  # no other new key could stay
        for key in dict.fromkeys([*heaviest, *filter(weights.__contains__, heat)]):
            heat[key] = heat.get(key, 0.0) + weights[key]
        if len(heat) > 2 * HEAT_KEYS:
            left = 0.5 ** (max(0.0, now - self._cooled) / HEAT_HALF_LIFE) if self._cooled else 1.0
            self.of = {key: heat[key] * left for key in sorted(heat, key=heat.__getitem__)[-HEAT_KEYS:]}
            self._cooled = now


def tally_attempts(attempts: Sequence[Attempt], heat: Heat, room: int) -> Entries:
    """Of a bulk write's keys few have room, so only those that may are looked at one by one."""
    weights = Counter(chain([each.key for each in attempts], *[each.alike for each in attempts if each.alike]))
    heat.warm(weights, attempts[-1].time)
    ranked = islice(_ranked(weights, heat), 2 * (room // _SMALLEST_ENTRY + 1))
    by_key: dict[str, list[Attempt]] = {key: [] for key in ranked if key is not None}
    for attempt in attempts:
        if attempt.key in by_key:
            by_key[attempt.key].append(attempt)
        for key in filter(by_key.__contains__, attempt.alike) if attempt.alike else ():
            by_key[key].append(attempt._replace(key=key, depth=attempt.alike[key]))

    def entry(key: str) -> Entry:
        kinds: dict[str, KeyTally] = {}
        for attempt in by_key[key]:
            if attempt.kind not in kinds:
                kinds[attempt.kind] = KeyTally(attempt.time, attempt.time)
            kinds[attempt.kind].count(attempt)
        return _pack(kinds)

    return _fill(by_key, entry, room)


def merge_entries(buckets: Sequence[Entries], heat: Heat, room: int) -> Entries:
    weights: Counter[str] = Counter()
    for entries in buckets:
        for key, found in entries.items():
            weights[key] += found[0] + found[1]

    def entry(key: str) -> Entry:
        parts = [entries[key] for entries in buckets if key in entries]
        return parts[0] if len(parts) == 1 else _pack(unpack(part[-1] for part in parts))

    return _fill(_ranked(weights, heat), entry, room)


def unpack(packed: Iterable[bytes]) -> dict[str, KeyTally]:
    """Add up packed tallies of one key, by kind."""
    kinds: dict[str, KeyTally] = {}
    for part in packed:
        for kind, row in msgpack.unpackb(part, use_list=False).items():
            add_tally(kinds, kind, TallyRow(*row))
    return kinds


def _pack(kinds: dict[str, KeyTally]) -> Entry:
    writes = refusals = 0
    chains: list[tuple[int, int, int]] = []
    for tally in kinds.values():
        writes += sum(tally.writes.values())
        refusals += sum(tally.retries.values()) + sum(tally.refused.values()) + tally.waits + tally.overwrites
        chains += tally.chains.values()
    one_chain = len(chains) == 1 and "register" in kinds
    chained, low, high = chains[0] if one_chain else (sum(each[0] for each in chains), 0, 0)
    packed = msgpack.packb({kind: tally.to_row() for kind, tally in kinds.items()})
    return writes, refusals, chained, low, high, packed


def _ranked(weights: Mapping[str, int], heat: Heat) -> Iterator[str | None]:
    """The heaviest and the hottest take turns, so that neither a burst nor a steady trickle is crowded out."""
    heaviest = sorted(weights, key=weights.__getitem__, reverse=True)
    hottest = sorted(filter(heat.of.__contains__, heaviest), key=heat.of.__getitem__, reverse=True)
    return chain.from_iterable(zip_longest(heaviest, hottest))


def _fill(ranked: Iterable[str | None], entry: Callable[[str], Entry], room: int) -> Entries:
    kept: Entries = {}
    for key in ranked:
        if key is not None and key not in kept:
            kept[key] = made = entry(key)
            room -= len(key.encode()) + len(made[-1]) + _ENTRY_OVERHEAD
            if room <= 0:
                break
    return kept
