"""Copies of stopped stores, which are the way back from an upgrade that migrates them.

It runs on a server as the swarm's user: `python -m swarmctl.fleet.machine.stores FOLDERS ACTION REPLICA...`.
Each action can be cut short and repeated.
"""

import argparse
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from swarmctl.model.removal import REMOVED_MARK
from swarmctl.replica.fsync import full_fsync

_COPY, _DRAFT = "before-upgrade", ".before-upgrade"
_DATABASES = [f"{name}.sqlite3{suffix}" for name in ("store", "contention") for suffix in ("", "-wal", "-shm")]
_SPARE_BYTES = 16 << 20


def measure(data: Path, homes: list[Path]) -> int:
    """The size of the stores. A copy takes as much again, and so may the migration's journal."""
    size = sum(_size(home) for home in homes)
    needed, free = 2 * size + _SPARE_BYTES, shutil.disk_usage(data).free + sum(_size(home / _COPY) for home in homes)
    if free < needed:
        sys.exit(
            f"The upgrade keeps a copy of each store, and needs {needed >> 20:,} MiB in {data}, where {free >> 20:,} "
            "are free. Free some space, then run `swarmctl up` again."
        )
    return size


def save(home: Path, witness: Path) -> None:
    discard(home)
    (draft := home / _DRAFT).mkdir(parents=True)
    for source in (*(home / name for name in _DATABASES), witness):
        if source.exists():
            _flush(shutil.copy(source, draft / source.name))
    _flush(draft)
    draft.rename(home / _COPY)
    _flush(home)


def put_back(home: Path, witness: Path) -> None:
    """The witness too, or the store would pass for an old copy. It is none: a held replica acknowledges nothing."""
    if (copy := home / _COPY).is_dir():
        for name in _DATABASES:
            (home / name).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                os.link(copy / name, home / name)  # which takes no room
        _flush(home)
        witness.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.copy(copy / witness.name, witness)
    discard(home)


def discard(home: Path) -> None:
    shutil.rmtree(home / _DRAFT, ignore_errors=True)
    with suppress(FileNotFoundError):
        (home / _COPY).rename(home / _DRAFT)  # first, so that half a copy is never taken for a whole one
        _flush(home)
        shutil.rmtree(home / _DRAFT)


def _size(folder: Path) -> int:
    total = 0
    for name in _DATABASES:
        with suppress(FileNotFoundError):
            total += (folder / name).stat().st_size
    return total


def _flush(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        full_fsync(descriptor)
    finally:
        os.close(descriptor)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m swarmctl.fleet.machine.stores")
    for folder in ("--config", "--data", "--runtime"):
        parser.add_argument(folder, type=Path, required=True)
    parser.add_argument("action", choices=["measure", "save", "put-back", "discard", "rejoin"])
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    homes = [options.data / name for name in options.names]
    try:
        if options.action == "measure":
            print(measure(options.data, homes))
        elif options.action == "rejoin":
            (options.data / REMOVED_MARK).unlink(missing_ok=True)
        elif options.action == "discard":
            for home in homes:
                discard(home)
        else:
            for home in homes:
                (save if options.action == "save" else put_back)(home, options.runtime / f"{home.name}.witness")
    except OSError as error:
        sys.exit(f"Can't write {error.filename or options.data}: {error.strerror}. Free some space, or mend the disk.")


if __name__ == "__main__":
    main()
