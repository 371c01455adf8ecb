"""One TCP connection that carries frames. What the frames mean changes as the handshake goes on."""

from __future__ import annotations

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from swarmctl.model import limits
from swarmctl.model.errors import SwarmError
from swarmctl.protocol.wire.frames import Frame, FrameReader
from swarmctl.replica.sharing import pieces

_SECONDS_PER_TURN = 0.01
"""What one connection gets before the others have their turn."""
_UNACKNOWLEDGED_MILLISECONDS = 5000
"""After a partition, TCP may wait a minute to retransmit. A new connection works at once."""


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.reader = FrameReader(limits.GREETING_BYTES)
        self.on_message: Callable[[Frame], None] = lambda message: None
        self.on_error: Callable[[SwarmError], None] = lambda error: None
        self.on_close: Callable[[], None] = lambda: None
        self.is_open = False
        self.is_saturated = False
        """Set by the owner, to take no more messages until it calls `resume`."""
        self.stops_when_backed_up = False
        self._is_backed_up = False
        self._is_paused = False
        self._unsent: deque[memoryview] = deque()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_open = cast(asyncio.Transport, transport), True

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self._unsent.clear()
        self.reader = FrameReader(0)  # half a frame may be large, and our callbacks keep us in a cycle for a while
        self.on_close()

    def data_received(self, data: bytes) -> None:
        self.reader.feed(data)
        self._take_messages()

    def pause_writing(self) -> None:
        self._is_backed_up = self.stops_when_backed_up

    def resume_writing(self) -> None:
        self._is_backed_up = False
        if self._unsent:
            asyncio.get_running_loop().call_soon(self._send_on)
        self.resume()

    def resume(self) -> None:
        if self._is_paused:
            asyncio.get_running_loop().call_soon(self._take_messages)

    def send(self, data: bytes) -> None:
        if self._unsent:
            self._unsent += pieces(data)
        elif self.is_open and not self.transport.is_closing():
            self.transport.write(data)

    def send_shared(self, data: bytes) -> None:
        """Without copying it. Only with `stops_when_backed_up`."""
        if self.is_open:
            self._unsent += pieces(data)
            self._send_on()

    def close(self) -> None:
        """Sends what is queued first."""
        self.is_open = self.stops_when_backed_up = self._is_backed_up = False
        self._send_on()
        self.transport.close()

    def abort(self) -> None:
        self.is_open = False
        self.transport.abort()

    def detect_silence(self, *, quickly: bool) -> None:
        sock = self.transport.get_extra_info("socket")
        with suppress(OSError, AttributeError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120)
            if quickly:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MILLISECONDS)

    def _send_on(self) -> None:
        while self._unsent and not (self._is_backed_up or self.transport.is_closing()):
            self.transport.write(self._unsent.popleft())

    def _take_messages(self) -> None:
        turn_ends, taken = None, 0
        try:
            while self.is_open:
                if self.is_saturated or self._is_backed_up:
                    self._pause()
                    return
                if (message := self.reader.next()) is None:
                    break
                self.on_message(message)
                if (taken := taken + 1) > 1:
                    turn_ends = turn_ends or time.monotonic() + _SECONDS_PER_TURN
                    if time.monotonic() > turn_ends:
                        self._pause()
                        self.resume()
                        return
        except SwarmError as error:
            self.on_error(error)
            self.close()
        if self._is_paused and self.is_open:
            self._is_paused = False
            self.transport.resume_reading()

    def _pause(self) -> None:
        if not self._is_paused and self.is_open:
            self._is_paused = True
            self.transport.pause_reading()
