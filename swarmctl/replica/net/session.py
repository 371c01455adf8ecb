"""An admitted client's connection: requests in, and replies out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from swarmctl.model import limits
from swarmctl.model.errors import ProtocolError, SwarmError
from swarmctl.protocol.wire.frames import Failure, Frame, frame, head_size
from swarmctl.protocol.wire.handshake import DEPUTY, OPERATOR, Hello
from swarmctl.protocol.wire.requests import Reply, Request, decode_request, writes_in
from swarmctl.replica.driver import Driver
from swarmctl.replica.net.connection import Connection
from swarmctl.replica.sharing import PIECE_BYTES, shared

AskProcess = Callable[[Request[object]], Awaitable[object] | None]
"""For the operator's requests that the process answers. It gives None for those that are the node's."""


class Session:
    def __init__(self, connection: Connection, caller: Hello, driver: Driver, ask_process: AskProcess) -> None:
        self.connection = connection
        self._agent = agent = None if caller.role == OPERATOR else caller.name
        self._is_deputy = caller.role == DEPUTY
        self._driver = driver
        self._ask_process = ask_process
        self._share = driver.shares[agent]
        self._open_weight = 0.0
        self._is_in_line = False
        self._tasks: set[asyncio.Task[None]] = set()
        connection.reader.limit = limits.REQUEST_BYTES if agent else limits.FRAME_BYTES  # a restore brings whole slots
        connection.stops_when_backed_up = True
        connection.on_message = self._on_request
        connection.detect_silence(quickly=False)

    def ended(self, asked: _SessionAsker) -> None:
        self._open_weight -= asked.weight
        if asked.writes:
            self._share.give_back(asked.writes)
        if self.connection.is_saturated:
            self._read_on()

    def _on_request(self, message: Frame) -> None:
        """A runaway client is not refused. We stop reading, and TCP makes it wait."""
        if len(message) != 2 or type(number := message[0]) is not int:
            raise ProtocolError("A request is (number, request).")
        try:
            request = decode_request(message[1])
        except SwarmError as error:
            self.connection.send(frame(Reply(number, Failure.of(error), None)))
            return
        asked = _SessionAsker(self, number, request)
        if asked.writes and self._share.is_spent:
            self._is_in_line = self.connection.is_saturated = True
            self._share.line.append(lambda: self._take_turn(asked, request))
        else:
            self._start(asked, request)

    def _take_turn(self, asked: _SessionAsker, request: Request[object]) -> None:
        self._is_in_line = False
        if self.connection.is_open:
            self._start(asked, request)
            self._read_on()

    def _read_on(self) -> None:
        if not self._is_in_line and self._open_weight < limits.REQUESTS_PER_CONNECTION:
            self.connection.is_saturated = False
            self.connection.resume()

    def _start(self, asked: _SessionAsker, request: Request[object]) -> None:
        self._open_weight += asked.weight
        self._share.open += asked.writes
        self.connection.is_saturated = self._open_weight >= limits.REQUESTS_PER_CONNECTION
        if self._agent is None and (work := self._ask_process(request)):
            self._tasks.add(task := asyncio.create_task(asked.answer_with(work)))
            task.add_done_callback(self._tasks.discard)
        else:
            self._driver.request(asked, self._agent, request, as_deputy=self._is_deputy)


class _SessionAsker:
    __slots__ = ("_number", "_session", "weight", "writes")

    def __init__(self, session: Session, number: int, request: Request[object]) -> None:
        self._session = session
        self._number = number
        self.weight = request.weight
        self.writes = writes_in(request)

    def answer(self, error: SwarmError | None, result: object) -> None:
        connection = self._session.connection
        data = frame(reply := (self._number, None if error is None else Failure.of(error), result))
        if len(data) <= PIECE_BYTES:
            connection.send(data)
        else:
            connection.send(data[: (head := head_size(reply))])
            connection.send_shared(shared(data[head:]))
        self._session.ended(self)

    async def answer_with(self, work: Awaitable[object]) -> None:
        try:
            self.answer(None, await work)
        except SwarmError as error:
            self.answer(error, None)

    def abandon(self) -> None:
        self._session.connection.close()
        self._session.ended(self)
