"""A queue's tasks. Each is one slot: a plain `put` starts it, and every later step is decided.

Puts of one id that did not see each other are siblings, and still one task. A finished task leaves a *stub*: a version
that holds only its last lease's name, and expires after `keep`. `current` says which of a slot's versions is the task.
"""

from __future__ import annotations

import math
from dataclasses import field
from typing import Annotated, Any, Literal, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.values import check_encoded, check_text, decode, shown
from swarmctl.model.errors import InvalidInput, LimitExceeded
from swarmctl.model.slots import kinds
from swarmctl.model.slots.leases import Grant
from swarmctl.model.slots.slot import Slot, Version

KEY_PREFIX = "\0queue:"
"""Queues have names of their own, so they are kept apart from the keys that agents use."""
DAY = 24 * 3600.0
LONGEST_BACKOFF = 3600.0
LONGEST_ERROR = 2000

UnfinishedState = Literal["ready", "delayed", "running", "dead"]
State = Literal[UnfinishedState, "done"]
UNFINISHED_STATES: tuple[UnfinishedState, ...] = ("running", "dead", "ready", "delayed")
"""Those in which a task is still in its queue, in the order that `queue show` lists them."""


def key_of(queue: str) -> str:
    return KEY_PREFIX + queue


def is_queue(key: str) -> bool:
    return key.startswith(KEY_PREFIX)


def queue_of(key: str) -> str:
    return key[len(KEY_PREFIX) :]


def slot_of(task_id: str) -> bytes:
    return kinds.named(kinds.TASK, task_id)


def check_name(name: object) -> str:
    return check_text(name, "queue's name")


def check_task_id(task_id: object) -> str:
    return check_text(task_id, "task's id")


def check_seconds(seconds: object, what: str) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= limits.LONGEST_WAIT:
        raise InvalidInput(f"`{what}` is a number of seconds, from 0 to a year, not {shown(seconds)}.")
    return float(seconds)


def as_error(text: str) -> str:
    return text[:LONGEST_ERROR].encode(errors="replace").decode()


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


def check_new(task: NewTask) -> NewTask:
    priority, attempts = task.priority, task.max_attempts
    if isinstance(priority, bool) or not isinstance(priority, int | float) or not abs(priority) <= 2**53:
        raise InvalidInput(f"`priority` is a number, and the highest goes first. It can't be {shown(priority)}.")
    if type(attempts) is not int or not 0 < attempts < 2**31:
        raise InvalidInput(f"`max_attempts` is a whole number from 1, not {shown(attempts)}.")
    if len(check_encoded(task.value)) > limits.TASK_BYTES:
        raise LimitExceeded(
            f"The task takes {len(task.value):,} bytes, and the limit is {limits.TASK_BYTES:,}. "
            "Put the data under a key, and the key in the task."
        )
    delay, backoff = check_seconds(task.delay, "delay"), check_seconds(task.backoff, "backoff")
    keep = check_seconds(task.keep, "keep")
    return NewTask(check_task_id(task.id), task.value, float(priority), delay, attempts, backoff, keep)


class StoredTask(NamedTuple):
    stage: Literal["waiting", "running", "dead", "done"]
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

    @property
    def token(self) -> int:
        return self.lease.token if self.lease else 0

    @property
    def packed(self) -> bytes:
        return pack((self.stage, self.token, self.lease.id if self.lease else b"") if self.stage == "done" else self)

    def due_in(self, now: float) -> float:
        """Never more than its whole delay, so that a clock that was ahead can't hold it back for a month."""
        return max(0.0, min(self.due - now, self.delay))

    def waiting(self, now: float, delay: float) -> StoredTask:
        """With no delay, it keeps its place in the queue."""
        return self._replace(stage="waiting", due=now + delay if delay else self.due, delay=delay)

    def failed(self, error: str, now: float, delay: float | None) -> StoredTask:
        """Dead if that was its last attempt, or `delay` is infinite. With no `delay`, it backs off."""
        if self.attempts >= self.max_attempts or delay == math.inf:
            return self._replace(stage="dead", error=error)
        if delay is None:
            delay = min(self.backoff * 2 ** min(self.attempts - 1, 40), max(self.backoff, LONGEST_BACKOFF))
        return self.waiting(now, delay)._replace(error=error)

    def dropped(self) -> StoredTask:
        """A stub that is not kept. It names no lease, or the last holder would be told that its `done` had counted."""
        return self._replace(stage="done", lease=self.lease and self.lease._replace(id=b""), keep=0.0)


def _unpacked(packed: bytes) -> StoredTask:
    fields = unpack(packed)
    stage, lease = fields[:2]
    if stage == "done":
        return StoredTask(stage, Grant(lease, fields[2], "", 0.0, True, ending="done"))
    if type(lease) is int:
        return _from_format_2(*fields)
    return StoredTask(stage, lease and Grant(*lease), *fields[2:])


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
    return max(_versions(slot), key=_progress, default=None)


def current(slot: Slot, now: float) -> TaskVersion | None:
    """The version that is the task, or its stub while that is kept. None if the id is unknown."""
    if len(slot.versions) == 1 and (only := slot.versions[0]).value and only.expires is None:  # nearly all
        return TaskVersion(only, _unpacked(only.value))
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


def _progress(each: TaskVersion) -> tuple[int, bool, float]:
    return each.task.token, each.task.stage == "done", -each.task.created


@frozen
class Counts:
    name: str
    ready: int = 0
    delayed: int = 0
    """Waiting out a `delay`, or a backoff."""
    running: int = 0
    dead: int = 0
    stale: bool = field(default=False, compare=False)
    """No majority answered, so this is what one replica holds."""

    @property
    def unfinished(self) -> int:
        return self.ready + self.delayed + self.running


class TaskInfo(NamedTuple):
    """A task as it is listed. Of one that is done, only `id` and `forgotten` are left."""

    id: str
    state: State
    encoded: bytes
    priority: float
    attempts: int
    max_attempts: int
    backoff: float
    keep: float
    created: float
    due: float | None
    holder: str | None
    """Who took it last."""
    taken: float | None
    error: str | None
    """Of its last attempt that failed."""
    forgotten: float | None

    @property
    def value(self) -> Any:
        return decode(self.encoded) if self.encoded else None

    def fields(self) -> dict[str, Any]:
        """As JSON shows it."""
        shown = {name: each for name, each in self._asdict().items() if name not in ("encoded", "forgotten")}
        return {"id": self.id, "state": self.state, "value": self.value} | shown


def describe(task_id: str, found: TaskVersion, now: float) -> TaskInfo:
    task = found.task
    state: State = task.stage if task.stage != "waiting" else "delayed" if task.due_in(now) else "ready"
    policy = (task.priority, task.attempts, task.max_attempts, task.backoff, task.keep)
    times, holder = (task.created, task.due or None), (task.lease.holder or None) if task.lease else None
    return TaskInfo(task_id, state, task.value, *policy, *times, holder, task.taken, task.error, found.version.expires)
