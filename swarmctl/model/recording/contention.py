"""What a contention log counts, the two questions that it is asked, and its answers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nlargest
from typing import NamedTuple, TypeVar

from swarmctl.model.recording.attempt import Attempt

# A stored tally keeps only its commonest details, so that a map with a million fields costs no more than one with 64.
MAX_SLOTS = 64
MAX_EDITS = 64
MAX_STEPS = 8
MAX_FIELD_NAME = 80

IN_FLIGHT = 0.05
"""Seconds for which a key counts as busy after an attempt: longer than a round with the deciders usually takes."""
_TICK = 20
"""Seconds. A tally notes in which of these a key was written, so that its pauses outlast the merging of buckets."""
_PAUSE = re.compile("0{3,}")
"""A minute or more without an attempt, in ticks."""

_Name = TypeVar("_Name")
_Count = TypeVar("_Count", int, tuple[int, int, int])


class TallyRow(NamedTuple):
    """A `KeyTally` as it is stored and sent. New fields go at the end, with defaults, so that old logs still open."""

    first: float
    last: float
    writes: dict[str, int]
    retries: dict[str, int]
    refused: dict[str, int]
    claims: int
    seconds_lost: float
    chains: dict[str, tuple[int, int, int]]
    shapes: dict[str, int]
    blind_shapes: dict[str, int]
    edits: list[tuple[str, str, int]]
    steps: list[tuple[int | float, int]]
    falls: int
    disturbed: bool
    waits: int = 0
    puts_after_get: int = 0
    overwrites: int = 0
    busy_seconds: float | None = None
    ticks: bytes = b""
    """Empty if it was written in every tick."""
    usage: dict[str, int] | None = None
    witnessed: int = 0
    transaction_writes: int = 0
    transaction_retries: int = 0


@dataclass(slots=True)
class KeyTally:
    """What happened to one key, as one kind, in one stretch of time. Tallies add up across time and replicas."""

    first: float
    last: float
    writes: dict[str, int] = field(default_factory=dict)
    """By writer, as are the retries and the refused claims."""
    retries: dict[str, int] = field(default_factory=dict)
    refused: dict[str, int] = field(default_factory=dict)
    claims: int = 0
    seconds_lost: float = 0.0
    """In line, and on attempts that were refused."""
    chains: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """By slot: its writes, and their least and greatest depth."""
    shapes: dict[str, int] = field(default_factory=dict)
    """Writes that said what they had read, by how they changed it. "several" is for more than one field."""
    blind_shapes: dict[str, int] = field(default_factory=dict)
    edits: dict[tuple[str, str], int] = field(default_factory=dict)
    """By (field, writer)."""
    steps: dict[int | float, int] = field(default_factory=dict)
    """The commonest deltas."""
    falls: int = 0
    """How many deltas were negative."""
    disturbed: bool = False
    """Some writer saw a whole server as suspect or dead."""
    waits: int = 0
    """Attempts that stood in line. Refused claims are counted apart."""
    puts_after_get: int = 0
    overwrites: int = 0
    """How many of those replaced a version that the `get` did not show."""
    busy_seconds: float = 0.0
    """For how long some attempt was under way, taking each to last `IN_FLIGHT`."""
    ticks: int = 0
    """A bit for each tick with an attempt, from that of `first` upward; or 0, which stands for all of them."""
    usage: dict[str, int] = field(default_factory=dict)
    """Writes, by the forms and signs that they carried, and as "floor", "ceiling", "unchanged" and "expires"."""
    witnessed: int = 0
    """Writes that carried a form, and did not make the key."""
    transaction_writes: int = 0
    transaction_retries: int = 0

    @property
    def active_seconds(self) -> float:
        """From the first attempt to the last, without the pauses of a minute or more."""
        return self.last - self.first - _TICK * sum(map(len, _PAUSE.findall(f"{self.ticks:b}")))

    def _ticks_from(self, start: float) -> int:
        first, last = int(self.first // _TICK), int(self.last // _TICK)
        return (self.ticks or (1 << last - first + 1) - 1) << first - int(start // _TICK)

    def count(self, attempt: Attempt) -> None:
        time, _, writer, outcome, _, slot, depth, seconds, shape, blind, fields, delta, *_ = attempt
        self.disturbed |= attempt.disturbed
        self.busy_seconds += min(max(time - self.last, 0.0), IN_FLIGHT) if self.busy_seconds else IN_FLIGHT
        if time > self.last:
            self.last = time
        elif time < self.first:
            self.first = time
        self.seconds_lost += attempt.waited
        self.waits += attempt.waited > 0 and outcome != "refused-claim"
        if outcome == "write":
            self.puts_after_get += attempt.after_get
            self.overwrites += attempt.overwrote
            self.writes[writer] = self.writes.get(writer, 0) + 1
            self.transaction_writes += attempt.in_transaction
            if attempt.usage:
                self._count_usage(attempt)
            if attempt.expires:
                _add(self.usage, {"expires": 1})
            if depth:
                writes, low, high = self.chains.get(slot) or (0, depth, depth)
                self.chains[slot] = (writes + 1, min(low, depth), max(high, depth))
            if shape:
                shapes = self.blind_shapes if blind else self.shapes
                sort = "several" if len(fields) > 1 else shape
                shapes[sort] = shapes.get(sort, 0) + 1
            for name in fields[:MAX_EDITS]:
                edit = (name[:MAX_FIELD_NAME], writer)
                self.edits[edit] = self.edits.get(edit, 0) + 1
            if delta and shape == "delta":
                # The gap between two 64-bit values can need 65 bits, and that between two floats is rounded.
                step = max(-(2**63), min(delta, 2**63 - 1)) if type(delta) is int else float(f"{delta:.6g}")
                self.steps[step] = self.steps.get(step, 0) + 1
                self.falls += delta < 0
        elif outcome == "retry":
            self.retries[writer] = self.retries.get(writer, 0) + 1
            self.transaction_retries += attempt.in_transaction
            self.seconds_lost += seconds
        elif outcome == "claim":
            self.claims += 1
            self.refused.setdefault(writer, 0)  # so that it counts among the key's writers
        else:
            self.refused[writer] = self.refused.get(writer, 0) + 1
            self.seconds_lost += 0.0 if attempt.waited else seconds

    def _count_usage(self, attempt: Attempt) -> None:
        names: list[str] = [*attempt.usage]
        if attempt.shape == "same":
            names.append("unchanged")
        elif attempt.delta and "bounded" in names:
            names.append("floor" if attempt.delta < 0 else "ceiling")
        _add(self.usage, dict.fromkeys(names, 1))
        self.witnessed += attempt.shape != "create"

    def absorb(self, other: KeyTally) -> None:
        start = min(self.first, other.first)
        if other.first <= other.last:  # `combine` starts from a tally of no time at all
            ticks = other._ticks_from(start) | (self._ticks_from(start) if self.first <= self.last else 0)
            self.ticks = ticks if ticks & (ticks + 1) else 0
        self.busy_seconds += other.busy_seconds
        self.first = start
        self.last = max(self.last, other.last)
        self.claims += other.claims
        self.seconds_lost += other.seconds_lost
        self.falls += other.falls
        self.waits += other.waits
        self.puts_after_get += other.puts_after_get
        self.overwrites += other.overwrites
        self.disturbed |= other.disturbed
        self.witnessed += other.witnessed
        self.transaction_writes += other.transaction_writes
        self.transaction_retries += other.transaction_retries
        _add(self.usage, other.usage)
        _add(self.writes, other.writes)
        _add(self.retries, other.retries)
        _add(self.refused, other.refused)
        _add(self.shapes, other.shapes)
        _add(self.blind_shapes, other.blind_shapes)
        _add(self.edits, other.edits)
        _add(self.steps, other.steps)
        for slot, (writes, low, high) in other.chains.items():
            mine = self.chains.get(slot) or (0, low, high)
            self.chains[slot] = (mine[0] + writes, min(mine[1], low), max(mine[2], high))

    def to_row(self) -> TallyRow:
        return TallyRow(
            self.first,
            self.last,
            self.writes,
            self.retries,
            self.refused,
            self.claims,
            self.seconds_lost,
            _commonest(self.chains, MAX_SLOTS),
            self.shapes,
            self.blind_shapes,
            [(*edit, count) for edit, count in _commonest(self.edits, MAX_EDITS).items()],
            list(_commonest(self.steps, MAX_STEPS).items()),
            self.falls,
            self.disturbed,
            self.waits,
            self.puts_after_get,
            self.overwrites,
            self.busy_seconds,
            self.ticks.to_bytes((self.ticks.bit_length() + 7) // 8, "big"),
            self.usage or None,
            self.witnessed,
            self.transaction_writes,
            self.transaction_retries,
        )

    @classmethod
    def from_row(cls, row: TallyRow) -> KeyTally:
        tally = cls(*row)  # type: ignore[arg-type]  # those that differ are set next
        tally.edits = {(name, writer): count for name, writer, count in row.edits}
        tally.steps = dict(row.steps)
        tally.busy_seconds = row.last - row.first if row.busy_seconds is None else row.busy_seconds
        tally.ticks = int.from_bytes(row.ticks, "big")
        tally.usage = row.usage or {}
        return tally


class RankingQuestion(NamedTuple):
    """Which keys weigh most in a period?"""

    since: float
    until: float
    limit: int


class Bucket(NamedTuple):
    """What is known of a whole stretch of time."""

    start: int
    width: int
    first: float
    last: float
    writes: int
    disturbed: bool
    dropped: int
    """Writes to keys that there was no room for."""


class Weight(NamedTuple):
    """The few figures of a key that ranking needs."""

    writes: int
    refusals: int
    """Retries, waits, overwrites and refused claims."""
    chained: int
    """Writes that could conflict."""
    low: int
    high: int
    """The range of their depths; both 0 if they went to several slots."""

    def plus(self, other: Weight) -> Weight:
        low = min(self.low, other.low) if self.chained and other.chained else self.low or other.low
        high = max(self.high, other.high)
        return Weight(
            self.writes + other.writes, self.refusals + other.refusals, self.chained + other.chained, low, high
        )

    @property
    def rough_collisions(self) -> int:
        """Enough to choose which keys to fetch: refusals, and writes beyond the depth gained, which were concurrent."""
        return self.refusals + max(0, self.chained - (self.high - self.low + 1 if self.low else 0))


class Ranking(NamedTuple):
    buckets: list[Bucket]
    keys: dict[str, Weight]
    problem: str | None = None
    """Why figures may be missing, if any were lost since the replica started."""
    cores_used: float = 0.0
    """The replica's CPU time, over the time since it started."""
    cores: int = 0
    """Those that it may run on."""


class TalliesQuestion(NamedTuple):
    """What happened to these keys in each cell between consecutive edges?"""

    keys: list[str]
    edges: list[float]


class CellTally(NamedTuple):
    key: str
    cell: int
    kind: str
    row: TallyRow


class Tallies(NamedTuple):
    cells: list[CellTally]


def add_tally(kinds: dict[str, KeyTally], kind: str, row: TallyRow) -> None:
    if kind in kinds:
        kinds[kind].absorb(KeyTally.from_row(row))
    else:
        kinds[kind] = KeyTally.from_row(row)


def combine(tallies: Iterable[KeyTally]) -> KeyTally:
    """A new tally of them all."""
    total = KeyTally(first=float("inf"), last=float("-inf"))
    for tally in tallies:
        total.absorb(tally)
    return total


def _add(counts: dict[_Name, int], more: dict[_Name, int]) -> None:
    for name, count in more.items():
        counts[name] = counts.get(name, 0) + count


def _commonest(counts: dict[_Name, _Count], limit: int) -> dict[_Name, _Count]:
    if len(counts) <= limit:
        return counts
    return {name: counts[name] for name in nlargest(limit, counts, key=counts.__getitem__)}
