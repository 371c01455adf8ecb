"""The store's file: opening it, and what to do when it is full, changed, moved or corrupt."""

from __future__ import annotations

import logging
import os
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from typing import Literal

from swarmctl.model.errors import StorageFailed
from swarmctl.replica.fsync import full_fsync
from swarmctl.replica.storage import checksums, schema
from swarmctl.replica.storage.migration import migrate
from swarmctl.replica.storage.schema import FileMoved, RowsDamaged, StoreCorrupt
from swarmctl.replica.storage.store import Store
from swarmctl.replica.storage.witness import Witness

STORE_TROUBLE = (sqlite3.Error, OSError, RowsDamaged, StoreCorrupt, FileMoved, UnicodeDecodeError)
"""The last is what sqlite3 raises when SQLite's complaint quotes a garbled schema."""
_SUFFIXES = ("", "-wal", "-shm")
_WRITE_VERSION = 18
"""An offset in SQLite's header."""
_SIGNS_OF_CORRUPTION = ("no such ", "table ", "ON CONFLICT clause", "unsupported file format", "Could not decode")
_DISK_FAILURES = ("database or disk is full", "disk I/O error")
_PAGE = bytes(4096)
_SHARED_WAL_PAGES = 1500
"""A checkpoint holds every agent up for three fsyncs, so a replica that serves many has fewer."""

_logger = logging.getLogger(__name__)


class StoreFile:
    def __init__(self, path: Path, witness: Witness, swarm_id: str, random: Random, *, is_shared: bool = False) -> None:
        self.path = path
        self._is_shared = is_shared
        self._witness = witness
        self._swarm_id = swarm_id
        self._random = random
        self._db: sqlite3.Connection | None = None
        self._data_version: object = None
        self._wal = Path(f"{path}-wal")
        self._folder = _inodes(path.parent)
        self._wal_descriptor = -1
        self._files: list[int | None] = []
        self.damage_found = 0
        """Since the process started."""

    def open(self, trouble: BaseException | None = None) -> Store:
        """Open the store, or open it again after it raised `trouble`. One thread at a time may use it."""
        for _ in range(4):
            try:
                error = None if trouble is None else self._deal_with(trouble)
                store = Store(
                    self._connection(), self._witness, self._swarm_id, self._random, is_shared=self._is_shared
                )
            except STORE_TROUBLE as further:
                trouble = further
            else:
                store.error = error
                return store
        raise StorageFailed(f"{self.path} can't be opened: {trouble}. Check its disk's space and its permissions.")

    def sync(self) -> None:
        """Make every commit so far outlast a power cut. Any thread may call it."""
        try:
            full_fsync(self._wal_descriptor)
        except OSError as error:
            # The kernel may now take unwritten pages for written, so no later fsync of these files proves anything.
            self._files = []
            raise FileMoved(f"the store's files failed an fsync ({error.strerror})") from None

    def check_untouched(self) -> None:
        """Raises one of STORE_TROUBLE if another program has moved the files or written to them."""
        if _inodes(self.path, self._wal) != self._files:
            raise FileMoved("the store's files were removed or replaced while in use")
        if self._db and self._db.execute("PRAGMA data_version").fetchone() != self._data_version:
            raise RowsDamaged("another program wrote to the store")

    def check_room(self, size: int) -> None:
        """Raises OSError unless the disk takes so many bytes. Tried in the store, they would swell it and its WAL."""
        with tempfile.TemporaryFile(dir=self.path.parent) as scratch:
            scratch.write(bytes(size))

    def disk_bytes(self) -> int:
        total = 0
        for path in self.path.parent.glob("*.sqlite3*"):
            with suppress(OSError):
                total += path.stat().st_size
        return total

    def wal_bytes(self) -> int:
        try:
            return self._wal.stat().st_size
        except OSError:
            return 0

    def connect_again(self, mode: Literal["ro", "rw"]) -> sqlite3.Connection:
        """Beside the store's own connection. It must change no row, or the store would take that for damage."""
        return sqlite3.connect(f"{self.path.resolve().as_uri()}?mode={mode}", uri=True, isolation_level=None)

    def set_checkpoints(self, *, are_automatic: bool) -> None:
        """Whether a commit that finds the WAL full moves it into the file."""
        pages = _SHARED_WAL_PAGES if self._is_shared else schema.WAL_PAGES
        if self._db:
            self._db.execute(f"PRAGMA wal_autocheckpoint = {pages if are_automatic else 0}")

    def disk_free_bytes(self) -> int:
        try:
            disk = os.statvfs(self.path.parent)
        except OSError:
            return 0
        return disk.f_bavail * disk.f_frsize

    def close(self) -> None:
        if self._db:
            db, self._db = self._db, None
            db.close()
            os.close(self._wal_descriptor)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._check_head()
            db = sqlite3.connect(self.path, isolation_level=None, timeout=0.5, check_same_thread=False)
            try:
                schema.prepare(db, self._swarm_id)
                migrate(db, self._swarm_id)
                self._data_version = db.execute("PRAGMA data_version").fetchone()
                db.execute("PRAGMA synchronous = NORMAL")  # a commit only writes to the WAL, and `sync` does the rest
                # A statement of many rows then needs no temporary file for its undo. This comes after the migration,
                # whose VACUUM would otherwise copy the whole store into memory.
                db.execute("PRAGMA temp_store = MEMORY")
                if self._is_shared:
                    db.execute(f"PRAGMA wal_autocheckpoint = {_SHARED_WAL_PAGES}")
                self._wal_descriptor = os.open(self._wal, os.O_RDONLY)
            except BaseException:
                db.close()
                raise
            self._db, self._files = db, _inodes(self.path, self._wal)
            self._lay_out_wal()
            self.sync()  # the last process may have died before its own
        elif self._db.in_transaction:
            self._db.execute("ROLLBACK")
        return self._db

    def _lay_out_wal(self) -> None:
        """An fsync that grows a file takes four times as long as one that overwrites. SQLite ignores the zeros."""
        with suppress(OSError), open(os.open(self._wal, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as wal:
            # A page at a time, or the kernel would cache it in large pieces and write all of one for each commit.
            for _ in range(wal.tell(), schema.WAL_BYTES, len(_PAGE)):
                wal.write(_PAGE)

    def _check_head(self) -> None:
        """Only with no connection open: closing any descriptor of the file drops the process's locks on it."""
        head = b""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            head = file.read(_WRITE_VERSION + 1)
        if not head and self._wal.exists() and self._wal.stat().st_size:  # SQLite would delete that WAL
            raise StoreCorrupt("its file is empty or gone, and its WAL is not")
        if head[_WRITE_VERSION:] > b"\2":  # SQLite would take it for read-only
            raise StoreCorrupt("its header is garbled")

    def _deal_with(self, trouble: BaseException) -> str | None:
        """Returns why the store can't take writes, if it can't."""
        if _inodes(self.path.parent) != self._folder:  # its lock went too, so another process may own the new one
            raise StorageFailed(f"{self.path.parent} was removed or replaced while in use. Run `swarmctl up`.")
        if is_corruption(trouble):
            self._set_aside(trouble)
        elif isinstance(trouble, FileMoved):
            self._put_back(trouble)
        elif self._may_be_damaged(trouble):
            if self._is_locked():
                return f"another program has {self.path} locked. End its transaction."
            self._mend(trouble)
        elif isinstance(trouble, OSError):
            return f"{trouble.strerror}. Free some space for {trouble.filename or self.path}, or mend its disk."
        elif "readonly" in str(trouble):
            return f"{self.path} is read-only. Mend its permissions or its disk, and run `swarmctl restart`."
        elif isinstance(trouble, sqlite3.Error):
            return f"{trouble}. Free some space in {self.path.parent}, or mend its disk."
        return None

    def _may_be_damaged(self, trouble: BaseException) -> bool:
        # SQLite says "locked" when another program is writing, or wrote after our snapshot began.
        if isinstance(trouble, RowsDamaged | sqlite3.IntegrityError) or "locked" in str(trouble):
            return True
        version = self._connection().execute("PRAGMA data_version").fetchone()
        if str(trouble) in _DISK_FAILURES:  # SQLite may drop its cache then, which it counts as another's write
            self._data_version = version
        return bool(version != self._data_version)

    def _is_locked(self) -> bool:
        try:
            self._connection().execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
        return False

    def _mend(self, trouble: BaseException) -> None:
        db = self._connection()
        version = db.execute("PRAGMA data_version").fetchone()
        _logger.warning("%s; checking every row; reads and writes wait meanwhile", trouble)
        damage = checksums.mend(db)
        self._data_version = version
        self.damage_found += damage
        _logger.warning("%s", f"{damage} damaged, to be refilled from peers" if damage else "no harm was done")

    def _put_back(self, trouble: BaseException) -> None:
        """The open files still hold everything, pending writes too, which no peer could give back."""
        copy = self.path.with_name("rescue.sqlite3")
        copy.unlink(missing_ok=True)
        with closing(sqlite3.connect(copy)) as target:
            self._connection().backup(target)
        self._move_away()
        copy.rename(self.path)  # SQLite syncs the folder when it makes the new WAL
        _logger.warning("%s; they are written anew from what was open", trouble)

    def _set_aside(self, trouble: BaseException) -> None:
        name = self._move_away()
        _logger.error("the store is corrupt (%s); it is kept as %s, and peers refill a new one", trouble, name)

    def _move_away(self) -> str:
        # Renamed while still open: closing would fold the WAL into the damaged file, and remove it.
        name = f"damaged-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{self._random.getrandbits(16):04x}.sqlite3"
        for suffix in _SUFFIXES:
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(self.path.with_name(name + suffix))
        self.close()
        self.damage_found += 1
        return name


def _inodes(*paths: Path) -> list[int | None]:
    found: list[int | None] = []
    for path in paths:
        try:
            found.append(path.stat().st_ino)
        except FileNotFoundError:
            found.append(None)
    return found


def is_corruption(trouble: BaseException) -> bool:
    # Python 3.10 gives no error codes. It raises the bare DatabaseError for SQLITE_CORRUPT and SQLITE_NOTADB.
    if isinstance(trouble, sqlite3.OperationalError):
        return str(trouble).startswith(_SIGNS_OF_CORRUPTION)
    return isinstance(trouble, StoreCorrupt | UnicodeDecodeError) or type(trouble) is sqlite3.DatabaseError
