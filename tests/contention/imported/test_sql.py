"""The printed SQL runs as it is, whatever the key holds."""

import sqlite3
from contextlib import closing

from swarmctl.contention.imported.sql import sharded_counter_sql

KEYS = ["tasks/done", "it's'); DROP TABLE counter_shards; --", "back\\slash\\", "two\nlines\x1b[2J", "{ключ} 🔑 :v $1"]


def twice_on_two_shards(key, dialect):
    return [sharded_counter_sql(key, shards)[dialect] for shards in (16, 16, 4)]


def test_it_runs_on_sqlite():
    with closing(sqlite3.connect(":memory:")) as db:
        for key in KEYS:
            for script in twice_on_two_shards(key, "sqlite"):
                db.executescript(script)
            assert db.execute(script.splitlines()[-1]).fetchall() == [(3,)]
            rows = db.execute("SELECT shard, value FROM counter_shards WHERE name = ? ORDER BY 1", (key,))
            assert rows.fetchall() == [(3, 1), (7, 2)]


def test_each_line_is_one_whole_statement_as_d1_needs():
    with closing(sqlite3.connect(":memory:")) as db:
        for key in KEYS:
            create, add, read = sharded_counter_sql(key, 4)["sqlite"].split("\n")
            db.execute(create).execute(add)
            assert db.execute(read).fetchall() == [(1,)]


def test_fractions_add_up(postgres):
    scripts = {name: sql.replace("% 4, 1)", "% 4, 0.25)") for name, sql in sharded_counter_sql("usd", 4).items()}
    assert postgres.psql(scripts["postgresql"] * 3 + "DROP TABLE counter_shards;") == ["0.25", "0.50", "0.75"]
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(scripts["sqlite"] * 3)
        assert db.execute(scripts["sqlite"].splitlines()[-1]).fetchall() == [(0.75,)]


def test_it_runs_on_postgresql(postgres):
    psql = postgres.psql
    for key in KEYS:
        assert psql("".join(twice_on_two_shards(key, "postgresql"))) == ["1", "2", "3"]
    stored = psql("SELECT DISTINCT replace(encode(convert_to(name, 'UTF8'), 'hex'), E'\\n', '') FROM counter_shards;")
    assert {bytes.fromhex(name).decode() for name in stored} == set(KEYS)
