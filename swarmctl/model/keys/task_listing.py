"""Queues and tasks as agents and the operator are shown them."""

from __future__ import annotations

from dataclasses import field
from typing import Any, NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.values import decode
from swarmctl.model.keys.tasks import Named, State, TaskVersion


@frozen
class Counts:
    name: str
    ready: int = 0
    delayed: int = 0
    """Waiting out a `delay`, or a backoff."""
    running: int = 0
    dead: int = 0
    blocked: int = 0
    """Waiting for other tasks."""
    cancelled: int = 0
    paused: bool = False
    stale: bool = field(default=False, compare=False)
    """No majority answered, so this is what one replica holds."""

    @property
    def unfinished(self) -> int:
        return self.ready + self.delayed + self.running + self.blocked


class TaskInfo(NamedTuple):
    """A task as it is listed. Of one that is done, only `id`, `attempts`, `result` and `forgotten` are left."""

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
    """Of its last attempt that failed, or why it died or was cancelled without one."""
    forgotten: float | None
    """Of one that has finished. None while an unfinished task needs its result."""
    traceback: str | None
    timeout: float | None
    after: tuple[Named, ...]
    cause: Named | None
    """The task that it died or was cancelled with."""
    encoded_result: bytes

    @property
    def result(self) -> Any:
        return decode(self.encoded_result) if self.encoded_result else None

    @property
    def value(self) -> Any:
        return decode(self.encoded) if self.encoded else None

    def fields(self) -> dict[str, Any]:
        """As JSON shows it."""
        hidden = ("encoded", "encoded_result", "forgotten")
        shown = {name: each for name, each in self._asdict().items() if name not in hidden}
        return {"id": self.id, "state": self.state, "value": self.value} | shown | {"result": self.result}


def describe(task_id: str, found: TaskVersion, now: float) -> TaskInfo:
    task = found.task
    policy = (task.priority, task.attempts, task.max_attempts, task.backoff, task.keep)
    times, holder = (task.created, task.due or None), (task.lease.holder or None) if task.lease else None
    forgotten = task.forgotten if task.stage == "cancelled" else found.version.expires
    last = (holder, task.taken, task.error, forgotten, task.traceback)
    options = (task.timeout, task.after, task.cause, task.result)
    return TaskInfo(*(task_id, task.state(now), task.value, *policy, *times, *last, *options))
