"""Finds and stops detached processes by the lock that each holds. A pid alone could be somebody else's by now."""

import asyncio
import fcntl
import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from swarmctl.model.errors import SwarmError


def holder_of(lock: Path) -> int | None:
    try:
        with lock.open("rb", buffering=0) as file:
            # A process that has only just taken its lock is about to write its pid.
            for _ in range(100):
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return None
                if (pid := os.pread(file.fileno(), 20, 0).strip()).isdigit() and int(pid) > 1:
                    return int(pid)
                time.sleep(0.01)
    except (FileNotFoundError, NotADirectoryError):
        return None
    raise SwarmError(f"A process holds {lock}, but has not written its pid there. Find it with `fuser`, and end it.")


async def stop_holders(locks: Iterable[Path], grace: float) -> None:
    await asyncio.to_thread(end_holders, locks, grace, threading.Event())


def end_holders(locks: Iterable[Path], grace: float, abandoned: threading.Event) -> None:
    """SIGTERM, and SIGKILL after `grace` seconds. It blocks until they are gone, or the wait is `abandoned`."""
    holders = {lock: pid for lock in locks if (pid := holder_of(lock))}
    # SIGCONT, because a suspended process would sit on its SIGTERM.
    for signals, patience in (((signal.SIGTERM, signal.SIGCONT), grace), ((signal.SIGKILL,), 10.0)):
        for pid in holders.values():
            for number in signals:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        deadline = time.monotonic() + patience
        while holders and time.monotonic() < deadline:
            if abandoned.wait(0.02):
                return  # and they keep the rest of their grace
            holders = {lock: pid for lock, pid in holders.items() if holder_of(lock) == pid}
    if holders:
        raise SwarmError(f"Process {min(holders.values())} outlives SIGKILL. It may be stuck on a failing disk.")
