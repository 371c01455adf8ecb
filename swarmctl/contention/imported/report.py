"""The report on the logs of another store."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from tempfile import SpooledTemporaryFile

from swarmctl.contention.families import find_families
from swarmctl.contention.findings import (
    ENOUGH,
    BusyKey,
    ContendedKey,
    ContentionReport,
    Figures,
    Period,
    columns_for,
    period_warnings,
    trend_of,
)
from swarmctl.contention.imported.columns import Naming
from swarmctl.contention.imported.counting import TOLERATED, LogCounter
from swarmctl.contention.imported.history import KeyHistory, gather
from swarmctl.contention.imported.postgres.evidence import SERIALIZABLE
from swarmctl.contention.imported.prediction import advise
from swarmctl.contention.imported.replay import Replay
from swarmctl.contention.imported.source import display_name
from swarmctl.contention.imported.times import Times
from swarmctl.contention.imported.values import WRITE, Events

SPILL_IN_MEMORY = 8 * 1024 * 1024
FAMILY_KEYS = 20_000
"""Families are looked for among this many of the most contended keys."""
DEADLOCKED = 0.1
"""The share of a key's collisions from which deadlocks are the thing to cure."""
SPREAD = 0.1
"""No key stands out if none has more than this share of all collisions."""

_WITHOUT = {
    "event": "Each counts as a write, so for them this shows what is busy, not what is contended.",
    "time": "They have no place in the period, the trend or a replay, and --since keeps them all.",
    "writer": "They can't show who collides with whom, nor be replayed.",
    "duration_ms": "They can't show time lost, nor be replayed.",
}


def report_on_files(
    paths: Sequence[str],
    *,
    top: int = 10,
    since: float | None = None,
    columns: Sequence[str] = (),
    events: Sequence[str] = (),
    time_format: str | None = None,
    timezone: str | None = None,
    with_rivals: bool = False,
    progress: Callable[[str], None] = lambda text: None,
) -> ContentionReport:
    """`columns` and `events` are as typed on the command line: "key=row_id", "ok=write"."""
    with SpooledTemporaryFile(SPILL_IN_MEMORY) as spill, _no_cycle_collection():
        counter = LogCounter(spill, Naming(columns), Events(events), Times(time_format, timezone), since)
        for path in paths:
            counter.read(path, progress)
        progress("Replaying")
        return _report(counter, ", ".join(map(display_name, paths)), top, with_rivals)


def _report(counter: LogCounter, source: str, top: int, with_rivals: bool) -> ContentionReport:
    writes, retries, conflicts, busy, waits, deadlocks = counter.counts
    names = counter.keys.names
    collisions = retries + conflicts + busy + waits + deadlocks
    contended = [key for key, _ in collisions.most_common(top)]
    busiest = writes.most_common(top)
    period = Period(counter.first, counter.last) if counter.first <= counter.last else None
    columns = columns_for(period, counter.time_step) if period else None
    histories = gather(counter, contended, [key for key, _ in busiest], columns)
    judged = (key for key, count in collisions.items() if count >= ENOUGH and _is_rated(counter, key))
    rates = {names[key]: collisions[key] / (writes[key] or 1) for key in judged}
    if counter.postgres and SERIALIZABLE in rates:
        rates[SERIALIZABLE] /= writes.total()  # it stands for the writes to every row
    worst = max(rates, key=rates.__getitem__, default=None)
    figures = {
        names[key]: Figures(writes[key], conflicts[key], retries[key], waits=waits[key])
        for key, _ in collisions.most_common(FAMILY_KEYS)
    }
    return ContentionReport(
        source=source,
        period=period,
        writes=writes.total(),
        contended=[_finding(counter, key, histories[key]) for key in contended],
        contended_count=len(collisions),
        busiest=[BusyKey(names[key], count, _writers(histories[key]), key in collisions) for key, count in busiest],
        families=find_families(figures)[:top],
        worst_key=worst,
        worst_collisions_per_write=rates[worst] if worst else 0.0,
        warnings=[*period_warnings(period), *_spread(collisions), *_warnings(counter)],
        doubts=list(_doubts(counter)),
        rivals=_rivals(counter, [histories[key] for key in contended]) if with_rivals else {},
        bad_lines=counter.bad_lines,
        bad_line_count=counter.bad_line_count,
        skipped_lines=counter.skipped_lines,
        columns=columns,
    )


def _is_rated(counter: LogCounter, key: int) -> bool:
    """Whether its successful writes were logged too."""
    if counter.postgres and counter.postgres.names(counter.keys.names[key]):
        return counter.postgres.is_complete and bool(counter.counts[WRITE])
    return bool(counter.counts[WRITE])


def _finding(counter: LogCounter, key: int, history: KeyHistory) -> ContendedKey:
    writes, retries, conflicts, busy, waits, deadlocks = (counts[key] for counts in counter.counts)
    collisions = retries + conflicts + busy + waits + deadlocks
    found = ContendedKey(
        key=counter.keys.names[key],
        writes=writes,
        writers=_writers(history),
        conflicts=conflicts,
        retries=retries,
        waits=waits,
        busy=busy,
        deadlocks=deadlocks,
        collisions_per_write=collisions / writes if writes and _is_rated(counter, key) else None,
        lost_seconds=round(history.lost_ms / 1000, 6) if history.lost_ms else None,
        trend=trend_of(history.collisions) if counter.first < counter.last else "unknown",
        history=tuple(history.collisions) if any(history.collisions) else (),
    )
    if deadlocks >= DEADLOCKED * collisions:
        return replace(found, advice="lock-order", status="fixable", reason=_lock_order(counter, found))
    if deadlocks:
        found = replace(found, caveats=(_lock_order(counter, found),))
    if not counter.postgres or not counter.postgres.names(found.key):
        return advise(found, history, counter.writers.names)
    if objected := counter.postgres.objection(found.key):
        return replace(found, advice=objected.advice, status=objected.status, reason=objected.reason)
    found = advise(found, history, counter.writers.names)
    return replace(found, sql=found.sql and {"postgresql": found.sql["postgresql"]})


def _lock_order(counter: LogCounter, found: ContendedKey) -> str:
    rivals = counter.postgres.deadlocked_with[found.key].most_common(3) if counter.postgres else []
    others = f", with transactions that were after {', '.join(name for name, _ in rivals)}" if rivals else ""
    return (
        f"Deadlocks here: {found.deadlocks:,}{others}. They take the same locks in different orders, and shards would "
        "not end that. Have every transaction lock its rows in one order, such as by key."
    )


def _spread(collisions: Counter[int]) -> Iterator[str]:
    total = collisions.total()
    if total >= 2 * ENOUGH and max(collisions.values()) <= SPREAD * total:
        yield (
            f"No key stands out: {total:,} collisions are spread over {len(collisions):,} keys. Sharding a few would "
            "change little. Shorten the transactions, touch fewer rows in each, and retry after a random pause."
        )


def _doubts(counter: LogCounter) -> Iterator[str]:
    yield from counter.doubts
    if counter.postgres:
        yield from counter.postgres.doubts()
    if not counter.counted and not counter.postgres:
        yield "The log holds no attempt to write."
    elif not counter.counts[WRITE] and (not counter.postgres or counter.postgres.is_complete):
        yield "The log holds no successful write, so there is no rate per write."
    elif counter.lacking["event"] > TOLERATED * counter.counted and not counter.doubts:
        yield f"The event column is empty on {counter.lacking['event']:,} of the lines, which may have been failures."


def _writers(history: KeyHistory) -> int | None:
    return len(history.attempts.keys() - {0}) or None


def _rivals(counter: LogCounter, histories: Sequence[KeyHistory]) -> dict[tuple[str, str], float]:
    names = counter.writers.names
    rivals: dict[tuple[str, str], float] = {}
    for history in histories:
        blamed: Counter[tuple[int, int]] = Replay(history.sample).rivals()
        for (loser, winner), count in blamed.items():
            pair = (names[loser], names[winner])
            rivals[pair] = rivals.get(pair, 0) + count * history.attempts.total() / len(history.sample)
    return rivals


def _warnings(counter: LogCounter) -> Iterator[str]:
    yield from counter.warnings
    if counter.postgres:
        yield from counter.postgres.warnings()
        if counter.lacking["writer"] or (counter.lacking["time"] and not counter.postgres.time_problem):
            yield "Some entries lack a time or a process id. Start log_line_prefix with '%m [%p] '."
    for role, consequence in () if counter.postgres else _WITHOUT.items():
        if (lacking := counter.lacking[role]) and (role != "event" or lacking < counter.counted):
            which = "The lines have" if lacking == counter.counted else f"{lacking:,} of the lines have"
            hint = f" If it has another name, pass --column {role}=NAME." if lacking == counter.counted else ""
            yield f"{which} no {role}. {consequence}{hint}"
    if counter.ignored:
        yield f"Left out as reads, or by --event: {counter.ignored:,} of the lines."
    if counter.other_messages:
        yield f"Left out as other messages, with no key: {counter.other_messages:,} of the lines."
    if counter.skipped_lines:
        yield f"Left out as not PostgreSQL's: {counter.skipped_lines:,} of the lines."
    if counter.too_old:
        yield f"Left out as older than --since: {counter.too_old:,} of the lines."


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Millions of records are made, none in a cycle, and looking for one would take a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
