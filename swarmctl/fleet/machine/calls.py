"""How a function is run on a server, for the operator: the part that local and real servers share.

Such a function is a method of `Machine`, or is defined at the top of a module and takes the machine first. It blocks,
and has a thread to itself. Its annotations are its wire format: arguments and results are what
`model/encoding/records.py` can decode, and the result and one argument may be `bytes`.

A generator is a *stream*. The operator asks for each item, so nothing is read ahead and nothing piles up; an item that
holds many lines spares round trips. A thread can't be interrupted, so a stream never waits longer than `POLL_SECONDS`:
it yields an empty item instead, which is not passed on. That is when it can be closed, and its `finally` runs.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
POLL_SECONDS = 0.1


class CallFailed(Exception):
    """Its text is shown to the user, after the server's name."""


def bind(function: Callable[..., Any], machine: object) -> Callable[..., Any]:
    """A method is looked up on the machine, so that `Machine.observe` runs this kind of machine's own."""
    is_method = "." in function.__qualname__
    bound: Callable[..., Any] = getattr(machine, function.__name__) if is_method else partial(function, machine)
    return bound


class OpenStream(Generic[T]):
    """A stream that one thread can close while another waits for its next item."""

    def __init__(self, items: Generator[T, None, None]) -> None:
        self._items = items
        self._running = threading.Lock()
        self._is_closed = False

    def take(self) -> T | None:
        """None at the end."""
        with self._running:
            for item in self._items:
                if item or self._is_closed:
                    return item or None
        return None

    def close(self) -> None:
        self._is_closed = True
        with self._running:
            self._items.close()


def output_of(process: subprocess.Popen[bytes]) -> Generator[bytes, None, None]:
    """A stream of what it prints, until it has ended. Closing it early kills the process group that it must lead."""
    assert process.stdout
    readable = select.poll()
    readable.register(process.stdout, select.POLLIN)
    with process:
        try:
            while True:
                if not readable.poll(POLL_SECONDS * 1000):
                    yield b""
                elif chunk := os.read(process.stdout.fileno(), 1 << 20):
                    yield chunk
                else:
                    break
            while process.returncode is None:  # it may have closed its output, and still be working
                try:
                    process.wait(POLL_SECONDS)
                except subprocess.TimeoutExpired:
                    yield b""
        except BaseException:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
