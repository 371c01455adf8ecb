"""Those who wait for a replica's replies, and how much of it each agent may take up."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol

from swarmctl.model import limits
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.protocol.wire.requests import AskAgain, Request

WRITES_PER_AGENT = limits.QUEUED_WRITES // 10
"""A batch starts whole, so an agent may go over this by one batch, which still leaves room for the others."""


class Asker(Protocol):
    """Whoever waits for the reply to one request."""

    def answer(self, error: SwarmError | None, result: object) -> None:
        """`result` may change after this returns: encode it now."""

    def abandon(self) -> None:
        """The node was replaced, and no reply will come. A write may be resent with the same ticket."""


class Waiter:
    def __init__(self) -> None:
        self.reply = asyncio.Future[object]()

    def answer(self, error: SwarmError | None, result: object) -> None:
        if self.reply.done():
            return
        if error:
            self.reply.set_exception(error)
        else:
            self.reply.set_result(result)

    def abandon(self) -> None:
        self.answer(Unavailable("The store was opened afresh in the middle of it."), None)


class Narrowed:
    def __init__(
        self, asker: Asker, narrow: Callable[[object], object], ask_again: Callable[[Request[object]], None]
    ) -> None:
        self._asker, self._narrow, self._ask_again = asker, narrow, ask_again

    def answer(self, error: SwarmError | None, result: object) -> None:
        if error is None and isinstance(result := self._narrow(result), AskAgain):
            asyncio.get_running_loop().call_soon(self._ask_again, result.request)
        else:
            self._asker.answer(error, result)

    def abandon(self) -> None:
        self._asker.abandon()


class Share:
    """One agent's part of the queue of writes, over all its connections, so that it can't crowd out the others."""

    def __init__(self) -> None:
        self.open = 0
        self.line: deque[Callable[[], None]] = deque()
        """What starts each request that waits for room, first come first."""
        self._is_calling = False

    @property
    def is_spent(self) -> bool:
        return self.open >= WRITES_PER_AGENT or bool(self.line)

    def give_back(self, writes: int) -> None:
        self.open -= writes
        if self.line and not self._is_calling:  # later, as the driver is in the middle of handing out replies
            self._is_calling = True
            asyncio.get_running_loop().call_soon(self._call_next)

    def _call_next(self) -> None:
        self._is_calling = False
        while self.line and self.open < WRITES_PER_AGENT:
            self.line.popleft()()
