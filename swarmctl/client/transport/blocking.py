"""Blocking connections to one replica. Each thread takes one for the length of a request."""

from __future__ import annotations

import os
import select
import socket
import time
from contextlib import suppress

from swarmctl.api.delivery import Delivery
from swarmctl.api.plan import Call
from swarmctl.client.transport.endpoint import Endpoint, Locate, framed, reply_in
from swarmctl.model import limits
from swarmctl.model.errors import ProtocolError, SwarmError, Unavailable
from swarmctl.protocol.wire.frames import Frame, FrameReader, frame
from swarmctl.protocol.wire.requests import Reply

_CONNECT_TIMEOUT = 5.0
_MOST_IDLE = 32
_CHECK_IF_IDLE_FOR = 0.005
"""A busy client is spared the system call."""


def _connect_by_tcp(endpoint: Endpoint, timeout: float) -> socket.socket:
    sock = socket.create_connection((endpoint.host, endpoint.port), min(timeout, _CONNECT_TIMEOUT))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


class _Connection:
    def __init__(self, endpoint: Endpoint, agent: str, timeout: float) -> None:
        self.endpoint = endpoint
        self._reader = FrameReader(limits.GREETING_BYTES)
        try:
            self.socket = endpoint.connect_locally() or _connect_by_tcp(endpoint, timeout)
        except OSError as error:
            raise endpoint.unreachable(error) from None
        try:
            caller = endpoint.caller(agent)
            challenge = self.exchange(frame(caller.hello), timeout)
            self.lineage = caller.accept(self.exchange(frame(caller.prove(challenge)), timeout))
        except ProtocolError:
            self.socket.close()
            raise endpoint.not_a_replica() from None
        except BaseException:
            self.socket.close()
            raise
        self._reader.limit = limits.FRAME_BYTES
        self.used_at = time.monotonic()

    def has_ended(self) -> bool:
        """A write sent on a connection that had died while idle would be in doubt for no reason."""
        if time.monotonic() - self.used_at < _CHECK_IF_IDLE_FOR:
            return False
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(0))

    def exchange(self, data: bytes, timeout: float) -> Frame:
        try:
            self.socket.settimeout(max(timeout, 0.001))
            self.socket.sendall(data)
            while True:
                if not (received := self.socket.recv(64 * limits.KIB)):
                    raise ConnectionError("it hung up")
                self._reader.feed(received)
                if message := self._reader.next():
                    return message
        except OSError as error:
            raise self.endpoint.unreachable(error) from None


class Pool:
    def __init__(self, agent: str, locate: Locate, timeout: float) -> None:
        self._agent = agent
        self._locate = locate
        self._timeout = timeout
        self._idle: list[_Connection] = []
        self._busy: set[_Connection] = set()
        self._process = os.getpid()
        self._has_ever_connected = False
        self.is_closed = False

    def call(self, call: Call) -> object:
        delivery = Delivery(call, self._timeout, time.monotonic())
        while True:
            try:
                error, result = delivery.outcome(self._try(delivery))
            except Unavailable as failure:
                if self.is_closed:
                    raise delivery.given_up(SwarmError("The client was closed.")) from None
                self._close_idle()  # they are most likely broken too
                time.sleep(delivery.pause_after(failure, time.monotonic(), has_ever_connected=self._has_ever_connected))
            else:
                if error:
                    raise error
                return result

    def close(self) -> None:
        """Requests under way in other threads end with an error."""
        self.is_closed = True
        self._close_idle()
        for connection in list(self._busy) if self._process == os.getpid() else ():
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def _try(self, delivery: Delivery) -> Reply:
        connection = self._take(delivery.deadline - time.monotonic())
        self._busy.add(connection)
        is_reusable = False
        try:
            if self.is_closed:
                raise Unavailable
            data = framed(0, delivery.request())
            delivery.sent_to(connection.lineage)
            reply = reply_in(connection.exchange(data, delivery.deadline - time.monotonic()))
            is_reusable = len(self._idle) < _MOST_IDLE and not self.is_closed
            return reply
        finally:
            self._busy.discard(connection)
            if is_reusable:
                connection.used_at = time.monotonic()
                self._idle.append(connection)
            else:
                connection.socket.close()

    def _take(self, timeout: float) -> _Connection:
        if self.is_closed:
            raise SwarmError("The client is closed. Connect again.")
        if self._process != os.getpid():  # a forked child must not read its parent's replies
            self._close_idle()
            self._busy, self._process = set(), os.getpid()
        with suppress(IndexError):
            while (connection := self._idle.pop()).has_ended():
                connection.socket.close()
            return connection
        connection = _Connection(self._locate(), self._agent, max(timeout, 0.001))
        self._has_ever_connected = True
        return connection

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().socket.close()
