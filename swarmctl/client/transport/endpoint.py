"""Where a replica is, what it takes to be let in, and what goes to and fro."""

import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import field
from typing import TYPE_CHECKING

from swarmctl.model.encoding.frozen import frozen

if TYPE_CHECKING:
    import asyncio

from swarmctl.model import limits
from swarmctl.model.encoding.records import decoder
from swarmctl.model.errors import AccessDenied, LimitExceeded, Unavailable
from swarmctl.protocol.wire.frames import Frame, checked, frame
from swarmctl.protocol.wire.handshake import AGENT, DEPUTY, NONCE_BYTES, OPERATOR, Caller, http_token, raise_if_refused
from swarmctl.protocol.wire.requests import Reply, Request


class _PatientCaller(Caller):
    """Takes a refusal at the handshake for a replica that is away, so that the client looks it up and tries again.

    While an agent moves or the secret changes, a server's files and its replicas disagree for a moment, either way
    round. Nothing has been sent yet, so trying again is safe. A refusal that lasts is raised at the client's timeout.
    """

    def accept(self, message: Frame) -> bytes:
        try:
            return super().accept(message)
        except AccessDenied as refusal:
            raise Unavailable(str(refusal)) from None


@frozen
class Endpoint:
    host: str
    port: int
    swarm_id: str
    replica: str
    secret: str = field(repr=False)
    """The swarm's, unless `is_token`."""
    is_token: bool = False
    as_deputy: bool = False
    """The operator only borrows the agent's name, and is not bound by its scope."""
    socket_file: str | None = None
    """Its Unix socket, if it is on this machine."""
    may_be_stale: bool = False
    """It was read from the servers' configuration, which `up` may be changing, and is read anew at each attempt."""

    def caller(self, agent: str | None) -> Caller:
        role = OPERATOR if agent is None else DEPUTY if self.as_deputy else AGENT
        key = http_token(self.secret, agent) if agent and role == AGENT and not self.is_token else self.secret
        kind = _PatientCaller if self.may_be_stale else Caller
        return kind(self.swarm_id, role, agent or "", self.replica, key, os.urandom(NONCE_BYTES))

    def connect_locally(self) -> socket.socket | None:
        """None if the port must do, which takes a fifth longer for each request."""
        if self.socket_file is None:
            return None
        sock = socket.socket(socket.AF_UNIX)
        sock.setblocking(False)
        try:
            sock.connect(self.socket_file)
        except OSError:
            sock.close()
            return None
        return sock

    def unreachable(self, error: BaseException) -> Unavailable:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number).lower() if number > 0 else str(error)
        return Unavailable(f"{self.replica} can't be reached ({reason or 'no answer in time'}).")

    def not_a_replica(self) -> Unavailable:
        return self.unreachable(ConnectionError("another program answers on its port"))


Locate = Callable[[], Endpoint]
"""Asked again before each reconnection, because ports, tunnels and the secret can change. It may block."""
Connect = Callable[["asyncio.Protocol"], Awaitable[None]]
"""Connects to a replica by other means than a socket to its endpoint. It raises OSError."""

_reply = decoder(Reply)


def framed(number: int, request: Request[object], limit: int = limits.REQUEST_BYTES) -> bytes:
    data = frame((number, request))
    if len(data) > limit:
        raise LimitExceeded(
            f"The request takes {len(data):,} bytes, and the limit is {limit:,}. "
            "Send smaller batches, and delete a very large key without a context."
        )
    return data


def reply_in(message: Frame) -> Reply:
    raise_if_refused(message)
    reply: Reply = checked(_reply, message, "reply")
    return reply
