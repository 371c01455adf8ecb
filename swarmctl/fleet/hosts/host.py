"""The operator's handle on one server: it runs functions there, and finds the way to its replicas.

`machine/machine.py` has what can be run. A failure is a SwarmError that names the server: `Unavailable` if it can't be
reached, and `Locked` if another command is changing it.

A call that is cancelled is not undone, and may go on to its end. The swarm's lock is kept until it has.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from swarmctl.client.transport.endpoint import Connect
from swarmctl.fleet.inventory.records import Server
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.machine.machine import Machine
from swarmctl.model.errors import SwarmError
from swarmctl.model.swarm.config import Member

P = ParamSpec("P")
R = TypeVar("R")


class Locked(SwarmError):
    """Another command is changing this swarm."""


class NoPython(SwarmError):
    """Nothing can be called on this server until `up` has installed Python. So nothing of a swarm's is on it."""


class Host(ABC):
    """It connects when first used, and keeps that one connection."""

    server: Server

    @abstractmethod
    async def call(self, function: Callable[Concatenate[Machine, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it on the server."""

    @abstractmethod
    def stream(
        self, function: Callable[Concatenate[Machine, P], Iterator[R]], *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[R, None]:
        """Run a generator on the server. Closing this one closes that."""

    @abstractmethod
    async def observe(self, *, lock: bool = False) -> Facts:
        """Also of a server without Python. `lock` first takes the swarm's lock here, until the site closes."""

    @abstractmethod
    async def install_release(self) -> None:
        """Put the operator's own release beside the others, without activating it."""

    @abstractmethod
    async def reach(self, member: Member) -> tuple[str, int]:
        """An address on this machine that leads to a replica of that server. Asked again at each reconnection."""

    def socket_of(self, member: Member) -> str | None:
        """The replica's Unix socket, if that server is this machine."""
        return None

    async def route_to(self, member: Member) -> Connect | None:
        """For the operator's own connections, which need no address here. None if the member's own will do."""
        return None

    async def read_files(self) -> Mapping[str, str]:
        with suppress(NoPython):
            return await self.call(Machine.read_files)
        return {}

    async def purge(self, keep_moved: bool = False) -> None:
        with suppress(NoPython):
            await self.call(Machine.purge, self.server.name, keep_moved)
