"""A mirror's tables, and those that a query sees. No other version uses a mirror, so they may change freely."""

from __future__ import annotations

import ctypes
import shutil
from pathlib import Path
from typing import get_type_hints

import apsw

from swarmctl.model import limits
from swarmctl.model.encoding.values import PAST_EVERY_KEY
from swarmctl.model.errors import StorageFailed
from swarmctl.model.keys import task_listing, tasks
from swarmctl.model.slots.slot import Version

SPARE_BYTES = 64 * limits.MIB
"""Of the disk, which a mirror leaves to the stores."""
NO_ROOM = "The server's disk has no room for the copy of the data that queries run on. Free some, and ask again."


def _task_columns() -> dict[str, str]:
    blank = tasks.TaskVersion(Version("", 0, 0.0, "", 0, None), tasks.StoredTask("waiting"))
    hints = get_type_hints(task_listing.TaskInfo)
    types: dict[object, str] = {int: "INTEGER", int | None: "INTEGER", float: "REAL", float | None: "REAL"}
    return {name: types.get(hints.get(name), "TEXT") for name in task_listing.describe("", blank, 0.0).fields()}


TASK_COLUMNS = _task_columns()
TABLES = {
    "keys": ("key", "kind", "value", "size", "time", "writer"),
    "entries": ("key", "time", "writer", "value"),
    "claims": ("key", "holder", "token", "held_seconds", "remaining_seconds"),
    "tasks": ("queue", *TASK_COLUMNS),
}
"""Each is a `view` of the table `stored_NAME`."""
CLAIMS = """
CREATE TEMP TABLE stored_claims (key TEXT, holder TEXT, token INTEGER, held_seconds REAL, remaining_seconds REAL)
"""

_STORED = f"""
-- A key that changes gets a new and higher id, so an index knows by one number which rows it has yet to take in.
CREATE TABLE stored_keys (
    id INTEGER PRIMARY KEY, key TEXT UNIQUE, kind TEXT, size INTEGER, time REAL, writer TEXT,
    expires REAL, value TEXT
);
CREATE TABLE last_id AS SELECT 0 AS id;
CREATE INDEX keys_by_expiry ON stored_keys (expires) WHERE expires IS NOT NULL;
-- What `find` gives back, so that its reads are those that matched.
CREATE TABLE stored_slots (id INTEGER PRIMARY KEY, packed BLOB);
CREATE TRIGGER forget_slots AFTER DELETE ON stored_keys BEGIN DELETE FROM stored_slots WHERE id = old.id; END;
-- The items of the list that a log was sharded from have no actor.
CREATE TABLE stored_entries (key TEXT, actor TEXT, counter INTEGER, size INTEGER, time REAL, writer TEXT, value TEXT);
CREATE UNIQUE INDEX entries_by_dot ON stored_entries (key, actor, counter);
CREATE TABLE log_sizes (key TEXT, actor TEXT, size INTEGER, PRIMARY KEY (key, actor)) WITHOUT ROWID;
CREATE TABLE stored_tasks (queue TEXT, {", ".join(f'"{name}" {kind}' for name, kind in TASK_COLUMNS.items())});
CREATE INDEX tasks_by_queue ON stored_tasks (queue);

CREATE TABLE indexed (name TEXT PRIMARY KEY, kind TEXT, path TEXT, through INTEGER, most_for_a_key INTEGER);
CREATE VIRTUAL TABLE texts USING fts5 (strings, tokenize = 'porter unicode61 remove_diacritics 2');
CREATE TABLE vectors (id INTEGER, name TEXT, key TEXT, vector BLOB);
CREATE INDEX vectors_by_id ON vectors (id, name);
CREATE INDEX vectors_by_key ON vectors (name, key);
"""


def create(path: Path) -> None:
    db = connect(path, apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE)
    db.pragma("page_size", 16_384)
    db.pragma("journal_mode", "wal")
    db.execute(_STORED)
    db.close()


def connect(path: Path, flags: int = apsw.SQLITE_OPEN_READWRITE) -> apsw.Connection:
    db = apsw.Connection(str(path), flags)
    # So that the replica can tell by their names that none of the files was deleted.
    db.file_control("main", apsw.SQLITE_FCNTL_PERSIST_WAL, ctypes.addressof(_ON))
    db.set_busy_timeout(30_000)
    settings = {"synchronous": "off", "recursive_triggers": 1, "mmap_size": 2**31, "cache_size": -16_000}
    for name, value in (settings | {"journal_size_limit": 16 * limits.MIB}).items():
        db.pragma(name, value)
    return db


_ON = ctypes.c_int(1)


def room_beside(db: apsw.Connection) -> int:
    """The bytes that it may still take."""
    return shutil.disk_usage(Path(db.filename).parent).free - SPARE_BYTES


def check_room(db: apsw.Connection, needed: int = 0) -> None:
    """What is in the WAL will be written once more."""
    if room_beside(db) < needed + Path(db.filename_wal).stat().st_size:
        raise StorageFailed(NO_ROOM)


def view(table: str, prefix: str) -> str:
    columns, conditions = TABLES[table], ["true"]
    if prefix:  # a view takes no parameters
        low, high = (f"CAST(x'{text.encode().hex()}' AS TEXT)" for text in (prefix, prefix + PAST_EVERY_KEY))
        conditions.append(f"{columns[0]} >= {low} AND {columns[0]} < {high}")
    if table == "entries":  # a key that was made as several kinds at once is shown as a read gives it
        conditions.append(
            "key NOT IN (SELECT key FROM log_sizes CROSS JOIN stored_keys USING (key) WHERE kind != 'log')"
        )
    return f"SELECT {', '.join(f'[{name}]' for name in columns)} FROM stored_{table} WHERE {' AND '.join(conditions)}"
