"""One copy in memory of a large reply, however many clients are being sent it."""

from __future__ import annotations

from collections import deque

from swarmctl.model.limits import KIB

PIECE_BYTES = 64 * KIB
"""A transport copies what it can't send at once, so anything larger is handed to it a piece at a time."""

_recent: deque[bytes] = deque(maxlen=4)


def shared(data: bytes) -> bytes:
    """Equal to `data`, and if that is large, perhaps the very object that others were given."""
    if len(data) <= PIECE_BYTES:
        return data
    for earlier in _recent:
        if earlier == data:
            return earlier
    _recent.appendleft(data)
    return data


def pieces(data: bytes) -> list[memoryview]:
    view = memoryview(data)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]
