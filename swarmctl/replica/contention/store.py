"""Fourteen days of contention buckets in one SQLite file of bounded size, and the two questions asked of them.

Buckets grow wider as they age, and each has a fixed number of bytes. Every width divides the next, so the buckets of
different replicas always nest.
"""

from __future__ import annotations

import sqlite3
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgpack

from swarmctl.model.errors import NewerFormat
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.recording.contention import (
    Bucket,
    CellTally,
    Ranking,
    RankingQuestion,
    Tallies,
    TalliesQuestion,
    Weight,
)
from swarmctl.replica.contention.bucket import Entries, Heat, merge_entries, tally_attempts, unpack

FORMAT = 3
"""Formats 1 and 2 had fewer fields in a tally, and read as they are."""
RETENTION = 14 * 86400


class Tier(NamedTuple):
    width: int
    """Seconds in a bucket."""
    age: int
    """When its buckets pass to the next tier."""
    room: int
    """Bytes in a bucket before compression. A key with one writer takes about a hundred."""


class Totals(NamedTuple):
    """What is known of a whole bucket, the keys that it dropped included."""

    first: float
    last: float
    writes: int
    disturbed: bool


TIERS = (
    Tier(2, 120, 144 * 1024),
    Tier(20, 900, 144 * 1024),
    Tier(300, 7200, 144 * 1024),
    Tier(3600, RETENTION, 56 * 1024),
)

# A report of a week meets a few hundred thousand cold keys; only this many are held while it ranks them.
_RANKED_AT_ONCE = 40_000

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 256;
PRAGMA journal_size_limit = 1048576;
PRAGMA cache_size = -128;
CREATE TABLE IF NOT EXISTS buckets (
    width INTEGER NOT NULL,
    start INTEGER NOT NULL,
    first REAL NOT NULL,
    last REAL NOT NULL,
    writes INTEGER NOT NULL,
    disturbed INTEGER NOT NULL,
    entries BLOB NOT NULL,
    PRIMARY KEY (width, start)
);
PRAGMA user_version = {FORMAT};
"""


class ContentionStore:
    """For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._heat = Heat()
        self._db = sqlite3.connect(path, timeout=1.0, check_same_thread=False)
        try:
            if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise NewerFormat(f"{path} has format {found}, and this swarmctl reads {FORMAT}. Upgrade swarmctl.")
            self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def add(self, attempts: Sequence[Attempt], now: float) -> None:
        finest = TIERS[0]
        by_start: defaultdict[int, list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            by_start[int(attempt.time // finest.width) * finest.width].append(attempt)
        with self._db:
            for start, its in by_start.items():
                times = [attempt.time for attempt in its]
                writes = sum([1 + len(attempt.alike) for attempt in its if attempt.outcome == "write"])
                totals = Totals(min(times), max(times), writes, any(attempt.disturbed for attempt in its))
                self._put(finest, start, [(totals, tally_attempts(its, self._heat, finest.room))])
            self._age(now)

    def ranking(self, question: RankingQuestion) -> Ranking:
        keys: dict[str, Weight] = {}
        buckets = []
        for start, width, totals, entries in self._scan(question.since, question.until):
            dropped = totals.writes - sum(entry[0] for entry in entries.values())
            buckets.append(
                Bucket(start, width, totals.first, totals.last, totals.writes, bool(totals.disturbed), dropped)
            )
            for key, entry in entries.items():
                weight = Weight(*entry[:5])
                keys[key] = keys[key].plus(weight) if key in keys else weight
            if len(keys) > _RANKED_AT_ONCE:
                keys = _heaviest(keys, _RANKED_AT_ONCE // 2)
        return Ranking(buckets, _heaviest(keys, question.limit))

    def tallies(self, question: TalliesQuestion) -> Tallies:
        wanted, edges = set(question.keys), sorted(question.edges)
        parts: defaultdict[tuple[str, int], list[bytes]] = defaultdict(list)
        for start, _, _, entries in self._scan(edges[0], edges[-1]) if edges else ():
            cell = max(0, bisect_right(edges, start) - 1)
            for key in wanted.intersection(entries):
                parts[key, cell].append(entries[key][-1])
        return Tallies(
            [
                CellTally(*at, kind, tally.to_row())
                for at, packed in parts.items()
                for kind, tally in unpack(packed).items()
            ]
        )

    def _scan(self, since: float, until: float) -> Iterator[tuple[int, int, Totals, Entries]]:
        return self._select("last >= ? AND start < ?", since, until)

    def _select(self, condition: str, *values: float) -> Iterator[tuple[int, int, Totals, Entries]]:
        for width, start, *totals, blob in self._db.execute(f"SELECT * FROM buckets WHERE {condition}", values):
            yield start, width, Totals(*totals), msgpack.unpackb(zlib.decompress(blob), use_list=False)

    def _put(self, tier: Tier, start: int, parts: list[tuple[Totals, Entries]]) -> None:
        parts += [bucket[2:] for bucket in self._select("width = ? AND start = ?", tier.width, start)]
        totals, entries = parts[0]
        if len(parts) > 1 or tier is not TIERS[0]:
            firsts, lasts, writes, disturbed = zip(*(part[0] for part in parts), strict=True)
            totals = Totals(min(firsts), max(lasts), sum(writes), any(disturbed))
            entries = merge_entries([part[1] for part in parts], self._heat, tier.room)
        blob = zlib.compress(msgpack.packb(entries), 1)
        self._db.execute("REPLACE INTO buckets VALUES (?, ?, ?, ?, ?, ?, ?)", (tier.width, start, *totals, blob))

    def _age(self, now: float) -> None:
        for fine, coarse in pairwise(TIERS):
            due = self._db.execute(
                "SELECT DISTINCT start / ?1 * ?1 FROM buckets WHERE width = ?2 AND start < ?3",
                (coarse.width, fine.width, (now - fine.age) // coarse.width * coarse.width),
            ).fetchall()
            for (start,) in due:
                inside, bounds = "width = ? AND start >= ? AND start < ?", (fine.width, start, start + coarse.width)
                self._put(coarse, start, [bucket[2:] for bucket in self._select(inside, *bounds)])
                self._db.execute(f"DELETE FROM buckets WHERE {inside}", bounds)
        last = TIERS[-1]
        self._db.execute("DELETE FROM buckets WHERE width = ? AND start < ?", (last.width, now - last.age - last.width))


def is_damage(error: Exception) -> bool:
    """Whether the file is beyond use, as against a disk that is full or busy for now."""
    return type(error) is sqlite3.DatabaseError or isinstance(error, zlib.error)


def _heaviest(keys: dict[str, Weight], limit: int) -> dict[str, Weight]:
    return dict(nlargest(limit, keys.items(), key=lambda item: item[1].writes + item[1].refusals))
