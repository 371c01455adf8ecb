"""One HTTP/1.1 connection: a request at a time, read only as fast as it is answered."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from http import HTTPStatus
from typing import Protocol

import h11

from swarmctl.model import limits
from swarmctl.model.errors import AccessDenied, InvalidInput, LimitExceeded, SwarmError
from swarmctl.replica.http.responses import Response, refusal
from swarmctl.replica.http.service import Service
from swarmctl.replica.sharing import pieces

HEAD_BYTES = 16 * limits.KIB
"""The request line and headers, which is all that is read from a stranger."""
_READ_AHEAD_BYTES = 64 * limits.KIB

_logger = logging.getLogger(__name__)


class Admission(Protocol):
    def admit_bearer(self, connection: HttpConnection, token: str) -> tuple[str, bytes]:
        """Whom the token names, and which invocation. Raises if it is not let in."""

    def show_out(self, connection: HttpConnection) -> None:
        """Treat it as a stranger again, so that it is soon cut off."""

    def forget(self, connection: HttpConnection) -> None: ...


class HttpConnection(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport, admission: Admission, service: Service) -> None:
        self._transport = transport
        self._admission = admission
        self._service = service
        self._http = h11.Connection(h11.SERVER, HEAD_BYTES)
        self._has_arrived = asyncio.Event()
        self._may_write = asyncio.Event()
        self._may_write.set()
        self._unread = 0
        self._method = b""
        self._is_streaming = self._is_done = self._is_at_end = False
        self._task = asyncio.create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        if not self._is_done:
            self._http.receive_data(data)
            self._has_arrived.set()
            self._unread += len(data)
            if self._unread > _READ_AHEAD_BYTES:
                self._transport.pause_reading()

    def eof_received(self) -> bool:
        """Returns whether to stay open: a client may close its half and still wait for the answer."""
        self._is_at_end = True
        self._http.receive_data(b"")
        self._has_arrived.set()
        return not (self._is_done or self._is_streaming)

    def connection_lost(self, exc: Exception | None) -> None:
        self._task.cancel()
        self._admission.forget(self)

    def pause_writing(self) -> None:
        self._may_write.clear()

    def resume_writing(self) -> None:
        self._may_write.set()

    def close(self) -> None:
        self._task.cancel()
        self._transport.close()

    def abort(self) -> None:
        self._task.cancel()
        self._transport.abort()

    async def _serve(self) -> None:
        try:
            while await self._exchange():
                self._http.start_next_cycle()
                await asyncio.sleep(0)  # others have their turn between pipelined requests
            self._linger()
        except SwarmError:  # in the middle of a stream, which must not look complete
            self.abort()
        except Exception:
            _logger.exception("dropping an HTTP connection, after a fault in swarmctl")
            self.abort()

    async def _exchange(self) -> bool:
        """Returns whether the connection can take another request."""
        self._method = b""
        try:
            request = await self._next_event()
            if not isinstance(request, h11.Request):
                return False
            self._method, headers = request.method, dict(request.headers)
            scheme, _, token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
            bearer = self._admission.admit_bearer(self, token.strip() if scheme.lower() == "bearer" else "")
            body = await self._body(int(headers.get(b"content-length", 0)))
        except h11.RemoteProtocolError as error:
            # Not h11's own words, which may quote a header with the token in it.
            problem = InvalidInput(f"That is not HTTP/1.1, or its headers take over {HEAD_BYTES:,} bytes.")
            await self._send(refusal(problem, error.error_status_hint), is_last=True)
        except SwarmError as error:
            await self._send(refusal(error, 401 if isinstance(error, AccessDenied) else None), is_last=True)
        else:
            await self._send(await self._service.respond(*bearer, request.method.decode(), request.target, body))
        return self._http.our_state is self._http.their_state is h11.DONE

    @property
    def peer_host(self) -> str:
        return str((self._transport.get_extra_info("peername") or [""])[0])

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._unread > _READ_AHEAD_BYTES:
                self._transport.resume_reading()
            self._unread = 0
            self._has_arrived.clear()
            await self._has_arrived.wait()
        return event

    async def _body(self, announced: int) -> bytes:
        body = bytearray()
        if announced <= limits.REQUEST_BYTES and self._http.they_are_waiting_for_100_continue:
            self._write(h11.InformationalResponse(status_code=100, headers=[], reason="Continue"))
        while max(announced, len(body)) <= limits.REQUEST_BYTES:
            if not isinstance(event := await self._next_event(), h11.Data):
                return bytes(body)
            body += event.data
        raise LimitExceeded(f"A request's body may take {limits.REQUEST_BYTES:,} bytes. Send smaller batches.")

    async def _send(self, response: Response, *, is_last: bool = False) -> None:
        body, headers = response.body, [("Content-Type", response.content_type), *response.headers]
        if isinstance(body, bytes):
            headers.append(("Content-Length", str(len(body))))
        if is_last:
            headers.append(("Connection", "close"))
        head = h11.Response(status_code=response.status, headers=headers, reason=HTTPStatus(response.status).phrase)
        if self._method == b"HEAD":
            self._write(head, h11.EndOfMessage())
        elif isinstance(body, bytes):
            self._write(head, h11.Data(body), h11.EndOfMessage())
        else:
            self._write(head)
            await self._stream(body)
            self._write(h11.EndOfMessage())
        await self._may_write.wait()

    async def _stream(self, chunks: AsyncGenerator[bytes, None]) -> None:
        self._is_streaming = True
        async with aclosing(chunks):
            async for chunk in chunks:
                for piece in pieces(chunk):
                    self._write(h11.Data(bytes(piece)))
                    await self._may_write.wait()
        self._is_streaming = False

    def _write(self, *events: h11.Event) -> None:
        data = b"".join([self._http.send(event) or b"" for event in events])
        if not self._transport.is_closing():
            self._transport.write(data)

    def _linger(self) -> None:
        """Closing with input unread would reset the connection, and could take the response with it."""
        self._is_done = True
        if self._is_at_end or self._http.their_state is h11.MUST_CLOSE or self._transport.is_closing():
            self._transport.close()
            return
        self._admission.show_out(self)
        if self._unread > _READ_AHEAD_BYTES:
            self._transport.resume_reading()
        try:
            self._transport.write_eof()
        except OSError:
            self._transport.abort()
