"""Plans, and how one becomes a method of every client.

A plan is a generator that yields steps, and is sent each step's result or thrown its error. A method marked
`@operation` returns its plan's result on a blocking client, and a coroutine on an async one.
"""

from __future__ import annotations

import math
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from functools import wraps
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar, cast, get_args, overload

from swarmctl.api.hot_keys import HotKeys
from swarmctl.api.usage.hindsight import Hindsight
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys.read import Read
from swarmctl.model.keys.write import Ticket, Write, check_wait
from swarmctl.model.slots.clock import Clock
from swarmctl.model.swarm.invocations import INVOCATION_BYTES, LEASE_ID_BYTES
from swarmctl.protocol.wire.requests import Request

_GETS_REMEMBERED = 1024
_ELAPSED: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
"""The clock, of Linux or of macOS, that runs on while the machine is suspended, as the deciders' clocks do.

By `time.monotonic`, a holder would wake up believing in a lease that has since passed to another.
"""

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Call(NamedTuple):
    request: Request[object]
    patience: float | None = None
    """How long to wait and to keep reconnecting, where that is not the client's timeout."""


class Pause(NamedTuple):
    seconds: float


class Apply(NamedTuple):
    """Call the user's function. The async client awaits what it returns, if that is awaitable."""

    function: Callable[[Any], Any]
    argument: Any


class Emit(NamedTuple):
    """Hand these to whoever iterates over a stream."""

    items: Iterable[object]


Step = Call | Pause | Apply | Emit
Plan = Generator[Step, Any, T]
Pending = Coroutine[object, None, T]


class Finished(NamedTuple):
    result: Any


def advance(plan: Plan[object], result: object, error: BaseException | None) -> Step | Finished:
    try:
        return plan.send(result) if error is None else plan.throw(error)
    except StopIteration as finished:
        return Finished(finished.value)
    finally:
        del error  # its traceback holds this frame, and such a cycle would keep the plan's values in memory


def ask(request: Request[T], patience: float | None = None) -> Plan[T]:
    return cast(T, (yield Call(request, patience)))


class Agent:
    """What a plan may use of the client that runs it. It is safe to share between threads."""

    _random_bytes = staticmethod(os.urandom)
    _largest_key: float = math.inf
    """In bytes, as stored."""
    _invocation = b""
    """In a launched agent, which start of it this is."""

    def __init__(self, agent: str, timeout: float | None) -> None:
        self.agent = agent
        self._timeout = check_wait(math.inf if timeout is None else timeout, "`timeout`")
        if not self._timeout:
            raise InvalidInput("A `timeout` of 0 leaves no time for an answer. Give more, or None for no limit.")
        self._is_closed = False
        self._free_tickets: list[Ticket] = []  # the store keeps a record of each lane, so lanes are used again
        self._process = os.getpid()
        self._last_gets: OrderedDict[str, Clock] = OrderedDict()
        self._hindsight = Hindsight()
        self._hot_keys = HotKeys()

    def _now(self) -> float:
        return time.clock_gettime(_ELAPSED)

    def _new_lease_id(self) -> bytes:
        return self._invocation + self._random_bytes(LEASE_ID_BYTES - INVOCATION_BYTES if self._invocation else 12)

    def _note_get(self, read: Read) -> None:
        """Or a read that came from `scan` or `watch`."""
        self._last_gets.pop(read.key, None)
        self._last_gets[read.key] = read.register_clock()
        if len(self._last_gets) > _GETS_REMEMBERED:
            try:  # noqa: SIM105 (`suppress` would add a tenth to a scan)
                self._last_gets.popitem(last=False)
            except KeyError:  # other threads may have emptied it
                pass

    def _forget_get(self, key: str) -> Clock | None:
        return self._last_gets.pop(key, None)

    def _forget_gets(self, keys: Iterable[str]) -> None:
        for key in filter(self._last_gets.__contains__, keys):
            self._forget_get(key)

    def _following_get(self, write: Write) -> Write:
        """So that the contention log can tell a lost update from plain overwriting."""
        shown = self._forget_get(write.key)
        return (
            write._replace(after_get=shown)
            if shown is not None and write.op == "put" and write.context is None
            else write
        )

    def _take_ticket(self) -> Ticket:
        if self._process != os.getpid():  # a forked child must not repeat its parent's tickets
            self._free_tickets, self._process = [], os.getpid()
        try:
            lane, sequence, _ = self._free_tickets.pop()
        except IndexError:
            return Ticket(self._random_bytes(12), 1)
        return Ticket(lane, sequence + 1)

    def _give_back(self, ticket: Ticket) -> None:
        """Only once the request was answered: while one may still arrive, a later one must not pass for it."""
        self._free_tickets.append(ticket)


class Blocking:
    """Its `_run(plan)` returns the plan's result, and its `_stream(plan)` is an iterator."""


class Awaiting:
    """Its `_run(plan)` is a coroutine, and its `_stream(plan)` an async iterator."""


class Planning:
    """Its operations return their plans, for a caller that runs them itself."""

    def _run(self, plan: Plan[T]) -> Plan[T]:
        return plan

    _stream = _run


class PlannedMethod(Protocol[P, T_co]):
    @overload
    def __get__(self, client: Planning, owner: type, /) -> Callable[P, Plan[T_co]]: ...
    @overload
    def __get__(self, client: Blocking, owner: type, /) -> Callable[P, T_co]: ...
    @overload
    def __get__(self, client: Awaiting, owner: type, /) -> Callable[P, Pending[T_co]]: ...


class Stream(Protocol[P, T_co]):
    @overload
    def __get__(self, client: Blocking, owner: type, /) -> Callable[P, Iterator[T_co]]: ...
    @overload
    def __get__(self, client: Awaiting, owner: type, /) -> Callable[P, AsyncIterator[T_co]]: ...


def operation(plan: Callable[Concatenate[Any, P], Plan[T]]) -> PlannedMethod[P, T]:
    return cast(PlannedMethod[P, T], _run_by("_run", plan))


class stream(Generic[T]):
    """`@stream[Read]()` marks a plan that emits reads."""

    def __call__(self, plan: Callable[Concatenate[Any, P], Plan[None]]) -> Stream[P, T]:
        method = _run_by("_stream", plan)
        vars(method)["emits"] = get_args(vars(self)["__orig_class__"])[0]
        return cast(Stream[P, T], method)


def _run_by(runner: str, plan: Callable[..., object]) -> object:
    @wraps(plan)
    def method(client: object, /, *arguments: object, **options: object) -> object:
        return getattr(client, runner)(plan(client, *arguments, **options))

    return method
