"""The scratch database. It is on disk, has no name, and is gone when the process ends."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from swarmctl.model import limits
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, LimitExceeded, SwarmError

Cell = str | int | float | bytes | None
_TIMES = ("created", "due", "taken")
TABLES = {
    "keys": ("key", "kind", "value", "size", "time", "writer"),
    "entries": ("key", "time", "writer", "value"),
    "claims": ("key", "holder", "token", "held_seconds", "remaining_seconds"),
    "tasks": ("queue", "id", "state", "value", "priority", "attempts", "max_attempts", "holder", "error", *_TIMES),
}
MOST_MEMORY = 512 * limits.MIB
_NUMBERS = {"size": "INTEGER", "token": "INTEGER", "time": "REAL", "held_seconds": "REAL", "remaining_seconds": "REAL"}
_NUMBERS |= dict.fromkeys(("priority", *_TIMES), "REAL") | dict.fromkeys(("attempts", "max_attempts"), "INTEGER")
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


@frozen
class Result:
    columns: list[str]
    rows: Iterator[Sequence[Cell]]


class Scratch:
    def __init__(self, sql: str) -> None:
        """Refuses a statement that is wrong, or does more than read, before anything is copied."""
        self._sql = sql
        self._db = sqlite3.connect("", isolation_level=None, cached_statements=0)
        self._db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA hard_heap_limit = {MOST_MEMORY}")
        for table, columns in TABLES.items():
            typed = ", ".join(f"{name} {_NUMBERS.get(name, 'TEXT')}" for name in columns)
            self._db.execute(f"CREATE TABLE {table} ({typed})")
        # Their first use declares a table, which would be refused as a write.
        self._db.execute("SELECT * FROM json_each('1'), json_tree('1')")
        by_page = dict(self._db.execute("SELECT rootpage, name FROM sqlite_master"))
        self._db.set_authorizer(_authorize)
        with _explained():
            program = self._db.execute(f"EXPLAIN {sql}").fetchall()
        self._db.set_authorizer(None)
        self.tables = {by_page[page] for _, opcode, _, page, *_ in program if opcode == "OpenRead" and page in by_page}
        """Those that the statement reads."""
        self._db.execute("BEGIN")

    def add(self, table: str, rows: Iterable[Sequence[Cell]]) -> None:
        with _explained():
            self._db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(TABLES[table]))})", rows)

    def run(self) -> Result:
        with _explained():
            self._db.execute("COMMIT")
            self._db.set_authorizer(_authorize)
            self._db.set_progress_handler(lambda: None, 100_000)  # lets Ctrl-C in
            cursor = self._db.execute(self._sql)

        def rows() -> Iterator[Sequence[Cell]]:
            with _explained():
                yield from cursor

        columns: list[str] = []
        for name, *_ in cursor.description or ():
            columns.append(f"{name}:{len(columns) + 1}" if name in columns else name)
        return Result(columns, rows())

    def close(self) -> None:
        self._db.close()


def _authorize(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise LimitExceeded(f"The query needs over {MOST_MEMORY // limits.MIB} MiB of memory. Ask for less.") from None
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
            raise SwarmError(f"Can't write the scratch copy: {error}. Set TMPDIR, or pass --prefix.") from None
        if code == sqlite3.SQLITE_AUTH:
            raise InvalidInput("A query can only read. Give one SELECT.") from None
        tables = "".join(f"\n  {table} ({', '.join(columns)})" for table, columns in TABLES.items())
        raise InvalidInput(f"The SQL is wrong: {str(error).rstrip('.')}. The tables are:{tables}") from None
