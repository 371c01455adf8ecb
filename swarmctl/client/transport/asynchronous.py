"""One asyncio connection to a replica, shared by any number of requests, and made anew when it breaks."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import cast

from swarmctl.api.delivery import Delivery
from swarmctl.api.plan import Apply, Call, Emit, Finished, Pause, Plan, T, advance
from swarmctl.client.transport.endpoint import Connect, Endpoint, Locate, framed, reply_in
from swarmctl.model import limits
from swarmctl.model.errors import InvalidInput, ProtocolError, SwarmError, Unavailable
from swarmctl.protocol.wire.frames import Frame, FrameReader, frame
from swarmctl.protocol.wire.requests import CheckAlive, Reply

_CHECK_DEADLINES_EVERY = 0.25


async def on_own_thread(work: Callable[[], T]) -> T:
    """Not in asyncio's pool, which an agent's blocking tools may have filled."""
    thread = ThreadPoolExecutor(1, "swarmctl")
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, work)
    finally:
        thread.shutdown(wait=False)


class _AsyncConnection(asyncio.Protocol):
    def __init__(self, endpoint: Endpoint, agent: str | None) -> None:
        self._endpoint = endpoint
        self._caller = endpoint.caller(agent)
        self._loop = asyncio.get_running_loop()
        self._reader = FrameReader(limits.GREETING_BYTES)
        self._transport: asyncio.Transport | None = None
        self._is_challenged = False
        self._waiting: dict[int, tuple[asyncio.Future[Reply], float]] = {}
        self._last_number = 0
        self._check: asyncio.TimerHandle | None = None
        self._request_limit = limits.REQUEST_BYTES if agent else limits.FRAME_BYTES
        self.handshake: asyncio.Future[SwarmError | None] = self._loop.create_future()
        self.lineage = b""
        self.is_ready = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(frame(self._caller.hello))

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(self._endpoint.unreachable(exc or ConnectionError("it hung up")))

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while message := self._reader.next():
                if not self.is_ready:
                    self._shake_hands(message)
                    continue
                reply = reply_in(message)
                if (waiting := self._waiting.pop(reply.number, None)) and not waiting[0].done():
                    waiting[0].set_result(reply)
        except SwarmError as error:
            self.fail(self._endpoint.not_a_replica() if type(error) is ProtocolError and not self.is_ready else error)

    def send(self, delivery: Delivery) -> asyncio.Future[Reply]:
        if not self.is_ready or self._transport is None or self._transport.is_closing():
            raise self._endpoint.unreachable(ConnectionError("it hung up"))
        self._last_number += 1
        self._transport.write(framed(self._last_number, delivery.request(), self._request_limit))
        delivery.sent_to(self.lineage)
        reply = self._loop.create_future()
        self._waiting[self._last_number] = (reply, delivery.deadline)
        if self._check is None:  # one timer for all: a timer each would cost as much as the rest of a request
            self._check = self._loop.call_later(_CHECK_DEADLINES_EVERY, self._check_deadlines)
        return reply

    def fail(self, error: SwarmError) -> None:
        self.is_ready = False
        if self._transport:
            self._transport.abort()
        if self._check:
            self._check.cancel()
        if not self.handshake.done():
            self.handshake.set_result(error)
        waiting, self._waiting = self._waiting, {}
        for reply, _ in waiting.values():
            if not reply.done():
                reply.set_exception(type(error)(str(error)))

    def abandon(self) -> None:
        """Hang up without the event loop."""
        if self._transport and (sock := self._transport.get_extra_info("socket")):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _shake_hands(self, message: Frame) -> None:
        if self._transport is None or self.handshake.done():
            raise ProtocolError("The replica spoke out of turn.")
        if not self._is_challenged:
            self._is_challenged = True
            self._transport.write(frame(self._caller.prove(message)))
        else:
            self.lineage, self.is_ready = self._caller.accept(message), True
            self._reader.limit = limits.FRAME_BYTES
            self.handshake.set_result(None)

    def _check_deadlines(self) -> None:
        now, self._check = time.monotonic(), None
        overdue = [number for number, (_, deadline) in self._waiting.items() if deadline <= now]
        if any(not self._waiting[number][0].done() for number in overdue):
            self.fail(self._endpoint.unreachable(TimeoutError()))  # the others are resent, on a new connection
            return
        for number in overdue:
            del self._waiting[number]
        if self._waiting:
            self._check = self._loop.call_later(_CHECK_DEADLINES_EVERY, self._check_deadlines)


async def run_plan(
    call: Callable[[Call], Awaitable[object]],
    plan: Plan[object],
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> Emit | Finished:
    """Up to its end, or to what it emits next."""
    result, error = None, None
    while True:
        step, result, error = advance(plan, result, error), None, None
        try:
            if isinstance(step, Call):
                result = await call(step)
            elif isinstance(step, Pause):
                await sleep(step.seconds)
            elif not isinstance(step, Apply):
                return step
            elif isinstance(result := step.function(step.argument), Awaitable):
                result = await result
        except (Exception, asyncio.CancelledError) as raised:  # so that the plan can give back what it holds
            error = raised


class Channel:
    def __init__(
        self, agent: str | None, where: Locate | Endpoint, timeout: float, connect: Connect | None = None
    ) -> None:
        """With no agent, it is the operator's."""
        self._agent = agent
        self._where = where
        self._connect = connect
        self._timeout = timeout
        self._connection: _AsyncConnection | None = None
        self._dialling: asyncio.Task[_AsyncConnection | SwarmError] | None = None
        self._has_ever_connected = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self.is_closed = False

    async def call(self, call: Call) -> object:
        delivery = Delivery(call, self._timeout, time.monotonic())
        self._follow_loop()
        while True:
            try:
                connection = self._connection
                if connection is None or not connection.is_ready:
                    connection = await self._connected(delivery)
                error, result = delivery.outcome(await connection.send(delivery))
            except Unavailable as failure:
                if self.is_closed:
                    raise delivery.given_up(SwarmError("The client was closed.")) from None
                if self._agent is None:  # the operator wants to know at once who is away
                    raise
                await asyncio.sleep(
                    delivery.pause_after(failure, time.monotonic(), has_ever_connected=self._has_ever_connected)
                )
            else:
                if error:
                    raise error
                return result

    async def check_alive(self) -> None:
        """A handshake shows it as well as an answer does."""
        check = Call(CheckAlive())
        self._follow_loop()
        if self._connection and self._connection.is_ready:
            await self.call(check)
        else:
            await self._connected(Delivery(check, self._timeout, time.monotonic()))

    def close(self) -> None:
        self.is_closed = True
        self._leave_closed_loop()
        if self._dialling:
            self._dialling.cancel()
        if self._connection:
            self._connection.fail(Unavailable("The client was closed."))

    def _follow_loop(self) -> None:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._leave_closed_loop()
            if self._loop is not None:
                raise InvalidInput("This client is in use on another event loop. Call `connect_async` once for each.")
            self._loop = loop

    def _leave_closed_loop(self) -> None:
        """Each `asyncio.run` has a loop of its own, and a connection dies with the one that made it."""
        if self._loop and self._loop.is_closed():
            if self._connection:
                self._connection.abandon()
            self._loop = self._connection = self._dialling = None

    async def _connected(self, delivery: Delivery) -> _AsyncConnection:
        if self.is_closed:
            raise SwarmError("The client is closed. Connect again.")
        if self._dialling is None or self._dialling.done():
            self._dialling = asyncio.create_task(self._dial())
        dialling = self._dialling
        await asyncio.wait([dialling], timeout=max(delivery.deadline - time.monotonic(), 0) + 0.05)
        if not dialling.done() or dialling.cancelled():
            name = self._where.replica if isinstance(self._where, Endpoint) else f"{self._agent}'s replica"
            raise Unavailable(f"{name} can't be reached (no answer in time).")
        if isinstance(outcome := dialling.result(), SwarmError):
            raise type(outcome)(str(outcome))
        return outcome

    async def _dial(self) -> _AsyncConnection | SwarmError:
        try:
            endpoint = self._where if isinstance(self._where, Endpoint) else await on_own_thread(self._where)
        except SwarmError as error:
            return error
        self._connection = connection = _AsyncConnection(endpoint, self._agent)

        async def connect() -> SwarmError | None:
            if self._connect:
                await self._connect(connection)
            elif sock := endpoint.connect_locally():
                await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=sock)
            else:
                await asyncio.get_running_loop().create_connection(lambda: connection, endpoint.host, endpoint.port)
            return await connection.handshake

        try:
            refusal = await asyncio.wait_for(connect(), min(self._timeout, 10.0))
        except (OSError, asyncio.TimeoutError) as error:
            connection.fail(refusal := endpoint.unreachable(error))
        self._has_ever_connected |= refusal is None
        return refusal or connection
