"""The folder in which a server keeps its scheduled backups."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from swarmctl.model.encoding.frozen import frozen

FOLDER = "_backups"
"""Within the server's data folder."""


@frozen
class StoredBackup:
    number: int
    """Gives the order, whatever the clock has done."""
    path: str
    time: float
    size_bytes: int


def stored_backups(folder: Path) -> list[StoredBackup]:
    """Oldest first. A file of any other name is not ours, and is never deleted."""
    found = []
    for path in folder.glob("*.backup"):
        if named := re.fullmatch(r"([0-9]{6,12})-[0-9-]{17}", path.stem):
            with suppress(OSError):
                found.append(StoredBackup(int(named[1]), str(path), path.stat().st_mtime, path.stat().st_size))
    return sorted(found, key=lambda backup: backup.number)
