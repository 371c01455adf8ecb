"""A queue's tasks. Each is one slot: a plain `put` starts it, and every later step is decided.

Puts of one id that did not see each other are siblings, and still one task. A task that is done leaves a *stub*: a
version with little but its result, which expires after `keep`. `current` says which of a slot's versions is the task.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.values import check_encoded, check_text, shown
from swarmctl.model.errors import InvalidInput, LimitExceeded
from swarmctl.model.slots import kinds
from swarmctl.model.slots.leases import Ending, Grant
from swarmctl.model.slots.slot import Slot, Version

KEY_PREFIX = "\0queue:"
"""Queues have names of their own, so they are kept apart from the keys that agents use."""
DAY = 24 * 3600.0
LONGEST_BACKOFF = 3600.0
LONGEST_ERROR = 2000

LONGEST_TRACEBACK = 8000
PAUSE_ID = ""
"""No task has this id. Its slot holds a value while the queue is paused."""
_SUSPECT_AFTER = 2

Stage = Literal["blocked", "waiting", "running", "dead", "cancelled", "done", "dropped", "paused"]
ListedState = Literal["blocked", "ready", "delayed", "running", "dead", "cancelled"]
State = Literal[ListedState, "done"]
LISTED_STATES: tuple[ListedState, ...] = ("running", "dead", "ready", "delayed", "blocked", "cancelled")
"""Those in which a task is still in its queue, in the order that `queue show` lists them."""

TaskRef = tuple[str, str]
"""A queue and an id."""
Named = str | TaskRef
"""As one task names another: by the id alone, if they are of one queue."""


def key_of(queue: str) -> str:
    return KEY_PREFIX + queue


def is_queue(key: str) -> bool:
    return key.startswith(KEY_PREFIX)


def queue_of(key: str) -> str:
    return key[len(KEY_PREFIX) :]


def slot_of(task_id: str) -> bytes:
    return kinds.TASK + task_id.encode()


def ref_of(queue: str, named: Named) -> TaskRef:
    return (queue, named) if isinstance(named, str) else named


def named_from(queue: str, ref: TaskRef) -> Named:
    return ref[1] if ref[0] == queue else ref


def task_name(named: Named) -> str:
    return repr(named[:200]) if isinstance(named, str) else f"{named[1][:200]!r} of the queue {named[0][:200]!r}"


def other_queues(after: Iterable[Named]) -> list[str]:
    return list({named[0]: None for named in after if not isinstance(named, str)})


def check_name(name: object) -> str:
    return check_text(name, "queue's name")


def check_task_id(task_id: object) -> str:
    return check_text(task_id, "task's id")


def check_seconds(seconds: object, what: str) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= limits.LONGEST_WAIT:
        raise InvalidInput(f"`{what}` is a number of seconds, from 0 to a year, not {shown(seconds)}.")
    return float(seconds)


def check_after(queue: str, after: object) -> tuple[Named, ...]:
    """In the shortest form, and each once."""
    if isinstance(after, str | bytes) or not isinstance(after, Iterable):
        raise InvalidInput(f'`after` is a list, such as ["an id", ("another queue", "an id")], not {shown(after)}.')
    found: dict[Named, None] = {}
    for number, each in enumerate(after):
        if number == limits.AWAITED_TASKS:
            raise LimitExceeded(f"A task waits for at most {number:,} others. Join them in groups, and join those.")
        match each:
            case (name, task_id):
                found[named_from(queue, (check_name(name), check_task_id(task_id)))] = None
            case _:
                found[check_text(each, "id in `after`")] = None
    return tuple(found)


def check_result(result: bytes) -> bytes:
    if result and len(check_encoded(result)) > limits.TASK_BYTES:
        raise LimitExceeded(
            f"The result takes {len(result):,} bytes, and the limit is {limits.TASK_BYTES:,}. "
            "Put the data under a key, and the key in the result."
        )
    return result


def check_ending(ending: Ending) -> Ending:
    if ending.how == "expired":
        raise InvalidInput("Only the deciders expire a lease. Its holder makes a task done, failed or released.")
    if ending.delay not in (None, math.inf):
        check_seconds(ending.delay, "delay")
    check_result(ending.result)
    return ending._replace(error=as_error(ending.error), traceback=ending.traceback and as_traceback(ending.traceback))


def as_error(text: str) -> str:
    return text[:LONGEST_ERROR].encode(errors="replace").decode()


def as_traceback(text: str) -> str:
    """Its end says the most."""
    return text[-LONGEST_TRACEBACK:].encode(errors="replace").decode()


QueueName = Annotated[str, check_name]
TaskId = Annotated[str, check_task_id]


class NewTask(NamedTuple):
    id: str
    value: bytes
    priority: float = 0
    delay: float = 0.0
    max_attempts: int = 5
    backoff: float = 1.0
    keep: float = DAY
    after: tuple[Named, ...] = ()
    timeout: float | None = None

    @property
    def size(self) -> int:
        return len(self.value) + (len(pack(self.after)) if self.after else 0)

    def stored(self, created: float, number: int, now: float) -> StoredTask:
        policy, due = (
            (self.priority, self.max_attempts, self.backoff, self.keep),
            now + self.delay if self.delay else 0.0,
        )
        task = StoredTask("waiting", None, self.value, *policy, created, number, due, self.delay, timeout=self.timeout)
        return task._replace(stage="blocked", after=self.after) if self.after else task

    def packed(self, created: float, number: int, now: float) -> bytes:
        """As it is stored. A task that is simply ready leaves out the fields that have their defaults."""
        _, value, priority, delay, max_attempts, backoff, keep, after, timeout = self
        if delay or after or timeout:
            return self.stored(created, number, now).packed
        return pack(("waiting", None, value, priority, max_attempts, backoff, keep, created, number))


def check_new(task: NewTask) -> NewTask:
    priority, attempts = task.priority, task.max_attempts
    if isinstance(priority, bool) or not isinstance(priority, int | float) or not abs(priority) <= 2**53:
        raise InvalidInput(f"`priority` is a number, and the highest goes first. It can't be {shown(priority)}.")
    if type(attempts) is not int or not 0 < attempts < 2**31:
        raise InvalidInput(f"`max_attempts` is a whole number from 1, not {shown(attempts)}.")
    delay, backoff = check_seconds(task.delay, "delay"), check_seconds(task.backoff, "backoff")
    keep, after = check_seconds(task.keep, "keep"), task.after and check_after("", task.after)
    if (timeout := None if task.timeout is None else check_seconds(task.timeout, "timeout")) == 0:
        raise InvalidInput("A `timeout` of 0 leaves a task no time. Give more, or None for no limit.")
    check_encoded(task.value)
    return check_own(NewTask(task.id, task.value, float(priority), delay, attempts, backoff, keep, after, timeout))


def check_page(page: Sequence[NewTask]) -> Sequence[NewTask]:
    """Of one request, whose types are checked already. Its tasks mostly share their options."""
    if len(page) > limits.TASKS_AT_ONCE:
        raise LimitExceeded(f"One request puts at most {limits.TASKS_AT_ONCE:,} tasks. Send several.")
    checked, options = [], None
    for task in page:
        if task[2:] == options:
            check_encoded(task.value)
            checked.append(check_own(task))
        else:
            checked.append(task := check_new(task))
            options = task[2:]
    return checked


def check_own(task: NewTask) -> NewTask:
    """What differs between tasks that are put with the same options."""
    if check_task_id(task.id) in task.after:
        raise InvalidInput(f"The task {task_name(task.id)} would wait for itself. Take its id out of `after`.")
    if task.size > limits.TASK_BYTES:
        raise LimitExceeded(
            f"The task takes {task.size:,} bytes{', with its `after`' * bool(task.after)}, and the limit is "
            f"{limits.TASK_BYTES:,}. Put the data under a key, and the key in the task."
        )
    return task


class StoredTask(NamedTuple):
    stage: Stage
    lease: Grant | None = None
    """Its latest, once it has been taken."""
    value: bytes = b""
    priority: float = 0.0
    max_attempts: int = 0
    backoff: float = 0.0
    keep: float = 0.0
    created: float = 0.0
    number: int = 0
    """Orders the tasks that were put at one instant."""
    due: float = 0.0
    """In swarm time. 0 if it has no delay, so that no difference between clocks holds it back."""
    delay: float = 0.0
    """How far off `due` was when it was set."""
    attempts: int = 0
    error: str | None = None
    taken: float | None = None
    timeout: float | None = None
    is_overdue: bool = False
    """Its lease was revoked for passing the timeout."""
    traceback: str | None = None
    lapses: int = 0
    """How many of its last attempts ended with no word from their holders."""
    after: tuple[Named, ...] = ()
    is_cleared: bool = False
    """All that it waited for were done."""
    cause: Named | None = None
    """It died or was cancelled with this one."""
    retried: float | None = None
    result: bytes = b""
    forgotten: float | None = None
    """When its `keep` ends, if it has finished and its version does not expire."""
    is_decided: bool = False
    """The proposer wrote it, and so it outranks a repeated put."""

    @property
    def token(self) -> int:
        return self.lease.token if self.lease else 0

    @property
    def is_held(self) -> bool:
        """While it is running, or was cancelled and its worker has yet to let go."""
        return self.lease is not None and not self.lease.released

    @property
    def is_finished(self) -> bool:
        return self.stage in ("done", "cancelled", "dropped")

    @property
    def is_suspect(self) -> bool:
        """It may be what kills its workers. An agent holds one such at a time, so that it takes no other with it."""
        return self.lapses >= _SUSPECT_AFTER

    @property
    def packed(self) -> bytes:
        if self.stage != "done":
            return pack(self)
        return pack(
            (self.stage, self.token, self.lease.id if self.lease else b"", self.attempts, self.result, self.forgotten)
        )

    def state(self, now: float) -> State:
        if self.stage == "waiting" or self.stage == "paused":
            return "delayed" if self.due_in(now) else "ready"
        return "cancelled" if self.stage == "dropped" else self.stage

    def has_outlived_keep(self, now: float) -> bool:
        """It stays only while other tasks need it. A put of its id is a new task, which waits beside it till then."""
        return self.forgotten is not None and self.forgotten <= now

    def due_in(self, now: float) -> float:
        """Never more than its whole delay, so that a clock that was ahead can't hold it back for a month."""
        return max(0.0, min(self.due - now, self.delay))

    def running(self, lease: Grant, now: float) -> StoredTask:
        return self._replace(stage="running", lease=lease, attempts=self.attempts + 1, taken=now, is_decided=True)

    def waiting(self, now: float, delay: float) -> StoredTask:
        """With no delay, it keeps its place in the queue."""
        return self._replace(stage="waiting", due=now + delay if delay else self.due, delay=delay)

    def failed(self, error: str, now: float, delay: float | None, traceback: str | None = None) -> StoredTask:
        """Dead if that was its last attempt, or `delay` is infinite. With no `delay`, it backs off."""
        task = self._replace(error=error, traceback=traceback, lapses=0, is_overdue=False)
        if self.attempts >= self.max_attempts or delay == math.inf:
            return task._replace(stage="dead")
        if delay is None:
            delay = min(self.backoff * 2 ** min(self.attempts - 1, 40), max(self.backoff, LONGEST_BACKOFF))
        return task.waiting(now, delay)

    def lapsed(self, error: str, now: float) -> StoredTask:
        """One lapse makes it no suspect, or a single crash would slow all that it cut short. Its last attempt does."""
        lapses = _SUSPECT_AFTER if self.attempts + 1 >= self.max_attempts else self.lapses + 1
        return self.failed(error, now, 0.0)._replace(lapses=lapses)

    def revoked(self) -> StoredTask:
        """Also a lease that has run out and was not ended, since a repeat of its `take` would renew it."""
        return self._replace(lease=self.lease._replace(revoked=True)) if self.lease and self.is_held else self

    def anew(self, now: float) -> StoredTask:
        """Retried. If its worker has yet to let go, it is ready once that has."""
        task = self._replace(cause=None, retried=now, forgotten=None, lapses=0, is_overdue=False)
        if self.stage == "cancelled" or not self.attempts:
            task = task._replace(error=None)
        if self.is_held:
            return task._replace(stage="running", attempts=1)
        stage: Stage = "blocked" if self.after and not self.is_cleared else "waiting"
        return task._replace(stage=stage, attempts=0, due=0.0 if self.attempts else self.due)

    def dropped(self) -> StoredTask:
        """It is not kept, but for the tasks that wait for it to learn of it."""
        return StoredTask("dropped", self.lease)


_BLANK = tuple(StoredTask("waiting"))
_SIMPLY_READY = b"\x99" + pack("waiting")
"""How the short form of `NewTask.packed` begins: an array of nine."""
_new = tuple.__new__


def order_if_simply_ready(slot: Slot) -> tuple[float, float, int] | None:
    """The priority, time and number of a task that was put once, waits for nothing, and has never been taken."""
    if len(slot.versions) == 1 and (packed := slot.versions[0].value) and packed.startswith(_SIMPLY_READY):
        fields = unpack(packed)
        return fields[3], fields[7], fields[8]
    return None


def _unpacked(packed: bytes) -> StoredTask:
    fields = unpack(packed)
    stage, lease = fields[:2]
    if stage == "done":
        attempts, result, forgotten = fields[3:] or (0, b"", None)  # 0.2 kept none of them
        grant = Grant(lease, fields[2], "", 0.0, True, ending="done")
        return StoredTask(stage, grant, attempts=attempts, result=result, forgotten=forgotten)
    if type(lease) is int:
        return _from_format_2(*fields)
    return _new(StoredTask, (stage, lease and Grant(*lease), *fields[2:], *_BLANK[len(fields) :]))


def _from_format_2(stage: Literal["waiting", "running", "dead"], token: int, lease_id: bytes, *rest: Any) -> StoredTask:
    """0.2 stored the fields of a task's lease among the task's own."""
    value, priority, most, backoff, keep, created, number, due, attempts, error, holder, taken, *timing = rest
    ttl, era, renewed_at, delay = timing
    lease = Grant(token, lease_id, holder, ttl, stage != "running", era, renewed_at, renewed_at) if token else None
    policy = (priority, most, backoff, keep)
    return StoredTask(stage, lease, value, *policy, created, number, due, delay, attempts, error, taken)


class TaskVersion(NamedTuple):
    version: Version
    task: StoredTask


def furthest(slot: Slot) -> TaskVersion | None:
    """The version with the latest lease, and of several puts the first. It may be a stub that has expired."""
    return found[0] if len(found := _versions(slot)) == 1 else max(found, key=_progress, default=None)


def current(slot: Slot, now: float) -> TaskVersion | None:
    """The version that is the task, or its stub while that is kept. None if the id is unknown."""
    if len(slot.versions) == 1 and (only := slot.versions[0]).value and only.expires is None:  # nearly all
        return _new(TaskVersion, (only, _unpacked(only.value)))
    if not (found := _versions(slot)):
        return None
    best = max(found, key=_progress)
    if (forgotten := best.version.expires) is None:
        return best
    if forgotten <= best.version.time:  # it was not to be kept at all, so no reading of a clock may hide a put
        forgotten = -math.inf
    # The stub's siblings are puts that it did not see. Those from while it was kept are repeats, and the rest are new.
    anew = [each for each in found if each.version.expires is None and each.version.time >= forgotten]
    return max(anew, key=_progress) if anew else None if forgotten <= now else best


def outliving(slot: Slot, now: float) -> list[Version]:
    """What stays when a stub expires. The repeats that it hid go with it, or they would then run."""
    found = current(slot, now)
    return [found.version] if found else []


def _versions(slot: Slot) -> list[TaskVersion]:
    return [TaskVersion(version, _unpacked(version.value)) for version in slot.versions if version.value]


def _progress(each: TaskVersion) -> tuple[int, bool, bool, float]:
    return each.task.token, each.task.is_finished, each.task.is_decided, -each.task.created
