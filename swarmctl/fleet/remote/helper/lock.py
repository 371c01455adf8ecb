"""Keeps two commands from changing a swarm at once.

It is a `flock` held by the helper, so the kernel frees it when the helper ends, and it is never stale. A helper ends
only once its calls have, so the next command never overlaps with what an interrupted one had begun. The file's text
only says who holds it, for the refusal.
"""

import atexit
import contextlib
import fcntl
import json
import os
import time
from dataclasses import asdict, replace

from swarmctl.fleet.remote.helper.layout import Layout
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import decode_as

PATIENCE_SECONDS = 1.0
"""A command that has just ended may still be hanging up."""
LEAVER_PATIENCE_SECONDS = 600.0
"""An interrupted one may still be installing packages."""


@frozen
class LockHolder:
    who: str = "Another command"
    token: str = ""
    pid: int | None = None
    since: float | None = None
    leaving: bool = False
    """Its command has hung up, and its helper is finishing the calls under way."""


_held: list[tuple[int, LockHolder]] = []


def take(layout: Layout, who: str, token: str) -> LockHolder | None:
    """None once the command named by `token` has the lock; otherwise who has it."""
    started = time.monotonic()
    while True:
        descriptor = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), layout.lock.stat()):  # or its last holder has just removed it
                _held.append((descriptor, LockHolder(who, token, os.getpid(), time.time())))
                _describe(*_held[-1])
                atexit.register(layout.lock.unlink, missing_ok=True)
                return None
        holder = LockHolder()
        with open(descriptor) as file, contextlib.suppress(ValueError):
            holder = decode_as(LockHolder, json.load(file))
        if holder.token == token:
            return None
        if time.monotonic() - started > (LEAVER_PATIENCE_SECONDS if holder.leaving else PATIENCE_SECONDS):
            return holder
        time.sleep(0.05)


def announce_leaving() -> None:
    for descriptor, holder in _held:
        _describe(descriptor, replace(holder, leaving=True))


def _describe(descriptor: int, holder: LockHolder) -> None:
    os.ftruncate(descriptor, os.pwrite(descriptor, json.dumps(asdict(holder)).encode(), 0))
