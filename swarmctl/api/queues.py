"""A work queue, and a task as its holder sees it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from swarmctl.api.leases import MOST_ASKS, Holding, Term
from swarmctl.api.plan import Agent, Emit, Pause, Plan, ask, operation, stream
from swarmctl.api.receipts import Written
from swarmctl.model import tasks
from swarmctl.model.bookkeeping import CLOCK_MARGIN
from swarmctl.model.config import QuorumSize
from swarmctl.model.errors import LeaseLost, StorageFailed, SwarmError, Unavailable
from swarmctl.model.tasks import Counts, NewTask, TaskInfo
from swarmctl.model.values import decode, encode
from swarmctl.model.write import check_quorum, check_ttl, check_wait
from swarmctl.protocol.wire import queues as wire
from swarmctl.protocol.wire.queues import Assigned, Ending
from swarmctl.protocol.wire.requests import Request

_SHORTEST_PATIENCE = 1.0


class Taken(Holding):
    """A task under a lease. `.attempts` counts this one, and `.error` is that of the last which failed."""

    def __init__(self, client: Agent, queue: str, assigned: Assigned, term: Term) -> None:
        super().__init__(client, assigned.id, term)
        self.queue = queue
        self.id = assigned.id
        self.value: Any = decode(assigned.value)
        self.attempts = assigned.attempts
        self.max_attempts = assigned.max_attempts
        self.error = assigned.error
        self._is_finished = False

    def __repr__(self) -> str:
        return f"Task(queue={self.queue!r}, id={self.id!r}, attempts={self.attempts}, remaining={self.remaining:.1f})"

    @operation
    def done(self) -> Plan[None]:
        """Raises LeaseLost if the lease ended first: the task is then offered again."""
        if not self._is_finished:
            yield from self._end(Ending("done"))
            self._is_finished = True

    @operation
    def fail(self, error: object, *, retry: bool = True, delay: float | None = None) -> Plan[None]:
        """Offer it again after its backoff, or after `delay`. With no `retry`, or no attempt left, it is dead."""
        return self._end(failure(error, retry, delay))

    @operation
    def release(self) -> Plan[None]:
        """Hand it back at once. This attempt does not count."""
        if self._is_ours:
            with suppress(LeaseLost, Unavailable):  # it is offered again anyway
                yield from self._end(Ending("released"), longest=5.0)

    def _leaving(self, raised: BaseException | None) -> Plan[None]:
        """The end of a `with` block."""
        try:
            if self._is_released or not self._is_ours:
                return
            if raised is None:
                yield from self._end(Ending("done"))
                self._is_finished = True
                return
            ending = Ending("released") if isinstance(raised, KeyboardInterrupt) else failure(raised)
            with suppress(SwarmError):  # what the block raised matters more
                yield from self._end(ending, longest=5.0)
        finally:
            self._is_released |= self._is_ours and not self.lost
            self._stop_renewing()

    def _end(self, ending: Ending, longest: float = math.inf) -> Plan[None]:
        """It tries for as long as the lease would have lasted."""
        self.check()
        now, request = self._client._now, wire.FinishTask(self.queue, self.id, self._term.claim, ending)
        deadline, self._is_released = now() + min(self.remaining, longest), True
        self._stop_renewing()
        while True:
            try:
                return (yield from ask(request, max(deadline - now(), _SHORTEST_PATIENCE)))
            except (Unavailable, StorageFailed) as error:
                if now() >= deadline:
                    cause = str(error).replace(" Nothing was written.", "")
                    raise Unavailable(f"The task {self.id!r} may be offered again. {cause}") from None
            yield Pause(0.1)

    @property
    def _subject(self) -> str:
        return f"the task {self.id!r} of {self.queue!r}"

    def _renewal(self) -> Request[None]:
        return wire.RenewTask(self.queue, self.id, self._term.claim)

    def _acknowledge_loss(self) -> Plan[None]:
        yield from ()


def failure(error: object, retry: bool = True, delay: float | None = None) -> Ending:
    delay = delay if delay is None else tasks.check_seconds(delay, "delay")
    text = f"{type(error).__name__}: {error}".removesuffix(": ") if isinstance(error, BaseException) else str(error)
    return Ending("failed", tasks.as_error(text), delay if retry else math.inf)


W = TypeVar("W", bound=Written)
T = TypeVar("T", bound=Taken)


class Tasks(Generic[W, T]):
    """A queue. It exists from its first `put`. Every task runs at least once, and has one holder at a time."""

    _receipt: Callable[..., W]
    _task: Callable[[Agent, str, Assigned, Term], T]

    def __init__(self, client: Agent, name: str) -> None:
        self.name = tasks.check_name(name)
        self._client = client

    def __repr__(self) -> str:
        return f"Queue({self.name!r})"

    @operation
    def put(
        self,
        value: Any,
        *,
        id: str | None = None,
        priority: float = 0,
        delay: float = 0,
        max_attempts: int = 5,
        backoff: float = 1,
        keep: float = tasks.DAY,
        w: QuorumSize | None = None,
    ) -> Plan[W]:
        """Add a task. It works in a partition. The receipt's `.key` is the id, and `.repeated` says that it was known.

        An id is one task until `keep` seconds after that is done. The highest `priority` goes first. After a failure
        it waits `backoff` seconds, and twice as long after each further one.
        """
        task_id = self._client._random_bytes(12).hex() if id is None else id
        task = tasks.check_new(NewTask(task_id, encode(value), priority, delay, max_attempts, backoff, keep))
        outcome, (is_new,) = yield from ask(wire.PutTasks(self.name, [task], w if w is None else check_quorum(w)))
        return self._receipt(self._client, task_id, w, outcome._replace(repeated=not is_new))

    @operation
    def take(self, ttl: float = 30.0, *, wait: float = 0.0) -> Plan[T | None]:
        """None if no task is ready, still after `wait` seconds. Without a majority it raises Unavailable."""
        client, ttl = self._client, check_ttl(ttl)
        deadline = client._now() + check_wait(wait)
        while not (task := (yield from self._take_once(ttl))) and client._now() < deadline:
            is_called, patience = False, wire.LONGEST_HOLD + client._timeout
            while not is_called and (left := deadline - client._now()) > 0:
                is_called = yield from ask(wire.AwaitTask(self.name, left), patience)
        return task or None

    @operation
    def counts(self, *, fresh: bool = True) -> Plan[Counts]:
        """As the deciders have them. Without a majority, or `fresh`, they are this replica's own, and `.stale`."""
        return (yield from ask(wire.CountTasks(self.name, fresh)))[0]

    @stream[TaskInfo]()
    def tasks(self) -> Plan[None]:
        """Every task that is not done, by id. Without a majority, they are as this agent's replica holds them."""
        after = None
        while True:
            listed, after = yield from ask(wire.ListTasks(self.name, after, fresh=after is None))
            yield Emit(listed)
            if after is None:
                return

    def _take_once(self, ttl: float) -> Plan[T | None]:
        client, claim = self._client, self._client._random_bytes(12)
        try:
            for _ in range(MOST_ASKS):  # asked again, a take renews its own lease
                asked_at = client._now()
                if not (assigned := (yield from ask(wire.TakeTask(self.name, claim, ttl)))):
                    return None
                term = Term(claim, assigned.token, ttl, asked_at + ttl * CLOCK_MARGIN)
                if term.ends_at - client._now() > ttl / 2:
                    break
            assert assigned
            return self._task(client, self.name, assigned, term)
        except GeneratorExit:
            raise
        except BaseException:  # it may have been granted all the same, and only we know that nobody has it
            with suppress(SwarmError):
                yield from ask(wire.FinishTask(self.name, None, claim, Ending("released")), _SHORTEST_PATIENCE)
            raise
