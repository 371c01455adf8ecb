"""Following a prefix: the keys as they are, then each one again when it has changed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from swarmctl.api.plan import Plan, ask
from swarmctl.model.encoding.values import check_text
from swarmctl.model.keys.write import check_wait
from swarmctl.protocol.wire.queries import KEYS_PER_PAGE, ListKeys
from swarmctl.protocol.wire.requests import AwaitChanges

_LONG_POLL_PATIENCE = 60.0
"""Longer than the replica holds a poll, with time left for it to restart."""
_LAST_PATIENCE = 5.0


class Follower(ABC):
    """It reads a key after hearing that it changed, so it may skip a version that was overwritten in between."""

    @abstractmethod
    def scanning(self) -> Plan[None]:
        """Every key will now come as changed: at the start, and whenever changes may have been missed."""

    @abstractmethod
    def scanned(self) -> Plan[None]: ...

    @abstractmethod
    def changed(self, keys: list[str]) -> Plan[None]:
        """With no keys, nothing has changed for a while."""


def countdown(now: Callable[[], float], timeout: float | None) -> Callable[[], float]:
    """Returns what tells the seconds that are left."""
    deadline = now() + (math.inf if timeout is None else check_wait(timeout, "`timeout`"))
    return lambda: max(deadline - now(), 0.0)


def follow(prefix: str, follower: Follower, left: Callable[[], float]) -> Plan[None]:
    """Until no time is `left`, and through the first scan in any case."""
    check_text(prefix, "prefix", may_be_empty=True)
    position = None
    while position is None or left():
        patience = min(left() + _LAST_PATIENCE, _LONG_POLL_PATIENCE)
        keys, position = yield from ask(AwaitChanges(prefix, position, left()), patience)
        if keys is not None:
            yield from follower.changed(keys)
            continue
        yield from follower.scanning()
        after: str | None = ""
        while after is not None:
            listed, after = yield from ask(ListKeys(None, prefix, after, KEYS_PER_PAGE))
            if listed:
                yield from follower.changed(list(listed))
        yield from follower.scanned()
