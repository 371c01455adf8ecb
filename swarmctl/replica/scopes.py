"""Holds each agent to its group's scope. Every request passes here on its way to the node, from a client or by HTTP.

It fails closed: an agent with a scope is refused any kind of request, or of write, that is not listed below with the
keys that it touches.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from typing import NamedTuple, TypeVar, cast

from swarmctl.model.errors import AccessDenied
from swarmctl.model.keys.write import Write
from swarmctl.model.swarm.scopes import Scope
from swarmctl.protocol.wire import queries, queues, requests
from swarmctl.protocol.wire.requests import Request

Q = TypeVar("Q", bound=Request)  # type: ignore[type-arg]

_logger = logging.getLogger(__name__)


class AskAgain(NamedTuple):
    """In place of a reply that has nothing for the agent yet, not even where to go on."""

    request: Request[object]


Narrowing = Callable[[Scope, object], object]
"""Makes of a reply what the agent may see of it, or an `AskAgain`."""


class Touches(NamedTuple):
    reads: Sequence[str] = ()
    """Each key of which the reply, or a refusal, may show anything."""
    writes: Sequence[str] = ()
    narrowing: Narrowing | None = None
    """For a reply that names keys which the request did not."""
    is_counted: bool = True
    """False for what a client sends by itself after a refusal, or that would count twice."""


TOUCHES: dict[type, Callable[[Request[object]], Touches | None]] = {}
"""By exact type, so that no request inherits an answer. None refuses it."""

WRITES_OF_ONE_KEY = frozenset(
    ("put", "put_own", "incr", "add", "discard", "set_field", "delete_field", "append", "delete", "shard", "unshard")
)


class ScopeGuard:
    def __init__(self) -> None:
        self.refusals: Counter[str] = Counter()
        """By agent."""

    def check(self, agent: str, scope: Scope, request: Request[object]) -> Narrowing | None:
        """Raises AccessDenied. Returns what the reply must pass through."""
        touches = TOUCHES[type(request)](request) if type(request) in TOUCHES else None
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


def _outside(agent: str, verb: str, key: str, globs: Sequence[str]) -> str:
    allowed = ", ".join(map(repr, globs)) or "no key"
    return f"{agent} may not {verb} {key!r}. Its group's `{verb}` in the inventory allows {allowed}."


def _declare(kind: type[Q], touches: Callable[[Q], Touches | None]) -> None:
    TOUCHES[kind] = cast(Callable[[Request[object]], Touches | None], touches)


def _of_writes(writes: Iterable[Write]) -> Touches | None:
    writes = list(writes)
    if not WRITES_OF_ONE_KEY.issuperset(write.op for write in writes):
        return None
    return Touches([write.key for write in writes if write.conditional], [write.key for write in writes])


def _of_listing(request: queries.ListKeys | queries.ScanKeys) -> Touches:
    def narrowed(scope: Scope, reply: object) -> object:
        page = cast(queries.KeyPage, reply)
        keys = {key: found for key, found in page.keys.items() if scope.may_read(key)}
        if page.rest is None or scope.may_read(page.rest):
            return page._replace(keys=keys)
        # Where to go on is a key's name too.
        return page._replace(keys=keys, rest=[*keys][-1]) if keys else AskAgain(replace(request, after=page.rest))

    return Touches(narrowing=narrowed)


def _narrowed_changes(scope: Scope, reply: object) -> object:
    changed = cast(requests.Changed, reply)
    return changed._replace(keys=changed.keys and [key for key in changed.keys if scope.may_read(key)])


_declare(requests.MakeWrite, lambda it: _of_writes([it.write]))
_declare(requests.TryUpdate, lambda it: _of_writes([it.write._replace(conditional=True)]))
_declare(requests.FindWrite, lambda it: _of_writes([it.write]))
_declare(requests.MakeBatch, lambda it: _of_writes(it.writes))
_declare(requests.Confirm, lambda _: Touches())
_declare(requests.Claim, lambda it: Touches(writes=[it.key]))
_declare(requests.Renew, lambda it: Touches(writes=[it.resource.name]))
_declare(requests.Release, lambda it: Touches(writes=[it.resource.name], is_counted=it.resource.part is not None))
_declare(requests.AwaitChanges, lambda _: Touches(narrowing=_narrowed_changes))
_declare(requests.ListMembers, lambda _: Touches())
_declare(queues.PutTasks, lambda it: Touches(writes=[it.queue]))
_declare(queues.TakeTask, lambda it: Touches(reads=[it.queue], writes=[it.queue]))
_declare(queues.AwaitTask, lambda it: Touches(reads=[it.queue], writes=[it.queue]))
_declare(queues.FinishTask, lambda it: Touches(writes=[it.queue]))
_declare(queues.CountTasks, lambda it: Touches(reads=[it.queue]) if it.queue else None)
_declare(queues.ListTasks, lambda it: Touches(reads=[it.queue]))
_declare(queries.ReadKeys, lambda it: Touches(reads=it.keys))
_declare(queries.ListKeys, _of_listing)
_declare(queries.ScanKeys, _of_listing)
for _query in queries.Query.__subclasses__():
    # A read needs no line of its own if `key` is the only thing in it that could name a key.
    if [each.name for each in fields(_query) if re.search(r"\b(Key|str)\b", str(each.type))] == ["key"]:
        _declare(_query, lambda it: Touches(reads=[vars(it)["key"]]))
