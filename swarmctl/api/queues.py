"""A work queue, and a task as its holder sees it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from swarmctl.api.leases import HeldLease, Tenure, acquire
from swarmctl.api.plan import Agent, Emit, Pause, Plan, ask, operation, stream
from swarmctl.api.receipts import Written
from swarmctl.model.encoding.values import decode, encode, shown
from swarmctl.model.errors import Overloaded, StorageFailed, SwarmError, Unavailable
from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import Counts, NewTask, TaskInfo
from swarmctl.model.keys.write import check_quorum, check_ttl, check_wait
from swarmctl.model.slots.leases import Ending, Resource
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire import queues as wire
from swarmctl.protocol.wire.queues import Assigned

_SHORTEST_PATIENCE = 6.0
"""Long enough for a replica to find that it reaches no majority. Giving up sooner would blame the replica itself."""


class HeldTask(HeldLease):
    """A task under a lease. `.attempts` counts this one, and `.error` is that of the last which failed."""

    def __init__(self, client: Agent, queue: str, assigned: Assigned, tenure: Tenure) -> None:
        super().__init__(client, assigned.id, tenure)
        self.queue = queue
        self.id = assigned.id
        self.value: Any = decode(assigned.value)
        self.attempts = assigned.attempts
        self.max_attempts = assigned.max_attempts
        self.error = assigned.error
        self._ending_in_doubt: str | None = None
        self._is_finished = False

    def __repr__(self) -> str:
        return f"Task(queue={self.queue!r}, id={self.id!r}, attempts={self.attempts}, remaining={self.remaining:.1f})"

    @operation
    def done(self) -> Plan[None]:
        """Raises LeaseLost if the lease ended first, and the task is offered again. After Unavailable, repeat it."""
        if not self._is_finished:
            yield from self._end(Ending("done"))

    @operation
    def fail(self, error: object, *, retry: bool = True, delay: float | None = None) -> Plan[None]:
        """Offer it again after its backoff, or after `delay`. With no `retry`, or no attempt left, it is dead."""
        return self._end(failure(error, retry, delay))

    @property
    def _resource(self) -> Resource:
        return Resource("task", self.queue, self.id)

    def _note_done(self) -> None:
        """By a transaction."""
        self._is_released = self._is_finished = True
        self._stop_renewing()

    def _leaving(self, raised: BaseException | None) -> Plan[None]:
        """The end of a `with` block."""
        try:
            if self._is_released or not self._is_ours:
                return
            if raised is None:
                yield from self._end(Ending("done"))
                return
            with suppress(SwarmError):  # what the block raised matters more
                yield from self._release() if isinstance(raised, KeyboardInterrupt) else self._end(failure(raised), 0.0)
        finally:
            self._is_released |= self._is_ours and not self.lost
            self._stop_renewing()

    def _end(self, ending: Ending, longest: float = math.inf) -> Plan[None]:
        """It waits for a replica that is restarting or busy for as long as the lease would have lasted."""
        if ending.how != self._ending_in_doubt:  # only the deciders can say what became of that
            self.check()
        now, request = self._client._now, wire.FinishTask(self.queue, self.id, self._tenure.lease_id, ending)
        deadline = now() + min(self.remaining, longest)
        self._is_released, self._ending_in_doubt = True, ending.how
        self._stop_renewing()
        while True:
            try:
                yield from ask(request, max(deadline - now(), _SHORTEST_PATIENCE))
            except (Unavailable, StorageFailed) as error:
                if now() >= deadline or not isinstance(error, Overloaded | StorageFailed):
                    raise Unavailable(f"The task {self.id!r} may be offered again. {error}") from None
                yield Pause(0.1)
            else:
                self._ending_in_doubt, self._is_finished = None, ending.how == "done"
                return


def failure(error: object, retry: bool = True, delay: float | None = None) -> Ending:
    delay = delay if delay is None else tasks.check_seconds(delay, "delay")
    try:
        text = f"{type(error).__name__}: {error}".removesuffix(": ") if isinstance(error, BaseException) else str(error)
    except ValueError:
        text = shown(error)
    return Ending("failed", tasks.as_error(text), delay if retry else math.inf)


W = TypeVar("W", bound=Written)
T = TypeVar("T", bound=HeldTask)


class TaskQueue(Generic[W, T]):
    """A queue. It exists from its first `put`. Every task runs at least once, and has one holder at a time."""

    _receipt: Callable[..., W]
    _task: Callable[[Agent, str, Assigned, Tenure], T]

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
        return (yield from ask(wire.CountTasks(self.name, bool(fresh))))[0]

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
        client, name = self._client, self.name
        acquired = yield from acquire(
            client, Resource("task", name), ttl, 0.0, lambda lease_id, _: wire.TakeTask(name, lease_id, ttl)
        )
        return acquired and self._task(client, name, acquired[1], acquired[0])
