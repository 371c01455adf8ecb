"""Ctrl-C and SIGTERM: a command gets a moment to clean up, and then ends whether it has or not."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

GRACE_SECONDS = 1.7
"""Leaves time to exit within the 2 s that we promise."""


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which typer would catch, losing which signal it was."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


_received: int | None = None
_received_at = 0.0
_cancel: Callable[[], object] | None = None
_has_deadline = True


def install() -> None:
    signal.signal(signal.SIGINT, _on_signal)
    signal.signal(signal.SIGTERM, _on_signal)


def raise_if_received() -> None:
    if _received is not None:
        raise Interrupted(_received)


@contextmanager
def delivered_by(cancel: Callable[[], object] | None) -> Iterator[None]:
    """Within the block a signal calls `cancel`; with None it raises Interrupted on the spot, as it does by default."""
    global _cancel
    outer, _cancel = _cancel, cancel
    try:
        yield
    finally:
        _cancel = outer


def lift_deadline() -> None:
    """For a clean-up that must finish, however long it takes. A second signal ends it."""
    global _has_deadline
    _has_deadline = False


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _received, _received_at
    if _received is not None:
        # One that comes sooner is a double tap, or the first again from a wrapper that passes signals on.
        if time.monotonic() > _received_at + GRACE_SECONDS:
            _exit_now(number)
        return
    _received, _received_at = number, time.monotonic()
    if _has_deadline:
        deadline = threading.Timer(GRACE_SECONDS, _exit_now, [number])
        deadline.daemon = True
        deadline.start()
    if _cancel is None:
        raise Interrupted(number)
    _cancel()


def _exit_now(number: int) -> None:
    """Replicas and agents are daemons, not our children, and run on."""
    import psutil

    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.kill()
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # A spinner hides the cursor.
    os._exit(128 + number)
