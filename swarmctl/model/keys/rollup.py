"""Rollup arithmetic. Any replica that folds the same entries gets the same bytes."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.values import INTEGERS, decode
from swarmctl.model.slots.slot import Slot, Version
from swarmctl.model.swarm.config import RollupRule

Number = int | float
OVERFLOW = "(other)"
"""Stands for every field in the row that counts the groups past the limit."""
WRITER = "$writer"
"""In `by`: the agent that appended the entry."""
BASE = "(base)"
"""Stands where an actor would, for the items that a list held when it was sharded as a log."""
MOVED = b"~(moved) "
"""With an actor's name, the id of the slot that lists which of its entries an undo moved into the list."""
_LONGEST_GROUP = 1024


@frozen
class Measure:
    sum: Number
    min: Number
    max: Number


@frozen
class SummaryRow:
    rule: str
    window: float
    """When the window starts, in seconds since the epoch."""
    seconds: float
    group: dict[str, Any]
    count: int
    measures: dict[str, Measure]
    """A field that was a number in none of the entries is left out."""
    skipped: dict[str, int] = field(default_factory=dict)
    """For each measure that has any: the entries in which it was missing, or no number."""


_Totals = tuple[Number, Number, Number, int]
"""Sum, minimum, maximum, and how many numbers they cover."""
_Row = tuple[int, tuple[_Totals | None, ...]]
_Numbers = tuple[Number | None, ...]
_Fields = tuple[bytes, _Numbers]
"""An entry's group, and the number that it has for each measure."""


def window_number(rule: RollupRule, time: float) -> int:
    return int(time // rule.window)


@dataclass
class Summary:
    """One actor's entries in one window, under one rule."""

    through: int
    """The counter of the last entry that it counts."""
    count: int
    window: float
    seconds: float
    by: tuple[str, ...]
    measure: tuple[str, ...]
    rows: dict[bytes, _Row]

    @classmethod
    def empty(cls, rule: RollupRule, number: int) -> Summary:
        return cls(0, 0, float(number * rule.window), float(rule.window), rule.by, rule.measure, {})

    @classmethod
    def best_in(cls, slot: Slot) -> Summary | None:
        """Of summaries made concurrently, the one that covers more."""
        found = [(unpack(value), value) for value in slot.values]
        if not found:
            return None
        summary = cls(*max(found, key=lambda pair: (pair[0][:2], pair[1]))[0])
        # Store format 1 did not count the numbers. Where it had any, it is taken to have had all.
        summary.rows = {
            group: (count, tuple(each and (*each, count)[:4] for each in totals))
            for group, (count, totals) in summary.rows.items()
        }
        return summary

    def add(self, entries: Sequence[Version]) -> None:
        """The result does not depend on how many come at once."""
        if entries:
            self._count([_fields_of(entry, self.by, self.measure) for entry in entries])
            self.through = entries[-1].counter

    def may_have_counted(self, entry: Version) -> bool:
        """False if it has no row for the entry's group, or one of the entry's numbers is outside that row's range."""
        group, numbers = _fields_of(entry, self.by, self.measure)
        row = self.rows.get(group) or self.rows.get(pack([OVERFLOW] * len(self.by)))
        return row is not None and all(
            n is None or (totals and totals[1] <= n <= totals[2]) for n, totals in zip(numbers, row[1], strict=True)
        )

    def _count(self, entries: Sequence[_Fields]) -> None:
        rows, empty, by_group = self.rows, (0, (None,) * len(self.measure)), defaultdict[bytes, list[_Numbers]](list)
        for group, numbers in entries:
            if group not in rows:
                group = group if len(rows) < limits.ROLLUP_GROUPS else pack([OVERFLOW] * len(self.by))
                rows.setdefault(group, empty)
            by_group[group].append(numbers)
        for group, some in by_group.items():
            count, totals = rows[group]
            rows[group] = count + len(some), tuple(map(_with_numbers, totals, zip(*some, strict=True)))
        self.count += len(entries)

    def packed(self) -> bytes:
        rows = dict(sorted(self.rows.items()))
        return pack((self.through, self.count, self.window, self.seconds, self.by, self.measure, rows))


class _BaseItem(NamedTuple):
    copies: int
    window: int
    group: bytes
    numbers: _Numbers


@dataclass
class BaseSummary:
    """Items of a log's base, under one rule.

    They have no dots, and a late write to the list repeats the earlier ones. So they are kept apart by fingerprint,
    and added up only when read: summaries made from different versions of the list then merge by union.
    """

    seconds: float
    by: tuple[str, ...]
    measure: tuple[str, ...]
    items: dict[bytes, _BaseItem]

    @classmethod
    def empty(cls, rule: RollupRule) -> BaseSummary:
        return cls(float(rule.window), rule.by, rule.measure, {})

    @classmethod
    def union_in(cls, slot: Slot) -> BaseSummary | None:
        union = None
        for value in sorted(slot.values):
            seconds, by, measure, items = unpack(value)
            union = union or cls(seconds, by, measure, {})
            for fingerprint, item in items.items():
                union._merge(fingerprint, _BaseItem(*item))
        return union

    def include(self, fingerprint: bytes, item: Version, copies: int) -> int:
        """Count this many copies of the item in all. Returns how many of them are new."""
        new = copies - (self.items[fingerprint].copies if fingerprint in self.items else 0)
        if new > 0:
            window = int(item.time // self.seconds)
            self._merge(fingerprint, _BaseItem(copies, window, *_fields_of(item, self.by, self.measure)))
        return max(new, 0)

    def _merge(self, fingerprint: bytes, item: _BaseItem) -> None:
        known = self.items.get(fingerprint, item)
        first = min(known, item, key=lambda each: (each.window, each.group))
        self.items[fingerprint] = first._replace(copies=max(known.copies, item.copies))

    def packed(self) -> bytes:
        return pack((self.seconds, self.by, self.measure, dict(sorted(self.items.items()))))

    def by_window(self) -> Iterator[Summary]:
        by_window: defaultdict[int, list[_Fields]] = defaultdict(list)
        for _, (copies, window, group, numbers) in sorted(self.items.items()):
            by_window[window] += [(group, numbers)] * copies
        for window, entries in by_window.items():
            summary = Summary(0, 0, window * self.seconds, self.seconds, self.by, self.measure, {})
            summary._count(entries)
            yield summary


def summary_rows(slots: Iterable[tuple[bytes, Slot]]) -> list[SummaryRow]:
    """Add up the actors' summaries, by rule, window and group."""
    rows: dict[tuple[str, float, bytes], _Row] = {}
    shapes: dict[str, Summary] = {}
    for rule, summary in summaries_in(slots):
        shapes[rule] = summary
        for group, row in summary.rows.items():
            place = (rule, summary.window, group)
            rows[place] = _added(rows.get(place), row)
    result = [
        SummaryRow(
            rule,
            window,
            shapes[rule].seconds,
            dict(zip(shapes[rule].by, decode(group), strict=True)),
            count,
            {name: Measure(*each[:3]) for name, each in zip(shapes[rule].measure, totals, strict=True) if each},
            {
                name: skipped
                for name, each in zip(shapes[rule].measure, totals, strict=True)
                if (skipped := count - (each[3] if each else 0))
            },
        )
        for (rule, window, group), (count, totals) in rows.items()
    ]
    return sorted(result, key=lambda row: (row.rule, row.window, repr(row.group)))


def summaries_in(slots: Iterable[tuple[bytes, Slot]]) -> Iterator[tuple[str, Summary]]:
    for slot_id, slot in sorted(slots, key=lambda pair: pair[0]):
        if slot_id.startswith(MOVED):
            continue
        rule, actor, *_ = slot_id[1:].decode().split(" ")
        if actor != BASE:
            if summary := Summary.best_in(slot):
                yield rule, summary
        elif base := BaseSummary.union_in(slot):
            yield from ((rule, summary) for summary in base.by_window())


def _fields_of(entry: Version, by: tuple[str, ...], measure: tuple[str, ...]) -> _Fields:
    value = decode(entry.value or b"\xc0")
    group = pack([entry.writer if name == WRITER else _at(value, name) for name in by])
    numbers = tuple([n if type(n := _at(value, name)) in (int, float) else None for name in measure])
    return group if len(group) <= _LONGEST_GROUP else pack([OVERFLOW] * len(by)), numbers


def _at(value: Any, path: str) -> Any:
    """The field of that very name, or else the one that its dots lead to. None if there is neither."""
    if type(value) is dict and path in value:
        return value[path]
    first, dot, rest = path.partition(".")
    if type(value) is list and first.isascii() and first.isdigit() and int(first) < len(value):
        return _at(value[int(first)], rest) if dot else value[int(first)]
    return _at(value[first], rest) if dot and type(value) is dict and first in value else None


def _with_numbers(totals: _Totals | None, column: _Numbers) -> _Totals | None:
    if not (numbers := [n for n in column if n is not None]):
        return totals
    if totals is None:
        return reduce(_plus, numbers), min(numbers), max(numbers), len(numbers)
    total, least, most, count = totals
    return reduce(_plus, numbers, total), min(least, *numbers), max(most, *numbers), count + len(numbers)


def _added(row: _Row | None, other: _Row) -> _Row:
    if row is None:
        return other
    totals = [
        (_plus(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), a[3] + b[3]) if a and b else a or b
        for a, b in zip(row[1], other[1], strict=True)
    ]
    return row[0] + other[0], tuple(totals)


def _plus(a: Number, b: Number) -> Number:
    # Never sum(): it rounds differently from Python 3.12 on, and servers may run different versions.
    total = a + b
    if type(total) is int and total in INTEGERS:
        return total
    return max(-sys.float_info.max, min(float(total), sys.float_info.max))
