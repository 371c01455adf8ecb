"""Sockets that the helper holds for the operator, by number: the far ends of tunnels, and listeners for trials."""

import contextlib
import itertools
import socket

from swarmctl.fleet.machine.calls import CallFailed
from swarmctl.fleet.remote.helper.layout import Layout

CHUNK_BYTES = 1 << 20
DIAL_SECONDS = 5

_open: dict[int, socket.socket] = {}
_numbers = itertools.count(1)


def dial(_: Layout, host: str, port: int) -> int:
    try:
        connection = socket.create_connection((host, port), DIAL_SECONDS)
    except OSError as error:
        raise CallFailed((error.strerror or "no answer in time").lower()) from None
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _open[number := next(_numbers)] = connection
    return number


def listen(_: Layout, host: str, port: int) -> int:
    """For a trial of a link. The kernel completes each connection, and none is served."""
    _open[number := next(_numbers)] = socket.create_server((host, port))
    return number


def receive(_: Layout, number: int) -> bytes:
    """Waits for something; empty at the end."""
    connection = _open.get(number)
    return connection.recv(CHUNK_BYTES) if connection else b""


def send(_: Layout, number: int, data: bytes) -> None:
    if connection := _open.get(number):
        connection.sendall(data)


def close(_: Layout, number: int) -> None:
    # Shutting down wakes a thread that waits in `receive`. The descriptor closes when that thread lets go of it.
    if connection := _open.pop(number, None):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def close_all(layout: Layout) -> None:
    for number in list(_open):
        close(layout, number)
