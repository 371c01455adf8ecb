"""Lends one command's SSH connections to the commands that it runs, so that a playbook logs in once to each server.

A borrower asks through a Unix socket for a helper of its own. That helper, and its lock, end when the borrower does.
"""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import asyncssh

from swarmctl.fleet.hosts.host import NoPython
from swarmctl.fleet.remote.connection.helper_client import Pipe
from swarmctl.fleet.remote.connection.helper_start import NoRoot, OldPython, start_helper
from swarmctl.fleet.remote.helper.wire import LENGTHS
from swarmctl.fleet.remote.ssh.config import resolve
from swarmctl.fleet.remote.ssh.connection import Greeted
from swarmctl.fleet.remote.ssh.host_keys import UnknownHostKey
from swarmctl.fleet.remote.ssh.pool import ConnectionPool
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.errors import AccessDenied, InvalidInput, SwarmError, Unavailable

SOCKET_VARIABLE = "SWARMCTL_SHARED_SSH"
_ERRORS = {kind.__name__: kind for kind in (NoPython, OldPython, NoRoot, AccessDenied, InvalidInput, Unavailable)}
_GREETED = b"\n"
"""Any number of these come before the answer."""


@frozen
class HelperRequest:
    destination: str
    swarm: str
    install_python: bool


@frozen
class _Answer:
    """With no error, the helper's frames follow."""

    error: str | None = None
    kind: str = ""
    unknown_key: tuple[str, str] | None = None
    """The host's name and the key."""


class _SocketPipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except (EOFError, OSError):
            raise EOFError from None

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    def close(self) -> None:
        self._writer.close()


@asynccontextmanager
async def lending(pins: Path) -> AsyncIterator[dict[str, str]]:
    """Gives the variables that make a command borrow."""
    pool, serving = ConnectionPool(pins), set[asyncio.Task[None]]()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        serving.add(task := asyncio.create_task(_lend(pool, reader, writer)))
        task.add_done_callback(serving.discard)
        task.add_done_callback(lambda _: writer.close())

    # Only this user can enter it. Not in $TMPDIR, which may be too long for a socket's name.
    with tempfile.TemporaryDirectory(prefix="swarmctl-", dir="/tmp") as folder:
        listener = await asyncio.start_unix_server(accept, path := f"{folder}/ssh")
        try:
            yield {SOCKET_VARIABLE: path}
        finally:
            listener.close()
            for task in serving:
                task.cancel()
            await asyncio.gather(*serving, return_exceptions=True)
            await pool.close()


async def borrow(path: str, request: HelperRequest, greeted: Greeted) -> Pipe:
    gone = Unavailable("The playbook whose SSH connection this command uses has ended.")
    try:
        reader, writer = await asyncio.open_unix_connection(path)
    except OSError:
        raise gone from None
    try:
        writer.write(_line(request))
        while (line := await reader.readline()) == _GREETED:
            greeted()
        if not line:
            raise gone
        answer = decode_as(_Answer, json.loads(line))
        if answer.unknown_key:
            raise UnknownHostKey(answer.unknown_key[0], asyncssh.import_public_key(answer.unknown_key[1]))
        if answer.error is not None:
            raise _ERRORS.get(answer.kind, SwarmError)(answer.error)
    except BaseException:
        writer.close()
        raise
    return _SocketPipe(reader, writer)


async def _lend(pool: ConnectionPool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    borrower = _SocketPipe(reader, writer)

    def greeted() -> None:
        borrower.write(_GREETED)

    with suppress(OSError, ValueError):
        request = decode_as(HelperRequest, json.loads(await reader.readline()))
        try:
            connection = await pool.connection(await resolve(request.destination), greeted)
            helper = await start_helper(connection, request.swarm, request.install_python, greeted)
        except SwarmError as error:
            borrower.write(_line(_refusal(error)))
        else:
            borrower.write(_line(_Answer()))
            await asyncio.gather(_relay(borrower, helper), _relay(helper, borrower))


async def _relay(source: Pipe, sink: Pipe) -> None:
    try:
        with suppress(EOFError):
            while lengths := await source.read(LENGTHS.size):
                sink.write(lengths + await source.read(sum(LENGTHS.unpack(lengths))))
    finally:
        sink.close()


def _refusal(error: SwarmError) -> _Answer:
    if isinstance(error, UnknownHostKey):
        return _Answer(unknown_key=(error.key_name, error.key.export_public_key().decode()))
    return _Answer(str(error), next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), ""))


def _line(record: HelperRequest | _Answer) -> bytes:
    return json.dumps(asdict(record)).encode() + b"\n"
