"""The store's file format."""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass, field
from typing import Any

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.errors import InvalidInput, NewerFormat
from swarmctl.model.release import STORE_FORMAT
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import checksum
from swarmctl.protocol.runtime.state import HardState

APPLICATION_ID = 0x5357524D  # "SWRM"
WAL_BYTES = 2**20
"""What the WAL holds before it starts over, unless a large commit has made it grow."""
WAL_PAGES = WAL_BYTES // 4096 - 16

TRAIT_COLUMNS = ("shelf INTEGER NOT NULL DEFAULT 0", "history INTEGER NOT NULL DEFAULT 0", "expires REAL")
"""They follow from the rest of the row: see `model/slots/traits.py`."""
SLOT_INDEXES = (
    "CREATE UNIQUE INDEX slots_by_shelf ON slots (shelf, key, slot)",
    "CREATE INDEX slots_with_history ON slots (id) WHERE history",
    "CREATE INDEX slots_by_expiry ON slots (expires) WHERE expires IS NOT NULL",
)
EDIT_ALARM = (
    "CREATE TABLE edited (id INTEGER PRIMARY KEY)",
    "CREATE TRIGGER slot_deleted AFTER DELETE ON slots BEGIN REPLACE INTO edited VALUES (1); END",
    "CREATE TRIGGER slot_moved AFTER UPDATE OF key, slot ON slots BEGIN REPLACE INTO edited VALUES (1); END",
)
"""A row that another program took away would read as absent, so it leaves a mark. We clear it after our own."""
_TABLES = f"""
-- One row: a Checkpoint, as of the last time that the tables below were brought up to date.
CREATE TABLE state (id INTEGER PRIMARY KEY, body BLOB NOT NULL, checksum INTEGER NOT NULL);
-- One row for each commit since then, with its CRC-32.
CREATE TABLE journal (number INTEGER PRIMARY KEY, body BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE slots (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, slot BLOB NOT NULL, body BLOB NOT NULL, checksum INTEGER NOT NULL,
    {", ".join(TRAIT_COLUMNS)}
);
{";".join(SLOT_INDEXES + EDIT_ALARM)};
-- One row for each actor in each slot's clock: what gossip looks up.
CREATE TABLE dots (actor INTEGER, counter INTEGER, slot INTEGER, PRIMARY KEY (actor, counter, slot)) WITHOUT ROWID;
-- The XOR of the checksums of the slots whose clock starts with this actor, at a counter in this range.
CREATE TABLE digests (actor INTEGER, range INTEGER, digest INTEGER NOT NULL, PRIMARY KEY (actor, range)) WITHOUT ROWID;
CREATE TABLE logs (key TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE operations (
    name BLOB PRIMARY KEY, sequence INTEGER, actor TEXT, counter INTEGER, age REAL, results BLOB
) WITHOUT ROWID;
CREATE INDEX operations_by_age ON operations (age);
-- Rows of slots that failed their checksum, kept for a person to look at.
CREATE TABLE damaged (key, slot, body, checksum);
"""
_ROW_IDS = """
SELECT count(*) FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
WHERE tables.name IN ('state', 'journal', 'slots') AND columns.pk AND columns.type = 'INTEGER'
"""
"""A flipped bit there leaves a valid schema, in which these columns read as NULL."""


class RowsDamaged(Exception):
    """Some rows are not as we wrote them, or may not be. The rest can be kept."""


class StoreCorrupt(Exception):
    """The file can't be trusted at all."""


class FileMoved(Exception):
    """What we have open is no longer at the store's path, or not surely on its disk, so a restart might not find it."""


@dataclass
class Checkpoint:
    swarm_id: str
    commits: int = 0
    age: float = 0.0
    """Seconds that it has been in use. Unlike the wall clock, this can't jump and expire an op_id early."""
    progress: Clock = field(default_factory=dict)
    notes: HardState = field(default_factory=HardState)
    actors: dict[str, int] = field(default_factory=dict)
    """The numbers that stand for them in `dots` and `digests`."""
    tops: Clock = field(default_factory=dict)
    """Each actor's highest counter in `dots`."""
    roots: dict[str, int] = field(default_factory=dict)
    """The XOR of each actor's digests."""
    was_damaged: bool = False


def prepare(db: sqlite3.Connection, swarm_id: str) -> None:
    """Set the connection up, make the tables if there are none, and refuse what is not ours."""
    (application,), (version,) = (
        db.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "user_version")
    )
    is_empty = not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
    if not is_empty and application != APPLICATION_ID:
        raise StoreCorrupt("it is not a swarmctl store")
    if version > STORE_FORMAT:
        raise NewerFormat(f"The store has format {version}, and this swarmctl reads {STORE_FORMAT}. Upgrade swarmctl.")
    if not is_empty and db.execute(_ROW_IDS).fetchone() != (3,):
        raise StoreCorrupt("its schema is garbled")
    if is_empty:
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
    db.execute("PRAGMA recursive_triggers = OFF")  # or our own REPLACE of a row would set off the EDIT_ALARM
    db.execute(f"PRAGMA wal_autocheckpoint = {WAL_PAGES}")
    db.execute(f"PRAGMA journal_size_limit = {8 * 2**20}")
    if is_empty:
        db.executescript(
            f"BEGIN; {_TABLES} PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {STORE_FORMAT};"
        )
        save_state(db, Checkpoint(swarm_id))
        db.execute("COMMIT")


STATE_ROW = "SELECT CAST(body AS BLOB), checksum FROM state WHERE id = 1"
JOURNAL_ROWS = "SELECT number, CAST(body AS BLOB), checksum FROM journal ORDER BY number"


def state_in(row: Any) -> Checkpoint:
    return decode_as(Checkpoint, fields_of_state(row))


def fields_of_state(row: Any) -> Any:
    if row is None or checksum(row[0]) != row[1]:
        raise StoreCorrupt("its state fails its checksum")
    return unpack(row[0])


def check_swarm(found: str, swarm_id: str) -> None:
    if found != swarm_id:
        raise InvalidInput("The store belongs to another swarm. Move it away, or use `swarmctl restore`.")


def save_state(db: sqlite3.Connection, state: Checkpoint | dict[str, object]) -> None:
    body = pack(state)
    db.execute("REPLACE INTO state VALUES (1, ?, ?)", (body, checksum(body)))
