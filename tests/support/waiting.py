"""Tests wait on conditions. The timeouts are long because they bound only a failure."""

import asyncio
import time
from pathlib import Path

QUORUM_TIMEOUT = "3s"
"""For the lab, whose three servers share this machine's cores and disk, and so stall for longer than real ones."""


def wait_for(condition, what="the condition", timeout=30):
    """Returns the first true value of `condition()`.

    The pauses grow, and further after a costly look such as a command, which would take the CPU from what it waits for.
    """
    began = asked = time.monotonic()
    while not (value := condition()):
        now = time.monotonic()
        assert now < began + timeout, f"Waited {timeout} s for {what}; last got {value!r}"
        time.sleep(min(0.01 + (now - began) / 2, max(0.25, 4 * (now - asked)), 3))
        asked = time.monotonic()
    return value


async def wait_for_async(condition, what="the condition", timeout=30):
    """The same, where `condition` returns an awaitable."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := await condition()):
        assert time.monotonic() < deadline, f"Waited {timeout} s for {what}; last got {value!r}"
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return value


def is_running(pid):
    """A zombie is not: in a container, nothing may ever reap it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False
