import asyncio
import random
import sqlite3
import subprocess
import sys
import threading
import zlib
from collections import Counter
from contextlib import closing

import pytest

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.recording.contention import (
    IN_FLIGHT,
    MAX_SLOTS,
    KeyTally,
    Ranking,
    RankingQuestion,
    Tallies,
    TalliesQuestion,
)
from swarmctl.replica.contention.log import ContentionLog
from swarmctl.replica.contention.store import TIERS, ContentionStore

START = 1_800_000_000
DAY = 86400


def write(time, key, **details):
    return Attempt(time, key, "agent-1", "write", "register", **details)


def ranking(log):
    return decode_as(Ranking, unpack(pack(asyncio.run(log.ranking(RankingQuestion(0, 2 * START, 5000))))))


def writes_by_key(answer):
    return {key: weight.writes for key, weight in answer.keys.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "contention.sqlite3"


def test_an_idle_log_makes_no_file_and_no_thread(path):
    threads = threading.active_count()
    with closing(ContentionLog(path)) as log:
        log.flush(START)
        assert ranking(log)[:3] == ([], {}, None)
        assert threading.active_count() == threads
    assert not path.exists()


def test_an_idle_log_does_not_load_its_store():
    check = "import sys, swarmctl.replica.contention.log; sys.exit('swarmctl.replica.contention.store' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_figures_outlive_the_process_and_add_up(path):
    for _ in range(2):
        with closing(ContentionLog(path)) as log:
            log.record(write(START, "a"))
            log.record(write(START + 0.5, "a"))
    with closing(ContentionLog(path)) as log:
        assert writes_by_key(ranking(log)) == {"a": 4}


def test_every_detail_crosses_the_wire(path):
    with closing(ContentionLog(path)) as log:
        log.record(write(START, "k", depth=7, shape="delta", delta=-(2**64) + 1))
        log.record(write(START + 1, "k", depth=9, shape="fields", fields=("x",), blind=True, disturbed=True))
        log.record(Attempt(START + 3, "k", "agent-2", "retry", "register", seconds=0.25))
        log.record(Attempt(START + 3, "k", "agent-2", "refused-claim", "register"))
        log.record(Attempt(START + 3, "k", "agent-3", "claim", "register"))
        answer = asyncio.run(log.tallies(TalliesQuestion(["k", "absent"], [START, START + 4])))
    [(key, cell, kind, row)] = decode_as(Tallies, unpack(pack(answer))).cells
    assert (key, cell, kind) == ("k", 0, "register")
    assert KeyTally.from_row(row) == KeyTally(
        first=START,
        last=START + 3,
        writes={"agent-1": 2},
        retries={"agent-2": 1},
        refused={"agent-2": 1, "agent-3": 0},
        claims=1,
        seconds_lost=0.25,
        chains={"": (2, 7, 9)},
        shapes={"delta": 1},
        blind_shapes={"fields": 1},
        edits={("x", "agent-1"): 1},
        steps={-(2**63): 1},
        falls=1,
        disturbed=True,
        busy_seconds=pytest.approx(3 * IN_FLIGHT),
    )


def test_hot_keys_stay_exact_while_cold_ones_overflow_every_bucket_and_old_days_go(path):
    chance = random.Random(1)
    expected, everything = Counter(), 0
    with closing(ContentionStore(path)) as store:
        for hour in range(0, 16 * 24, 6):
            now = START + hour * 3600
            keys = [f"task/{chance.randrange(10**6)}/status" for _ in range(2500)]
            # "trickle" is as rare in each bucket as any cold key, once it has shown itself to be hot.
            keys += ["hot"] * 40 + ["trickle"] * (1 if hour else 500)
            chance.shuffle(keys)
            store.add([write(now, key, depth=1) for key in keys], now)
            if hour >= 16 * 24 - 6 - 14 * 24:
                expected.update(key for key in keys if not key.startswith("task"))
                everything += len(keys)
        answer = store.ranking(RankingQuestion(0, 2 * START, 2))
    assert writes_by_key(answer) == expected
    assert sum(bucket.writes for bucket in answer.buckets) == everything
    assert all(dropped > 0 for *_, dropped in answer.buckets)
    assert path.stat().st_size < len(answer.buckets) * TIERS[-1].room


@pytest.mark.parametrize("count", [5, 20_000], ids=["with room", "too many"])
def test_writes_told_as_one_count_as_they_would_one_by_one(tmp_path, count):
    depths = {f"k{n}": n + 1 for n in range(count)}
    hot = [write(START + 1, key, depth=count + n) for n in range(3) for key in ("k1", f"k{count - 1}")]
    one_by_one = [write(START, key, depth=depth, shape="delete") for key, depth in depths.items()]
    as_one = [one_by_one[0]._replace(alike=dict(list(depths.items())[1:]))]
    answers = []
    for name, attempts in (("apart", one_by_one), ("together", as_one)):
        with closing(ContentionStore(tmp_path / name)) as store:
            store.add(attempts + hot, START + 1)
            tallies = store.tallies(TalliesQuestion(["k1", f"k{count - 1}"], [START, START + 2]))
            answers.append((store.ranking(RankingQuestion(0, 2 * START, 2)), tallies))
    assert answers[0] == answers[1]
    assert writes_by_key(answers[1][0]) == {"k1": 4, f"k{count - 1}": 4}
    assert answers[1][0].buckets[0].writes == count + len(hot)


def test_a_steady_day_takes_few_buckets_and_loses_nothing(path):
    with closing(ContentionStore(path)) as store:
        for now in range(START, START + DAY, 600):
            store.add([write(now + second, "k") for second in range(0, 600, 25)], now + 600)
        answer = store.ranking(RankingQuestion(0, 2 * START, 10))
    assert writes_by_key(answer) == {"k": DAY // 25}
    assert len(answer.buckets) < 120


def test_a_map_with_endless_fields_takes_bounded_space(path):
    with closing(ContentionStore(path)) as store:
        store.add([Attempt(START, "m", "a", "write", "map", slot=f"f{n}", depth=1) for n in range(5000)], START)
        [(*_, row)] = store.tallies(TalliesQuestion(["m"], [START, START + 2])).cells
    tally = KeyTally.from_row(row)
    assert (tally.writes, len(tally.chains)) == ({"a": 5000}, MAX_SLOTS)


def test_a_damaged_file_is_set_aside_and_the_log_goes_on(path):
    path.write_bytes(b"not a database" * 500)
    with closing(ContentionLog(path)) as log:
        log.record(write(START, "a"))
        answer = ranking(log)
    assert writes_by_key(answer) == {"a": 1}
    assert "damaged" in answer.problem
    assert path.with_name(path.name + ".damaged").read_bytes().startswith(b"not a database")


def test_a_file_that_cannot_be_written_costs_only_figures(tmp_path):
    with closing(ContentionLog(tmp_path / "later" / "log")) as log:
        log.record(write(START, "lost"))
        log.flush(START)
        assert "unable to open" in ranking(log).problem
        (tmp_path / "later").mkdir()
        log.record(write(START, "kept"))
        assert writes_by_key(ranking(log)) == {"kept": 1}


def test_a_newer_format_is_named_and_left_alone(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with closing(ContentionLog(path)) as log:
        log.record(write(START, "a"))
        assert "format 99" in ranking(log).problem
    assert path.read_bytes() == before


@pytest.mark.parametrize(("version", "added"), [(1, []), (2, [1, 0, 0])])
def test_a_log_in_an_earlier_format_opens_and_adds_up_with_new_figures(path, version, added):
    row = [START, START + 1, {"a": 2}, {"b": 1}, {}, 0, 0.25, {"": [2, 7, 8]}, {"delta": 2}, {}, [], [[1, 2]], 0, False]
    entries = zlib.compress(pack({"k": [2, 1, 2, 7, 8, pack({"register": row + added})]}))
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(
            "CREATE TABLE buckets (width, start, first, last, writes, disturbed, entries, PRIMARY KEY (width, start))"
        )
        db.execute("INSERT INTO buckets VALUES (2, ?, ?, ?, 2, 0, ?)", (START, START, START + 1, entries))
        db.execute(f"PRAGMA user_version = {version}")
    with closing(ContentionLog(path)) as log:
        assert writes_by_key(ranking(log)) == {"k": 2}
        log.record(write(START + 1.5, "k", depth=9, shape="delta", delta=1))
        [cell] = asyncio.run(log.tallies(TalliesQuestion(["k"], [START, START + 2]))).cells
    tally = KeyTally.from_row(cell.row)
    assert (tally.writes, tally.retries, tally.seconds_lost) == ({"a": 2, "agent-1": 1}, {"b": 1}, 0.25)
    assert (tally.chains, tally.steps) == ({"": (3, 7, 9)}, {1: 3})
    assert (tally.waits, tally.active_seconds, tally.busy_seconds) == (version - 1, 1.5, 1 + IN_FLIGHT)
