"""Getting a server's helper, without keeping callers waiting for a server that is down.

There is at most one attempt under way, which all callers share. A server counts as silent once an attempt has failed,
or once its sshd has said nothing for `PATIENCE_SECONDS` and the other servers' replicas hear nothing from it either:
a slow link alone must not count. While it is silent, callers fail at once, and attempts go on behind them. The first
word from its sshd ends the silence.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from swarmctl.fleet.inventory.records import Server
from swarmctl.fleet.remote.connection.dialer import Dialer
from swarmctl.fleet.remote.connection.helper_client import HelperClient
from swarmctl.model.errors import Unavailable

PATIENCE_SECONDS = 2.0
"""For a server whose sshd says nothing, and of which the other servers hear nothing."""
ASK_AGAIN_SECONDS = 0.5
REDIAL_SECONDS = 1.0
"""A failure is remembered this long, so that fifty callers don't each wait for their own."""
FORGET_SECONDS = 5.0
"""After so long with no attempt, a silent server may well be back, and is waited for again."""


class Login:
    """While a server is silent, callers fail at once and attempts go on behind them. Its first word ends that."""

    def __init__(self, server: Server, dialer: Dialer, is_called_dead: Callable[[], Awaitable[bool]]) -> None:
        self._server, self._dialer, self._is_called_dead = server, dialer, is_called_dead
        self._attempt: asyncio.Task[HelperClient] | None = None
        self._settled_at = -math.inf
        self._is_silent, self._cause = asyncio.Event(), ""

    @property
    def is_open(self) -> bool:
        attempt = self._attempt
        return bool(attempt and attempt.done() and not _has_failed(attempt) and attempt.result().is_open)

    def begin(self, install_python: bool = False) -> asyncio.Task[HelperClient]:
        if self._attempt is None or install_python or self._is_spent(self._attempt):
            if time.monotonic() > self._settled_at + FORGET_SECONDS:
                self._is_silent.clear()
            self._attempt = asyncio.create_task(self._open(install_python))
            self._attempt.add_done_callback(_has_failed)  # marks a failure as seen, even if nobody waits
        return self._attempt

    async def helper(self, install_python: bool = False) -> HelperClient:
        attempt = self.begin(install_python)
        if not attempt.done():
            silence = asyncio.create_task(self._is_silent.wait())
            try:
                await asyncio.wait([attempt, silence], return_when=asyncio.FIRST_COMPLETED)
            finally:
                silence.cancel()
        if not attempt.done():
            raise Unavailable(self._cause)
        return attempt.result()

    async def close(self) -> None:
        if attempt := self._attempt:
            attempt.cancel()
            await asyncio.wait([attempt])
            if not _has_failed(attempt):
                await attempt.result().close()
        self._attempt = None

    async def _open(self, install_python: bool) -> HelperClient:
        watch = asyncio.create_task(self._watch())

        def greeted() -> None:
            watch.cancel()
            self._is_silent.clear()

        try:
            return await self._dialer.open(self._server, install_python, greeted)
        except Unavailable as failure:
            self._give_up(str(failure))
            raise
        finally:
            watch.cancel()
            self._settled_at = time.monotonic()

    async def _watch(self) -> None:
        await asyncio.sleep(PATIENCE_SECONDS)
        while not await self._is_called_dead():
            await asyncio.sleep(ASK_AGAIN_SECONDS)
        self._give_up(
            f"{self._server.name}: SSH to {self._server.ssh} gets no answer, and the other servers hear nothing from "
            "it. Check that it is up, and on the network."
        )

    def _give_up(self, cause: str) -> None:
        self._cause = cause
        self._is_silent.set()

    def _is_spent(self, attempt: asyncio.Task[HelperClient]) -> bool:
        if not attempt.done():
            return False
        return time.monotonic() > self._settled_at + REDIAL_SECONDS if _has_failed(attempt) else not self.is_open


def _has_failed(attempt: asyncio.Task[HelperClient]) -> bool:
    return attempt.cancelled() or attempt.exception() is not None
