"""The operator's handle on one server of a local swarm. Its calls run in this very process."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Concatenate

from swarmctl.fleet.hosts.host import Host, P, R
from swarmctl.fleet.inventory.records import Server
from swarmctl.fleet.local.machine import LocalMachine
from swarmctl.fleet.machine.calls import CallFailed, OpenStream, bind
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.machine.machine import Machine
from swarmctl.model.errors import SwarmError
from swarmctl.model.swarm.config import Member


class LocalHost(Host):
    def __init__(self, server: Server, machine: LocalMachine, lock: Callable[[], None]) -> None:
        self.server, self._machine, self._lock = server, machine, lock
        self._threads: list[threading.Thread] = []

    async def call(self, function: Callable[Concatenate[Machine, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = await self._in_thread(partial(bind(function, self._machine), *args, **kwargs))
        return result

    async def stream(
        self, function: Callable[Concatenate[Machine, P], Iterator[R]], *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[R, None]:
        stream = OpenStream[R](bind(function, self._machine)(*args, **kwargs))
        try:
            while (item := await self._in_thread(stream.take)) is not None:
                yield item
        finally:
            await self._in_thread(stream.close)

    async def observe(self, *, lock: bool = False) -> Facts:
        if lock:
            self._lock()
        return await self.call(Machine.observe)

    async def install_release(self) -> None:
        await self._in_thread(self._machine.install_release)

    async def reach(self, member: Member) -> tuple[str, int]:
        return member.host, member.port

    def socket_of(self, member: Member) -> str:
        return str(self._machine.folders.socket(member.name))

    def close(self) -> None:
        """Waits for calls that were cancelled, which must not go on changing the swarm once its lock is free."""
        self._machine.abandoned.set()
        for thread in self._threads:
            thread.join()

    async def _in_thread(self, work: Callable[[], R]) -> R:
        """Not a pool's: that may be full of waiting calls, and takes no work once the main thread has ended."""
        outcome = Future[R]()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(work())
            except CallFailed as failure:
                outcome.set_exception(SwarmError(f"On {self.server.name}: {failure}"))
            except BaseException as error:
                outcome.set_exception(error)

        (thread := threading.Thread(target=run, daemon=True)).start()
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        return await asyncio.wrap_future(outcome)
