"""Starts helpers on servers, and asks the user about host keys that are not known yet."""

import asyncio
import os
from pathlib import Path

from swarmctl.fleet.hosts.site import Trust
from swarmctl.fleet.inventory.records import Server
from swarmctl.fleet.remote.connection.helper_client import HelperClient
from swarmctl.fleet.remote.connection.helper_start import start_helper
from swarmctl.fleet.remote.connection.sharing import SOCKET_VARIABLE, HelperRequest, borrow
from swarmctl.fleet.remote.ssh.config import DEFAULT_CONNECT_SECONDS, resolve
from swarmctl.fleet.remote.ssh.connection import Greeted
from swarmctl.fleet.remote.ssh.host_keys import UnknownHostKey, pin
from swarmctl.fleet.remote.ssh.pool import ConnectionPool
from swarmctl.model.errors import SwarmError


class Dialer:
    def __init__(self, swarm: str, pins: Path, trust: Trust | None) -> None:
        self._swarm, self._pins, self._trust = swarm, pins, trust
        self._pool = ConnectionPool(pins)
        self._attempts: set[asyncio.Task[HelperClient]] = set()
        self._asking = asyncio.Lock()
        self._answers: dict[str, bool] = {}
        self._stopped: SwarmError | None = None
        """The user said no, and is asked nothing more."""

    async def open(self, server: Server, install_python: bool, greeted: Greeted) -> HelperClient:
        offered: set[str] = set()  # a jump host's key, then the server's own
        while True:
            self._attempts.add(attempt := asyncio.create_task(self._attempt(server, install_python, greeted)))
            attempt.add_done_callback(self._attempts.discard)
            try:
                return await attempt
            except SwarmError as error:
                unknown = error if isinstance(error, UnknownHostKey) and error.key_name not in offered else None
                if not (unknown and await self._pinned(server, unknown)):
                    raise _naming(server, error) from error
                offered.add(unknown.key_name)

    async def close(self) -> None:
        await self._pool.close()

    async def _attempt(self, server: Server, install_python: bool, greeted: Greeted) -> HelperClient:
        target = await resolve(str(server.ssh))
        if target.connect_seconds > DEFAULT_CONNECT_SECONDS:
            greeted()  # The user says that it is slow to answer, so its silence means nothing.
        if path := os.environ.get(SOCKET_VARIABLE):
            pipe = await borrow(path, HelperRequest(str(server.ssh), self._swarm, install_python), greeted)
        else:
            pipe = await start_helper(
                await self._pool.connection(target, greeted), self._swarm, install_python, greeted
            )
        return HelperClient(server.name, target, pipe)

    async def _pinned(self, server: Server, unknown: UnknownHostKey) -> bool:
        if self._trust is None:
            return False
        async with self._asking:
            if self._stopped:
                raise self._stopped
            if unknown.key_name not in self._answers:
                # The question may block the loop, and connections under way would run out of time.
                while self._attempts:
                    await asyncio.wait(self._attempts)
                try:
                    self._answers[unknown.key_name] = self._trust(f"{server.name}: {unknown.description}")
                except SwarmError as stop:
                    self._stopped = stop
                    raise
                if self._answers[unknown.key_name]:
                    pin(unknown, self._pins)
        async with self._asking:  # behind the other questions, which would otherwise wait for this login
            return self._answers[unknown.key_name]


def _naming(server: Server, error: SwarmError) -> SwarmError:
    """A copy, since the pool gives one failure to all who ask."""
    return type(error).__new__(type(error), f"{server.name}: {error}")
