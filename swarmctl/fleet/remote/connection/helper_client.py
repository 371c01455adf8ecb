"""The operator's end of a helper."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncGenerator
from typing import Protocol, cast, get_args

from swarmctl.fleet.remote.helper.calls import LENGTHS, Call, Close, R, Receive, Reply, Request, frame
from swarmctl.fleet.remote.ssh.config import SshTarget
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.model.records import decode_as, fields_of


class Pipe(Protocol):
    """A helper's standard input and output."""

    async def read(self, size: int) -> bytes:
        """Exactly so many. At the end it raises EOFError, with the helper's last words if it had any."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class HelperClient:
    def __init__(self, server: str, target: SshTarget, pipe: Pipe) -> None:
        self.server, self.target, self._pipe = server, target, pipe
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[tuple[Reply, bytes]]] = {}
        self._last_words = ""
        self._reader = asyncio.create_task(self._read())

    @property
    def is_open(self) -> bool:
        return not self._reader.done()

    async def call(self, call: Call[R]) -> R:
        answer = self._waiting[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, call)
            reply, data = await answer
        finally:
            del self._waiting[number]
        if reply.error is not None:
            raise SwarmError(f"{self.server}: {reply.error}")
        [returns] = get_args(vars(type(call))["__orig_bases__"][0])
        return cast(R, data if returns is bytes else decode_as(returns, reply.result))

    async def lines(self, stream: int) -> AsyncGenerator[str, None]:
        """Of a stream that a call has opened. Closing the generator closes the stream."""
        try:
            rest = b""
            while chunk := await self.call(Receive(stream)):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line.decode(errors="replace")
            if rest:
                yield rest.decode(errors="replace")
        finally:
            self.close_stream(stream)

    def close_stream(self, stream: int) -> None:
        with contextlib.suppress(Unavailable):
            self._send(next(self._numbers), Close(stream))

    async def close(self) -> None:
        self._pipe.close()
        self._reader.cancel()
        await asyncio.wait([self._reader])

    def _send(self, number: int, call: Call[R]) -> None:
        if not self.is_open:
            raise self._lost()
        fields = fields_of(call)
        data = cast(bytes, fields.pop("data", b""))
        self._pipe.write(frame(Request(number, type(call).__name__, fields), data))

    async def _read(self) -> None:
        try:
            while True:
                text_length, data_length = LENGTHS.unpack(await self._pipe.read(LENGTHS.size))
                body = await self._pipe.read(text_length + data_length)
                reply = decode_as(Reply, json.loads(body[:text_length]))
                if reply.id is not None and (answer := self._waiting.get(reply.id)) and not answer.done():
                    answer.set_result((reply, body[text_length:]))
        except EOFError as end:
            self._last_words = str(end)
        finally:
            self._pipe.close()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(self._lost())

    def _lost(self) -> Unavailable:
        why = f" ({self._last_words})" if self._last_words else ""
        return Unavailable(f"{self.server}: The SSH connection was lost{why}. Check the server, then try again.")
