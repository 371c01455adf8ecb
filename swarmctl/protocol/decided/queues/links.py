"""Which tasks wait for which, across all queues. Like a backlog it is an index of the store, filed as that changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from swarmctl.model.keys.tasks import Named, StoredTask, TaskRef, ref_of


class Dependent(NamedTuple):
    """A task that has an `after`, and is not done."""

    phase: Literal["blocked", "cleared", "dead", "cancelled"]
    """Once it is cleared, it waits for nothing, also if it then dies."""
    after: tuple[Named, ...]
    cause: Named | None
    gives_up_at: float
    """On a task that is still unknown, in swarm time."""
    keep: float

    @property
    def needs(self) -> tuple[Named, ...]:
        """The tasks that must not be forgotten meanwhile."""
        return () if self.phase == "cancelled" else self.after


class Links:
    def __init__(self) -> None:
        self.dependents: dict[TaskRef, Dependent] = {}
        self.needed_by: dict[TaskRef, dict[TaskRef, None]] = {}
        self.followed_by: dict[TaskRef, dict[TaskRef, None]] = {}
        """Those that died or were cancelled with it."""
        self.on_change: Callable[[TaskRef, Dependent | None], None] = lambda ref, before: None

    def clear(self) -> None:
        self.dependents, self.needed_by, self.followed_by = {}, {}, {}

    def file(self, ref: TaskRef, task: StoredTask | None) -> None:
        before, now = self.dependents.get(ref), _dependent(task) if task and task.after else None
        if before == now:
            return
        if now:
            self.dependents[ref] = now
        else:
            del self.dependents[ref]
        _refile(self.needed_by, ref, before.needs if before else (), now.needs if now else ())
        _refile(self.followed_by, ref, _causes(before), _causes(now))
        self.on_change(ref, before)


def _dependent(task: StoredTask) -> Dependent:
    phase: Literal["blocked", "cleared", "dead", "cancelled"] = "cleared"
    if task.stage == "cancelled" or task.stage == "blocked" or (task.stage == "dead" and not task.is_cleared):
        phase = task.stage
    return Dependent(phase, task.after, task.cause, (task.retried or task.created) + task.keep, task.keep)


def _causes(dependent: Dependent | None) -> tuple[Named, ...]:
    return (dependent.cause,) if dependent and dependent.cause else ()


def _refile(
    index: dict[TaskRef, dict[TaskRef, None]], ref: TaskRef, before: tuple[Named, ...], now: tuple[Named, ...]
) -> None:
    if before == now:
        return
    for named in before:
        others = index.get(other := ref_of(ref[0], named), {})
        others.pop(ref, None)
        if not others:
            index.pop(other, None)
    for named in now:
        index.setdefault(ref_of(ref[0], named), {})[ref] = None
