"""The operator's end of a helper."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import json
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Concatenate, Protocol, cast, get_args

from swarmctl.fleet.hosts.host import P, R
from swarmctl.fleet.remote.helper import streams
from swarmctl.fleet.remote.helper.machine import SystemdMachine
from swarmctl.fleet.remote.helper.wire import LENGTHS, HelperCall, HelperReply, frame, types_of
from swarmctl.fleet.remote.ssh.config import SshTarget
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.errors import SwarmError, Unavailable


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
        self._waiting: dict[int, asyncio.Future[tuple[HelperReply, bytes]]] = {}
        self._last_words = ""
        self._reader = asyncio.create_task(self._read())

    @property
    def is_open(self) -> bool:
        return not self._reader.done()

    async def call(self, function: Callable[Concatenate[SystemdMachine, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, _decoded(types_of(function)["return"], *await self._ask(function, args, kwargs)))

    async def stream(
        self, function: Callable[Concatenate[SystemdMachine, P], Iterator[R]], *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[R, None]:
        item_type = get_args(types_of(function)["return"])[0]
        number = _decoded(int, *await self._ask(function, args, kwargs))
        try:
            while (item := await self._ask(streams.take, (number,), {})) != (None, b""):
                yield _decoded(item_type, *item)
        finally:
            self.notify(streams.close, number)

    def notify(
        self, function: Callable[Concatenate[SystemdMachine, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Call it without waiting, and only if the helper is still there. For closing things."""
        with contextlib.suppress(Unavailable):
            self._send(next(self._numbers), function, args, kwargs)

    async def close(self) -> None:
        self._pipe.close()
        self._reader.cancel()
        await asyncio.wait([self._reader])

    async def _ask(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[object, bytes]:
        answer = self._waiting[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, function, args, kwargs)
            reply, data = await answer
        finally:
            del self._waiting[number]
        if reply.error is not None:
            raise SwarmError(f"{self.server}: {reply.error}")
        return reply.result, data

    def _send(
        self, number: int, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        if not self.is_open:
            raise self._lost()
        arguments, data = dict(zip(_parameters(function), args, strict=False)) | dict(kwargs), b""
        for name, value in arguments.items():
            if isinstance(value, bytes):
                arguments[name], data = None, value
        self._pipe.write(frame(HelperCall(number, function.__module__, function.__qualname__, arguments), data))

    async def _read(self) -> None:
        try:
            while True:
                text_length, data_length = LENGTHS.unpack(await self._pipe.read(LENGTHS.size))
                body = await self._pipe.read(text_length + data_length)
                reply = decode_as(HelperReply, json.loads(body[:text_length]))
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


@cache
def _parameters(function: Callable[..., object]) -> list[str]:
    """Those after the machine."""
    return list(inspect.signature(function).parameters)[1:]


def _decoded(kind: Any, result: object, data: bytes) -> Any:
    return data if kind is bytes else decode_as(kind, result)
