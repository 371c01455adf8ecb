"""A work queue, and a task as its holder sees it."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar, cast

from swarmctl.api.leases import HeldLease, Tenure, acquire
from swarmctl.api.models import Model, check_model, from_stored, to_stored
from swarmctl.api.plan import Agent, Emit, Pause, Plan, ask, operation, stream
from swarmctl.api.receipts import Written
from swarmctl.model import limits
from swarmctl.model.encoding.values import check_text, decode, encode, shown
from swarmctl.model.errors import (
    InvalidInput,
    LeaseLost,
    OutcomeUnknown,
    Overloaded,
    StorageFailed,
    SwarmError,
    Unavailable,
)
from swarmctl.model.keys import tasks
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.keys.tasks import Named, NewTask
from swarmctl.model.keys.write import check_quorum, check_ttl, check_wait
from swarmctl.model.slots.leases import Ending, Resource
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire import queues as wire
from swarmctl.protocol.wire.queues import Action, Assigned
from swarmctl.protocol.wire.requests import Release

_SHORTEST_PATIENCE = 6.0
"""Long enough for a replica to find that it reaches no majority. Giving up sooner would blame the replica itself."""
_WATCH_AFTER = 0.5
"""A task that is over by then is spared the request that waits for its cancellation."""


class TaskModels(NamedTuple):
    value: Model = None
    result: Model = None


class TypedTaskInfo(TaskInfo):
    """Of a queue with a model."""

    _models: TaskModels

    @property
    def value(self) -> Any:
        value = super().value
        return from_stored(self._models.value, value, f"The task {self.id!r}") if self.encoded else None

    @property
    def result(self) -> Any:
        result = super().result
        return None if result is None else from_stored(self._models.result, result, f"The result of {self.id!r}")

    def fields(self) -> dict[str, Any]:
        return TaskInfo(*self).fields()


class HeldTask(HeldLease):
    """A task under a lease. `.attempts` counts this one, and `.error` is that of the last which failed."""

    _HOW_LOST = "ran out, or was taken away by a cancellation, its timeout or the operator"
    _models = TaskModels()

    def __init__(self, client: Agent, queue: str, assigned: Assigned, tenure: Tenure) -> None:
        super().__init__(client, assigned.id, tenure)
        self.queue = queue
        self.id = assigned.id
        self._encoded = assigned.value
        self.attempts = assigned.attempts
        self.max_attempts = assigned.max_attempts
        self.error = assigned.error
        self.after = assigned.after
        """The tasks that it waited for."""
        self._ending_in_doubt: str | None = None
        self._is_finished = False
        self._is_about_to_end: Callable[[], bool] = lambda: False
        """Whether a transaction that is still open has its `done`. Ending it sooner would lose that one's writes."""

    @cached_property
    def value(self) -> Any:
        """One that does not fit the queue's model raises here, and not in `take`, so a `with` block fails the task."""
        return from_stored(self._models.value, decode(self._encoded), f"The task {self.id!r}")

    def __repr__(self) -> str:
        return f"Task(queue={self.queue!r}, id={self.id!r}, attempts={self.attempts}, remaining={self.remaining:.1f})"

    @operation
    def done(self, result: Any = None) -> Plan[None]:
        """Raises LeaseLost if the lease ended first, and the task is offered again. After Unavailable, repeat it."""
        if not self._is_finished:
            yield from self._end(self._success(result))

    @operation
    def fail(self, error: object, *, retry: bool = True, delay: float | None = None) -> Plan[None]:
        """Offer it again after its backoff, or after `delay`. With no `retry`, or no attempt left, it is dead."""
        return self._end(failure(error, retry, delay))

    @property
    def _resource(self) -> Resource:
        return Resource("task", self.queue, self.id)

    @property
    def _tend_in(self) -> float:
        return min(self._renew_in, _WATCH_AFTER)

    def _tend(self) -> Plan[None]:
        """Between renewals it waits to hear that the next would be refused."""
        is_revoked = False
        if (wait := self._renew_in) > _WATCH_AFTER:
            with suppress(Unavailable, StorageFailed):
                request = wire.AwaitRevocation(self.queue, self.id, self._tenure.lease_id, wait)
                is_revoked = yield from ask(request, wait + self.ttl / 6)
        if is_revoked or not self._renew_in:
            yield from self._renew()

    def _success(self, result: Any) -> Ending:
        return success(None if result is None else to_stored(self._models.result, result))

    def _note_done(self) -> None:
        """By a transaction."""
        self._is_released = self._is_finished = True
        self._stop_renewing()

    def _leaving(self, raised: BaseException | None) -> Plan[None]:
        """The end of a `with` block."""
        try:
            if self._is_released or not self._is_ours or (raised is None and self._is_about_to_end()):
                return
            if raised is None:
                yield from self._end(success(None))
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
                yield from self._send_ending(request, max(deadline - now(), _SHORTEST_PATIENCE))
            except (Unavailable, StorageFailed) as error:
                if now() >= deadline or not isinstance(error, Overloaded | StorageFailed):
                    raise Unavailable(f"The task {self.id!r} may be offered again. {error}") from None
                yield Pause(0.1)
            else:
                self._ending_in_doubt, self._is_finished = None, ending.how == "done"
                return

    def _send_ending(self, request: wire.FinishTask, patience: float | None = None) -> Plan[None]:
        try:
            yield from ask(request, patience)
        except LeaseLost:
            with suppress(SwarmError):  # if it was taken away, the next holder waits only until we know
                yield from ask(Release(self._resource, self._tenure.lease_id), 1.0)
            raise


def success(result: Any) -> Ending:
    return Ending("done", result=b"" if result is None else tasks.check_result(encode(result)))


def failure(error: object, retry: bool = True, delay: float | None = None) -> Ending:
    delay = delay if delay is None else tasks.check_seconds(delay, "delay")
    try:
        text = f"{type(error).__name__}: {error}".removesuffix(": ") if isinstance(error, BaseException) else str(error)
    except ValueError:
        text = shown(error)
    ending = Ending("failed", tasks.as_error(text), delay if retry else math.inf)
    if isinstance(error, BaseException) and error.__traceback__:
        return ending._replace(traceback=tasks.as_traceback("".join(traceback.format_exception(error))))
    return ending


def new_tasks(client: Agent, queue: str, values: Iterable[tuple[str | None, Any]], like: NewTask) -> list[NewTask]:
    """One for each id and value, with the options of `like`, which is as a user gave it."""
    options = tasks.check_new(like._replace(id="-", value=encode(None), after=()))._replace(
        after=tasks.check_after(queue, like.after)
    )[2:]
    # Ids that follow each other go to one place in each store's index. Random ones would touch all of its pages.
    numbers = count(int.from_bytes(client._random_bytes(12), "big"))
    return [
        tasks.check_own(NewTask(f"{next(numbers):024x}" if id is None else id, encode(value), *options))
        for id, value in values
    ]


def in_pages(new: Iterable[NewTask]) -> Iterator[list[NewTask]]:
    """Each for one request."""
    page, size = list[NewTask](), 0
    for task in new:
        page.append(task)
        size += task.size
        if len(page) == limits.TASKS_AT_ONCE or size >= limits.MIB:
            yield page
            page, size = [], 0
    if page:
        yield page


W = TypeVar("W", bound=Written)
T = TypeVar("T", bound=HeldTask)


class TaskQueue(Generic[W, T]):
    """A queue. It exists from its first `put`. Every task runs at least once, and has one holder at a time."""

    _receipt: Callable[..., W]
    _task: Callable[[Agent, str, Assigned, Tenure], T]

    def __init__(self, client: Agent, name: str, model: Model = None, result_model: Model = None) -> None:
        self.name = tasks.check_name(name)
        self._client = client
        self._models = TaskModels(check_model(model), check_model(result_model))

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
        after: Iterable[Named] = (),
        timeout: float | None = None,
        w: QuorumSize | None = None,
    ) -> Plan[W]:
        """Add a task. It works in a partition. The receipt's `.key` is the id, and `.repeated` says that it was known.

        An id is one task until `keep` seconds after that is done. The highest `priority` goes first. After a failure
        it waits `backoff` seconds, and twice as long after each further one. It is blocked until the tasks in
        `after` are done: each an id, or a queue and an id. An attempt fails once it has taken `timeout` seconds.
        """
        like = NewTask("", b"", priority, delay, max_attempts, backoff, keep, cast(Any, after), timeout)
        return (yield from self._put([(id, value)], like, w))[0]

    @operation
    def put_many(
        self,
        values: Mapping[str, Any] | Iterable[Any],
        *,
        priority: float = 0,
        delay: float = 0,
        max_attempts: int = 5,
        backoff: float = 1,
        keep: float = tasks.DAY,
        after: Iterable[Named] = (),
        timeout: float | None = None,
        w: QuorumSize | None = None,
    ) -> Plan[list[W]]:
        """As `put`, for values by id or values alone, with a receipt for each. If any is not valid, none is put."""
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise InvalidInput(f"`put_many` takes a dict of values by id, or a list of values, not {shown(values)}.")
        like = NewTask("", b"", priority, delay, max_attempts, backoff, keep, cast(Any, after), timeout)
        if isinstance(values, Mapping):
            return self._put(((tasks.check_task_id(id), value) for id, value in values.items()), like, w)
        return self._put(((None, value) for value in values), like, w)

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
    def get(self, id: str, *, fresh: bool = True) -> Plan[TaskInfo | None]:
        """None if the id is unknown. It needs a majority, unless `fresh` is false: it then reads this replica."""
        task = yield from ask(wire.GetTask(self.name, tasks.check_task_id(id), bool(fresh)))
        return task and self._typed(task)

    @operation
    def wait(self, id: str, timeout: float | None = None) -> Plan[TaskInfo | None]:
        """The task, once it is done, dead or cancelled. None at the timeout. It may be put meanwhile."""
        client, id = self._client, tasks.check_task_id(id)
        deadline = client._now() + check_wait(math.inf if timeout is None else timeout, "`timeout`")
        while True:
            request = wire.AwaitEnd(self.name, id, max(0.0, min(deadline - client._now(), wire.LONGEST_HOLD)))
            if (ended := (yield from ask(request, request.wait + client._timeout))) or client._now() >= deadline:
                return ended and self._typed(ended)

    @operation
    def cancel(self, id: str | None = None, *, prefix: str | None = None) -> Plan[int]:
        """Its holder loses it, and those that wait for it are cancelled too. Gives how many it changed itself."""
        return self._change("cancel", id, prefix)

    @operation
    def retry(self, id: str | None = None, *, prefix: str | None = None) -> Plan[int]:
        """Give a dead or cancelled task all its attempts again. Those that it took with it come back too."""
        return self._change("retry", id, prefix)

    @operation
    def drop(self, id: str | None = None, *, prefix: str | None = None) -> Plan[int]:
        """Forget a task that is neither running nor done. Those that wait for it are cancelled."""
        return self._change("drop", id, prefix)

    @operation
    def release(self, id: str | None = None, *, prefix: str | None = None) -> Plan[int]:
        """Take a task from its holder, at no cost in attempts. It is ready once that has heard, or its lease ends."""
        return self._change("release", id, prefix)

    @operation
    def pause(self) -> Plan[None]:
        """Hand out nothing until `resume`. Tasks can still be put, and those that are running go on."""
        yield from ask(wire.PauseQueue(self.name, True))

    @operation
    def resume(self) -> Plan[None]:
        yield from ask(wire.PauseQueue(self.name, False))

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
            yield Emit(map(self._typed, listed))
            if after is None:
                return

    def _typed(self, task: TaskInfo) -> TaskInfo:
        if any(self._models):
            task = TypedTaskInfo(*task)
            task._models = self._models
        return task

    def _put(self, values: Iterable[tuple[str | None, Any]], like: NewTask, w: QuorumSize | None) -> Plan[list[W]]:
        client, w = self._client, w if w is None else check_quorum(w)
        values = ((id, to_stored(self._models.value, value)) for id, value in values)
        pages, answers = list(in_pages(new_tasks(client, self.name, values, like))), list[wire.TasksPut]()
        for page in pages:
            try:
                answers.append((yield from ask(wire.PutTasks(self.name, page, w, page is not pages[-1]))))
            except SwarmError as error:
                if not answers:
                    raise
                raise OutcomeUnknown(
                    f"The first {sum(len(each.new) for each in answers):,} of {sum(map(len, pages)):,} tasks were put. "
                    f"With ids it is safe to repeat. Of the next {len(page):,}: {error}"
                ) from None
        receipts: list[W] = []
        for page, (outcome, were_new) in zip(pages, answers, strict=True):
            last = answers[-1].outcome  # whoever holds an actor's write holds its earlier ones
            if not outcome.committed and last.actor == outcome.actor and last.counter >= outcome.counter:
                outcome = last
            outcomes = outcome._replace(repeated=True), outcome._replace(repeated=False)
            receipts += [
                self._receipt(client, it.id, w, outcomes[is_new]) for it, is_new in zip(page, were_new, strict=True)
            ]
        return receipts

    def _change(self, action: Action, id: str | None, prefix: str | None) -> Plan[int]:
        if prefix is None and id is not None:
            return len((yield from ask(wire.ChangeTasks(self.name, action, [tasks.check_task_id(id)]))).changed)
        if prefix is None or id is not None:
            raise InvalidInput(f"Give `{action}` either a task's id or a `prefix`.")
        prefix, after, changed = check_text(prefix, "prefix", may_be_empty=True), None, 0
        while True:
            listed, after = yield from ask(wire.ListTasks(self.name, after, fresh=after is None, prefix=prefix))
            ids = [each.id for each in listed]
            while ids:
                mended = yield from ask(wire.ChangeTasks(self.name, action, ids[: wire.MENDED_AT_ONCE]))
                ids, changed = ids[mended.examined :], changed + len(mended.changed)
            if after is None:
                return changed

    def _take_once(self, ttl: float) -> Plan[T | None]:
        client, name = self._client, self.name
        acquired = yield from acquire(
            client, Resource("task", name), ttl, 0.0, lambda lease_id, _: wire.TakeTask(name, lease_id, ttl)
        )
        if not acquired:
            return None
        task = self._task(client, name, acquired[1], acquired[0])
        task._models = self._models
        return task
