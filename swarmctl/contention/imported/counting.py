"""One pass over the logs: exact counts for every key, and every attempt set aside in a few bytes for a second pass.

Which keys need that pass is known only at the end, and stdin can't be read twice.
"""

import marshal
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, compress, islice, takewhile
from typing import IO, NamedTuple, TypeVar

from swarmctl.contention.findings import BadLine
from swarmctl.contention.imported.columns import Naming, Record
from swarmctl.contention.imported.postgres.entries import read_entries
from swarmctl.contention.imported.postgres.evidence import Evidence
from swarmctl.contention.imported.records import Records, Reject, find_header, read_records
from swarmctl.contention.imported.source import display_name, read_lines
from swarmctl.contention.imported.times import Times
from swarmctl.contention.imported.values import IGNORED, MISSING, UNSTATED, WRITE, Durations, Events, Names, Unreadable
from swarmctl.model.errors import InvalidInput

MAX_NAMED = 100
"""Bad lines past these are only counted."""
BLOCK = 1000
"""Records. Few enough for their columns to stay in the processor's cache."""
SAMPLE = 200
"""Lines, or records, from which a format or a column is recognised."""
TOLERATED = 0.01
"""The share of a file's lines that may be unreadable, as a torn one is, without putting its rates in doubt."""

T = TypeVar("T")
_ONLY = [bytes(code == event for code in range(256)) for event in range(IGNORED)]
"""For bytes.translate: turns a column of events into a mask of one of them."""


class EventBlock(NamedTuple):
    keys: list[int]
    writers: list[int]
    events: bytes
    times: list[float]
    durations: list[float]


@dataclass
class _File:
    name: str
    naming: Naming
    durations: Durations
    rejected: list[tuple[int, str]]
    """Since they were last passed on."""
    good: int = 0
    roles: set[str] = field(default_factory=set)
    fields: set[str] = field(default_factory=set)
    sample: list[Record] = field(default_factory=list)
    problems: Counter[str] = field(default_factory=Counter)
    """By sort, which is the problem less the value that it quotes."""
    examples: dict[str, BadLine] = field(default_factory=dict)


class LogCounter:
    def __init__(self, spill: IO[bytes], naming: Naming, events: Events, times: Times, since: float | None) -> None:
        self._spill, self._naming, self._events, self._times, self._since = spill, naming, events, times, since
        self._sizes: list[int] = []
        self.keys = Names(required=True)
        self.writers = Names(required=False)
        self.counts: list[Counter[int]] = [Counter() for _ in _ONLY]
        """By event, then by the key's number."""
        self.first, self.last = float("inf"), MISSING
        self.time_step = 60.0
        """Seconds: every time so far is a multiple of it. 0 once one has a fraction."""
        self.counted = self.ignored = self.too_old = self.other_messages = self.skipped_lines = 0
        self.lacking: Counter[str] = Counter()
        """How many of the attempts counted have no value, by role."""
        self.bad_lines: list[BadLine] = []
        self.bad_line_count = 0
        self.warnings: list[str] = []
        self.doubts: list[str] = []
        self.postgres: Evidence | None = None

    def read(self, path: str, progress: Callable[[str], None]) -> None:
        name = display_name(path)
        rejected: list[tuple[int, str]] = []

        def on_damage(cause: str) -> None:
            self.doubts.append(f"{name} is cut short or damaged ({cause}). Only what came before is counted.")

        def reject(line: int, problem: str) -> None:
            rejected.append((line, problem))

        lines = read_lines(path, on_damage)
        head = list(islice(lines, SAMPLE))
        from_postgres = self._from_postgres(head, lines, name, reject)
        if from_postgres:
            records, file = from_postgres, _File(name, Naming(), Durations(False), rejected)
        else:
            records, decimal_comma = read_records(chain(head, lines), self._naming, name, reject)
            file = _File(name, self._naming, Durations(decimal_comma), rejected)
        while batch := list(islice(records, BLOCK)):
            file.sample = file.sample or [record for _, record in batch[:SAMPLE]]
            if file.naming.has_paths:
                batch = [(line, flat) for line, record in batch for flat in file.naming.flatten(record)]
            self._count(file, *zip(*batch, strict=True))
            self._name_bad_lines(file)
            progress(f"Reading {name}: {file.good:,} lines")
        self._name_bad_lines(file)
        if file.problems or not from_postgres:
            self._judge(file)

    def _from_postgres(self, head: list[str], lines: Iterator[str], name: str, reject: Reject) -> Records | None:
        # An application's CSV may quote PostgreSQL's errors, but only below its header.
        header = find_header(list(takewhile(lambda line: ":" not in line, head)), self._naming)
        if "key" in (*self._naming.given, *header.roles):
            return None
        skipped_before = self.skipped_lines

        def skip() -> None:
            self.skipped_lines += 1

        if not (entries := read_entries(head, lines, name, reject, skip)):
            self.skipped_lines = skipped_before
            return None
        from swarmctl.contention.imported.postgres.attempts import Sessions  # the SQL parser is slow to load

        self.postgres = self.postgres or Evidence()
        return Sessions(self._times, self.postgres).attempts(entries, reject)

    def _judge(self, file: _File) -> None:
        """Refuse a file that gave nothing, and doubt one that may have hidden collisions."""
        hint = file.naming.suggestion(file.sample, self._events.knows)
        if file.sample:
            file.naming.require(file.roles, sorted(file.fields), file.name, hint)
        if file.problems:
            sort, count = file.problems.most_common(1)[0]
            example, bad = file.examples[sort], file.problems.total()
            others = f" and {count - 1:,} more" if count > 1 else ""
            why = f"Line {example.line}{others}: {example.problem}. {hint}".strip()
            if not file.good:
                raise InvalidInput(f"No line of {file.name} could be read. {why}")
            if bad > max(1, TOLERATED * file.good) or any(each.startswith("the event") for each in file.problems):
                self.doubts.append(f"{bad:,} of the lines of {file.name} could not be read. {why}")
        if not file.good:
            self.warnings.append(f"{file.name} has no records.")
        elif "event" not in file.roles:
            cure = hint or "If it has another name, pass --column event=NAME."
            self.doubts.append(
                f"{file.name} has no event column, so it shows what is busy, not what is contended. {cure}"
            )

    def blocks(self) -> Iterator[EventBlock]:
        self._spill.seek(0)
        for size in self._sizes:
            yield EventBlock(*marshal.loads(self._spill.read(size)))

    def _count(self, file: _File, lines: Sequence[int], records: Sequence[Record]) -> None:
        size, durations = len(lines), file.durations
        file.fields = set().union(*records)
        columns = file.naming.columns(records, file.fields)
        file.roles.update(columns)
        problems: dict[int, str] = {}

        def column(role: str, read: Callable[[object], T], absent: T) -> list[T]:
            if role not in columns and role != "key":
                return [absent] * size
            return _read_column(role, columns.get(role) or [None] * size, read, absent, problems)

        durations.learn(columns.get("duration_ms", ()))
        block = EventBlock(
            column("key", self.keys.__getitem__, 0),
            column("writer", self.writers.__getitem__, 0),
            bytes(column("event", self._events.__getitem__, UNSTATED)),
            column("time", self._times.read, MISSING),
            column("duration_ms", durations.read, MISSING),
        )
        if problems:
            keys, events = (columns.get(role) or [None] * size for role in ("key", "event"))
            # An application logs other things too, which have neither a key nor an event that means anything.
            bad = [at for at in problems if keys[at] is not None or self._events.knows(events[at])]
            self.other_messages += len(problems) - len(bad)
            file.rejected += [(lines[at], problems[at]) for at in bad]
            block = _only(block, [at not in problems for at in range(size)])
        if IGNORED in block.events:
            self.ignored += block.events.count(IGNORED)
            block = _only(block, [event != IGNORED for event in block.events])
        if self._since is not None:
            recent = [time >= self._since or time == MISSING for time in block.times]
            self.too_old += recent.count(False)
            block = _only(block, recent)
        if block.keys:
            self._keep(block)
        file.good += size - len(problems)

    def _keep(self, block: EventBlock) -> None:
        self.counted += len(block.keys)
        self.lacking["event"] += block.events.count(UNSTATED)
        self.lacking["writer"] += block.writers.count(0)
        self.lacking["duration_ms"] += block.durations.count(MISSING)
        first = min(block.times)
        if first == MISSING:
            self.lacking["time"] += block.times.count(MISSING)
            first = min(filter(MISSING.__ne__, block.times), default=self.first)
        self.first, self.last = min(self.first, first), max(self.last, max(block.times))
        while self.time_step and any(time % self.time_step for time in block.times if time != MISSING):
            self.time_step = float(self.time_step > 1)
        block = block._replace(events=block.events.replace(bytes([UNSTATED]), bytes([WRITE])))
        for event, counts in enumerate(self.counts):
            if event in block.events:
                counts.update(compress(block.keys, block.events.translate(_ONLY[event])))
        # Version 2 does not look for repeated objects, which would take longer than writing them.
        self._sizes.append(self._spill.write(marshal.dumps(tuple(block), 2)))

    def _name_bad_lines(self, file: _File) -> None:
        self.bad_line_count += len(file.rejected)
        for line, problem in sorted(file.rejected):
            bad, sort = BadLine(file.name, line, problem), re.sub(r"""['"].*['"]|\d+""", "", problem)
            if len(self.bad_lines) < MAX_NAMED or not file.problems:
                self.bad_lines.append(bad)
            file.problems[sort] += 1
            file.examples.setdefault(sort, bad)
        file.rejected.clear()


def _read_column(
    role: str, cells: list[object], read: Callable[[object], T], filler: T, problems: dict[int, str]
) -> list[T]:
    """What is wrong with a cell is noted in `problems`, under its position."""
    with suppress(Unreadable, TypeError):
        return list(map(read, cells))
    values = []
    for at, cell in enumerate(cells):
        try:
            if isinstance(cell, list | dict):
                cell = "..."
                raise Unreadable("is an array or an object")
            values.append(read(cell))
        except Unreadable as error:
            values.append(filler)
            problems.setdefault(at, f"it has no {role}" if cell in (None, "") else f"the {role} {cell!r:.40} {error}")
    return values


def _only(block: EventBlock, mask: list[bool]) -> EventBlock:
    keys, writers, events, times, durations = block
    return EventBlock(
        list(compress(keys, mask)),
        list(compress(writers, mask)),
        bytes(compress(events, mask)),
        list(compress(times, mask)),
        list(compress(durations, mask)),
    )
