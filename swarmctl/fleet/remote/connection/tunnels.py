"""Connections to replicas, all through a server's one SSH connection.

The helper holds the far sockets, so they work whatever sshd's `AllowTcpForwarding` says. The operator's own take no
descriptor here, however many replicas there are. An agent's client, which may be in another thread, gets a port.
"""

import asyncio
import contextlib
import resource
from collections.abc import Awaitable, Callable, Coroutine

from swarmctl.fleet.remote.connection.helper_client import HelperClient
from swarmctl.fleet.remote.helper import sockets
from swarmctl.model.errors import SwarmError

CHUNK_BYTES = 1 << 20
LOOPBACK = "127.0.0.1"
DESCRIPTORS = 10_240
"""As many as macOS lets a process ask for. It starts one with 256, and each port in use takes three."""


class _Transport(asyncio.Transport):
    def __init__(self) -> None:
        super().__init__()
        self.outgoing = asyncio.StreamReader(CHUNK_BYTES)
        self._is_closing = False

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._is_closing:
            self.outgoing.feed_data(data)

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True
        self.outgoing.feed_eof()

    abort = close


class Tunnels:
    def __init__(self, helper: Callable[[], Awaitable[HelperClient]]) -> None:
        self._helper = helper
        self._listeners: dict[tuple[str, int], asyncio.Server] = {}
        self._opening = asyncio.Lock()
        self._carrying: set[asyncio.Task[None]] = set()

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        transport = _Transport()

        async def deliver(data: bytes) -> None:
            if not transport.is_closing():
                protocol.data_received(data)

        def end() -> None:
            transport.close()
            protocol.connection_lost(None)

        try:
            helper = await self._helper()
            far_end = await helper.call(sockets.dial, host, port)
        except SwarmError as error:
            raise ConnectionError(str(error)) from error
        protocol.connection_made(transport)
        self._start(_carry(helper, far_end, transport.outgoing, deliver), end)

    async def port_to(self, host: str, port: int) -> tuple[str, int]:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            async def deliver(data: bytes) -> None:
                writer.write(data)
                await writer.drain()

            with contextlib.suppress(SwarmError):  # the client sees its connection close, and reports the replica
                helper = await self._helper()
                await _carry(helper, await helper.call(sockets.dial, host, port), reader, deliver)

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._start(serve(reader, writer), writer.close)

        async with self._opening:
            if (host, port) not in self._listeners:
                _allow_descriptors()
                self._listeners[host, port] = await asyncio.start_server(accept, LOOPBACK, 0, limit=CHUNK_BYTES)
        return LOOPBACK, self._listeners[host, port].sockets[0].getsockname()[1]

    async def close(self) -> None:
        for listener in self._listeners.values():
            listener.close()
        self._listeners.clear()
        for task in self._carrying:
            task.cancel()
        await asyncio.gather(*self._carrying, return_exceptions=True)

    def _start(self, carrying: Coroutine[object, object, None], end: Callable[[], None]) -> None:
        self._carrying.add(task := asyncio.create_task(carrying))
        task.add_done_callback(self._carrying.discard)
        task.add_done_callback(lambda _: end())


async def _carry(
    helper: HelperClient, far_end: int, outgoing: asyncio.StreamReader, deliver: Callable[[bytes], Awaitable[None]]
) -> None:
    async def send() -> None:
        with contextlib.suppress(SwarmError, OSError):
            while data := await outgoing.read(CHUNK_BYTES):
                await helper.call(sockets.send, far_end, data)

    async def receive() -> None:
        with contextlib.suppress(SwarmError, OSError):
            while data := await helper.call(sockets.receive, far_end):
                await deliver(data)

    pumps = [asyncio.create_task(send()), asyncio.create_task(receive())]
    try:
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for pump in pumps:
            pump.cancel()
        helper.notify(sockets.close, far_end)


def _allow_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
