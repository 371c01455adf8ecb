"""The streams that calls have opened, by number. The operator reads and closes them with further calls."""

import itertools
from collections.abc import Generator

from swarmctl.fleet.machine.calls import OpenStream
from swarmctl.fleet.remote.helper.layout import Layout

_open: dict[int, OpenStream[object]] = {}
_numbers = itertools.count(1)


def add(items: Generator[object, None, None]) -> int:
    _open[number := next(_numbers)] = OpenStream(items)
    return number


def take(_: Layout, number: int) -> object:
    """Waits for the next item. None at the end."""
    stream = _open.get(number)
    return stream.take() if stream else None


def close(_: Layout, number: int) -> None:
    if stream := _open.pop(number, None):
        stream.close()


def close_all(layout: Layout) -> None:
    for number in list(_open):
        close(layout, number)
