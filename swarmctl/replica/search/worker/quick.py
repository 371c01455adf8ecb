"""Answering a small `find` by field in the replica's own process. The way to a worker and back takes longer than it.

The replica serves nobody meanwhile, so whatever is not quick is given up and left to a worker. No user's SQL runs here.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

import apsw

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack
from swarmctl.protocol.wire.searches import FindKeys
from swarmctl.replica.search.jobs import Selected
from swarmctl.replica.search.worker.finding import statement_for

_SECONDS = 0.001
_STEPS_PER_LOOK = 200
_LARGEST_VALUE = 16 * limits.KIB
"""The clock is looked at only between SQLite's steps, and one step may parse a whole value."""


class QuickFinder:
    def __init__(self, path: Path) -> None:
        """Make it only while a worker has the file open, or it might have to recover a long WAL."""
        self._db: apsw.Connection | None = None
        self._wal_index, self._wal_index_bytes = f"{path}-shm", 0
        self._deadline = 0.0
        with suppress(apsw.Error, OSError, UnicodeError):
            db = apsw.Connection(str(path), apsw.SQLITE_OPEN_READONLY)
            db.pragma("schema_version")  # from its first read on, it keeps the WAL's index alive itself
            db.limit(apsw.SQLITE_LIMIT_LENGTH, _LARGEST_VALUE)
            db.set_progress_handler(lambda: time.monotonic() > self._deadline, _STEPS_PER_LOOK)
            self._db, self._wal_index_bytes = db, os.path.getsize(self._wal_index)

    def find(self, find: FindKeys) -> Selected | None:
        """None if it must go to a worker, which also reports any error."""
        self._deadline = time.monotonic() + _SECONDS
        with suppress(apsw.Error, OSError, UnicodeError):
            # SQLite maps that file. If somebody has cut it short, reading it would kill the replica.
            if self._db and (size := os.path.getsize(self._wal_index)) >= self._wal_index_bytes:
                self._wal_index_bytes = size
                return Selected(rows=pack(self._db.execute(*statement_for(self._db, find)).fetchall()))
        return None

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db = None
