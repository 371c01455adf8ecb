"""Holds each agent to its group's scope. Every request passes here on its way to the node, from a client or by HTTP.

It fails closed: an agent with a scope is refused any kind of request, or of write, that does not say which keys it
touches.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence

from swarmctl.model.errors import AccessDenied
from swarmctl.model.swarm.scopes import Scope
from swarmctl.protocol.wire.access import Narrowing
from swarmctl.protocol.wire.requests import Request

_logger = logging.getLogger(__name__)


class ScopeGuard:
    def __init__(self) -> None:
        self.refusals: Counter[str] = Counter()
        """By agent."""

    def check(self, agent: str, scope: Scope, request: Request[object]) -> Narrowing | None:
        """Raises AccessDenied. Returns what the reply must pass through."""
        touches = request.touches() if states_its_keys(type(request)) else None
        if touches is None:
            raise self._refusal(agent, f"{agent} has a scope, so this {request.tag!r} request is not open to it.")
        for key in touches.writes:
            if not scope.may_write(key):
                raise self._refusal(agent, _outside(agent, "write", key, scope.write), touches.is_counted)
        for key in touches.reads:
            if not scope.may_read(key):
                raise self._refusal(agent, _outside(agent, "read", key, scope.read))
        return touches.narrowing

    def _refusal(self, agent: str, text: str, is_counted: bool = True) -> AccessDenied:
        if not is_counted:
            return AccessDenied(text)
        self.refusals[agent] += 1
        if (count := self.refusals[agent]) <= 10 or count.bit_count() == 1:  # a loop must not flood the log
            _logger.warning("refusal %d: %s", count, text)
        return AccessDenied(text)


def states_its_keys(kind: type[Request[object]]) -> bool:
    """An inherited `touches` does not count, since a subclass may name more keys than its parent."""
    return "touches" in vars(kind)


def _outside(agent: str, verb: str, key: str, globs: Sequence[str]) -> str:
    allowed = ", ".join(map(repr, globs)) or "no key"
    return f"{agent} may not {verb} {key!r}. Its group's `{verb}` in the inventory allows {allowed}."
