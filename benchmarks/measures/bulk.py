"""Everything beyond one key: queries, searches, listings, and moving all the data in and out."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.failures import Failed, Missing
from benchmarks.processes import library, timed
from benchmarks.results import Row, at_most
from benchmarks.session import Sample, Session
from benchmarks.systems.postgres import postgres
from benchmarks.systems.swarm import Swarm, swarm

VALUES, NUMBERS, TOPICS = 100_000, 384, 1000
OURS = "swarmctl"
_OTHER_KEYS = "`get_many` of 100 other keys each time"
_TARGETS = {
    "`group by`": 3,
    "`find` by field": 2,
    "`find` by text": 2,
    "`keys`": 5,
    "`scan`": 3,
    "`get_many` of 100": 3,
    _OTHER_KEYS: 3,
    "`export`": 10,
    "`import`": 7,
    "`delete_prefix`": 40,
    "`rollup`": 12,
    "`backup`": None,
}
_HELD_UP = "the longest `put` during a first query"
_ALONE = (
    _HELD_UP,
    "the first query",
    "the first `find` by field",
    "the first `find` by text",
    "`inspect key` of the log",
)
_GROUP_BY = "select value ->> 'kind' as kind, count(*) as n from {} group by 1"
_WORDS = "to_tsvector('english', value)"


async def bulk(session: Session) -> list[Row]:
    notes = _notes(session.scaled(VALUES))
    series = await session.interleave({OURS: partial(_ours, session, notes), "PG3": partial(_theirs, session, notes)})
    ours, theirs = series[OURS], series["PG3"]
    return [
        *(Row(name, "ms", ours[name], "PG3", theirs[name], most and at_most(most)) for name, most in _TARGETS.items()),
        Row("`swarmctl query` for one key", "ms", ours["one key"], "`inspect key`", ours["inspect"], at_most(1.5)),
        *(Row(name, "ms", ours[name]) for name in _ALONE),
    ]


async def vectors(session: Session) -> list[Row]:
    count, near = session.scaled(VALUES), _vector(-1)
    best: dict[str, list[str]] = {}

    async def ours() -> Sample:
        async with swarm(session, "per-server", agents=3) as started:
            client = started.clients[0]
            for start in range(0, count, 500):
                await started.put_many(0, [(f"v/{n}", {"embedding": _vector(n)}) for n in range(count)[start:][:500]])
            await started.settle()
            find = partial(client.find, "v/", near=near)
            sample = {"first": await _ms(find, 10, times=1), "warm": await _ms(find, 10)}
            best[OURS] = [read.key for read in await find()]
            return sample

    async def theirs() -> Sample:
        async with postgres(session) as started:
            db = started.primary
            try:
                await db.execute(
                    f"CREATE EXTENSION vector; CREATE TABLE v (key text PRIMARY KEY, at vector({NUMBERS}))"
                )
            except library("asyncpg").PostgresError:
                raise Missing("PostgreSQL lacks pgvector. Put conda-forge's, with its initdb, on the PATH.") from None
            rows = ((f"v/{n}", _vector(n)) for n in range(count))
            await db.executemany("INSERT INTO v VALUES ($1, $2::real[]::vector)", rows)
            await db.execute("VACUUM ANALYZE v")
            await started.settle()
            nearest = "SELECT * FROM v ORDER BY at <=> (SELECT $1::real[]::vector) LIMIT 10"
            find = partial(db.fetch, f"SELECT key, at::real[] FROM ({nearest}) AS nearest", near)
            best["PG3"] = [row["key"] for row in await find()]
            return {"warm": await _ms(find, 10)}

    series = await session.interleave({OURS: ours, "PG3": theirs})
    if best.get("PG3", best[OURS]) != best[OURS]:
        raise Failed(f"The nearest keys differ: {best}")
    return [
        Row("`find` by vector", "ms", series[OURS]["warm"], "pgvector, exact", series["PG3"]["warm"], at_most(2)),
        Row("the first `find` by vector", "ms", series[OURS]["first"]),
    ]


async def _ours(session: Session, notes: dict[str, Any]) -> Sample:
    rule = {"log": "events", "every": "1h", "by": ["kind"], "measure": ["n"]}
    async with swarm(session, "per-server", agents=3, rollups=[rule]) as started:
        client, folder, count = started.clients[0], started.inventory.parent, len(notes)
        some, sample = random.Random(0).sample(list(notes), min(100, count)), {}

        def command(*words: object) -> float:
            return timed(*started.command(*words))[0]

        async def scan() -> list[object]:
            return [read.value async for read in client.scan("notes/")]

        async def delete() -> range:
            return range((await client.delete_prefix("notes/")).deleted)

        lines = (json.dumps({"key": key, "value": value}) for key, value in notes.items())
        sample["`import`"] = command("import", _written(folder / "in", lines))
        sample["`keys`"] = await _ms(partial(client.keys, "notes/"), count, times=3)
        sample["`scan`"] = await _ms(scan, count, times=3)
        sample["`get_many` of 100"] = await _ms(partial(client.get_many, some), len(some), times=51)
        others = _draws(notes)
        sample[_OTHER_KEYS] = await _ms(lambda: client.get_many(others.pop()), len(some), times=len(others))
        sample["`export`"] = command("export", folder / "out")
        sample["`backup`"] = command("backup", folder / "backup")
        one_key = ("query", "select value from keys where key = ?", some[0])
        sample["the first query"] = command(*one_key)
        pairs = [(command(*one_key), command("inspect", "key", some[0])) for _ in range(3)]
        sample["one key"], sample["inspect"] = map(median, zip(*pairs, strict=True))
        sample[_HELD_UP] = await _longest_put(started, started.clients[2].query("select 1"))
        await client.query("select 1")
        sample["`group by`"] = await _ms(partial(client.query, _GROUP_BY.format("keys")), min(10, count))
        for name, options in (("field", {"where": {"topic": "t0"}}), ("text", {"text": "w0"})):
            find = partial(client.find, "notes/", **options)
            sample[f"the first `find` by {name}"] = await _ms(find, None, times=1)
            sample[f"`find` by {name}"] = await _ms(find, None, times=51)
        sample["`delete_prefix`"] = await _ms(delete, count, times=1)
        log = json.dumps({"key": "events", "kind": "log", "value": list(notes.values())})
        command("import", _written(folder / "log", [log]))
        sample["`rollup`"] = command("rollup", "events")
        sample["`inspect key` of the log"] = command("inspect", "key", "events")
        return sample


async def _theirs(session: Session, notes: dict[str, Any]) -> Sample:
    async with postgres(session) as started:
        db, count = started.primary, len(notes)
        some, sample = random.Random(0).sample(list(notes), min(100, count)), {}
        await db.set_type_codec("jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
        await db.execute("CREATE TABLE notes (key text PRIMARY KEY, value jsonb NOT NULL)")

        async def delete() -> range:
            return range(int((await db.execute("DELETE FROM notes WHERE key LIKE 'notes/%'")).split()[1]))

        with session.scratch() as folder:
            source = _written(folder / "in", (f"{key}\t{json.dumps(value)}" for key, value in notes.items()))
            sample["`import`"] = started.timed("psql", "-c", f"\\copy notes from '{source}'")
            await db.execute("VACUUM ANALYZE notes")
            await started.settle()
            sample["`export`"] = started.timed("psql", "-c", f"\\copy notes to '{folder}/out'")
            sample["`backup`"] = started.timed("pg_dump", "--format=custom", "--table=notes", f"--file={folder}/dump")
        listing = "FROM notes WHERE key LIKE 'notes/%' ORDER BY key"
        sample["`keys`"] = await _ms(partial(db.fetch, f"SELECT key {listing}"), count, times=3)
        sample["`scan`"] = await _ms(partial(db.fetch, f"SELECT * {listing}"), count, times=3)
        many, others = partial(db.fetch, "SELECT * FROM notes WHERE key = any($1)"), _draws(notes)
        sample["`get_many` of 100"] = await _ms(partial(many, some), len(some), times=51)
        sample[_OTHER_KEYS] = await _ms(lambda: many(others.pop()), len(some), times=len(others))
        sample["`group by`"] = await _ms(partial(db.fetch, _GROUP_BY.format("notes")), min(10, count))
        totals = "count(*), sum((value -> 'n')::int), min((value -> 'n')::int), max((value -> 'n')::int)"
        sample["`rollup`"] = started.timed("psql", "-c", f"SELECT value ->> 'kind', {totals} FROM notes GROUP BY 1")
        indexes = {"by_field": "(value jsonb_path_ops)", "by_text": f"({_WORDS})"}
        for name, what in indexes.items():
            await db.execute(f"CREATE INDEX {name} ON notes USING gin {what}; ANALYZE notes")
        await started.settle()
        by_field = """SELECT * FROM notes WHERE value @> '{"topic": "t0"}' ORDER BY key LIMIT 10"""
        word = "plainto_tsquery('english', 'w0')"
        by_text = f"SELECT * FROM notes WHERE {_WORDS} @@ {word} ORDER BY ts_rank({_WORDS}, {word}) DESC LIMIT 10"
        sample["`find` by field"] = await _ms(partial(db.fetch, by_field), None, times=51)
        sample["`find` by text"] = await _ms(partial(db.fetch, by_text), None, times=51)
        await db.execute(f"DROP INDEX {', '.join(indexes)}")
        sample["`delete_prefix`"] = await _ms(delete, count, times=1)
        return sample


async def _longest_put(started: Swarm, meanwhile: Awaitable[object]) -> float:
    """Through the last replica, whose mirror `swarmctl query` has not made."""
    work, longest = asyncio.ensure_future(meanwhile), 0.0
    while not work.done():
        start = time.perf_counter()
        await started.put(2, "beat", b"")
        longest = max(longest, time.perf_counter() - start)
        await asyncio.sleep(0.01)
    await started.clients[2].delete("beat", w="all")
    await work
    return longest * 1000


async def _ms(call: Callable[[], Awaitable[Any]], rows: int | None, times: int = 9) -> float:
    """The median. Each call must give that many rows, or with None, some."""
    took = []
    for _ in range(times):
        start = time.perf_counter()
        found = len(await call())
        took.append((time.perf_counter() - start) * 1000)
        if not found or rows not in (None, found):
            raise Failed(f"{call} gave {found} rows, and not {rows or 'some'}.")
    return median(took)


def _notes(count: int) -> dict[str, Any]:
    """About 160 bytes each. One in a thousand has any given topic, or any given word."""
    draw = random.Random(0)
    return {
        f"notes/{n:07}": {
            "n": n,
            "kind": f"k{n % 10}",
            "topic": f"t{n % TOPICS}",
            "text": " ".join(f"w{word}" for word in [n % 18_000, *draw.sample(range(18_000), 17)]),
        }
        for n in range(count)
    }


def _draws(notes: dict[str, Any]) -> list[list[str]]:
    keys, draw = list(notes), random.Random(1)
    return [draw.sample(keys, min(100, len(keys))) for _ in range(51)]


def _vector(seed: int) -> list[float]:
    draw = random.Random(seed + 1).random
    return [draw() - 0.5 for _ in range(NUMBERS)]


def _written(path: Path, lines: Any) -> Path:
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path
