"""One connection to each destination, made again only when it is lost, and never in quick succession."""

import asyncio
import time
from dataclasses import dataclass, field
from pathlib import Path

import asyncssh

from swarmctl.fleet.remote.ssh.config import SshTarget
from swarmctl.fleet.remote.ssh.connection import Greeted, connect
from swarmctl.fleet.remote.ssh.host_keys import UnknownHostKey

REST_SECONDS = (1, 2, 4, 8)
"""From the start of one failed attempt to the next. `ufw limit` shuts out an address that makes six in 30 s."""


@dataclass
class _Attempt:
    task: asyncio.Task[asyncssh.SSHClientConnection]
    waiting: list[Greeted]
    earlier_failures: int
    began: float = field(default_factory=time.monotonic)

    @property
    def has_failed(self) -> bool:
        return self.task.done() and self.task.exception() is not None

    @property
    def is_spent(self) -> bool:
        if not self.has_failed:
            return self.task.done() and self.task.result().is_closed()
        rest = REST_SECONDS[min(self.earlier_failures, len(REST_SECONDS) - 1)]
        return isinstance(self.task.exception(), UnknownHostKey) or time.monotonic() > self.began + rest


class ConnectionPool:
    def __init__(self, pins: Path) -> None:
        self._pins = pins
        self._attempts: dict[SshTarget, _Attempt] = {}

    async def connection(self, target: SshTarget, greeted: Greeted) -> asyncssh.SSHClientConnection:
        attempt = self._attempts.get(target)
        if attempt is None or attempt.is_spent:
            waiting: list[Greeted] = []
            task = asyncio.create_task(connect(target, self._pins, lambda: _tell(waiting)))
            task.add_done_callback(lambda _: task.cancelled() or task.exception())  # even if nobody waits
            failures = attempt.earlier_failures + 1 if attempt and attempt.has_failed else 0
            attempt = self._attempts[target] = _Attempt(task, waiting, failures)
        if not attempt.task.done():
            attempt.waiting.append(greeted)
        return await asyncio.shield(attempt.task)

    async def close(self) -> None:
        tasks = [attempt.task for attempt in self._attempts.values()]
        self._attempts.clear()
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, asyncssh.SSHClientConnection):
                outcome.close()


def _tell(waiting: list[Greeted]) -> None:
    while waiting:
        waiting.pop()()
