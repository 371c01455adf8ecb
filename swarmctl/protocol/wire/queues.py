"""What a client asks of its replica, for queues. What that asks of the proposer is in `queue_commands.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from swarmctl.model import tasks
from swarmctl.model.clock import CheckedClock
from swarmctl.model.config import QuorumSize
from swarmctl.model.frozen import frozen
from swarmctl.model.tasks import Counts, NewTask, QueueName, TaskId, TaskInfo
from swarmctl.model.write import Outcome, check_ttl, check_wait
from swarmctl.protocol.wire.requests import AgentRequest, ClaimId, OperatorRequest, Request

LONGEST_HOLD = 20.0
"""How long a worker waits to be called before it asks again, in case the call was lost."""


class Assigned(NamedTuple):
    id: str
    value: bytes
    token: int
    attempts: int
    max_attempts: int
    error: str | None
    follows: CheckedClock
    """The writes that led to it."""


class Ending(NamedTuple):
    how: Literal["done", "failed", "released"]
    error: str = ""
    delay: float | None = None
    """Of a failed task, in place of its backoff. If infinite, the task is dead."""


def check_ending(ending: Ending) -> Ending:
    if ending.delay not in (None, math.inf):
        tasks.check_seconds(ending.delay, "delay")
    return ending._replace(error=ending.error[: tasks.LONGEST_ERROR])


class Mended(NamedTuple):
    changed: list[str]
    examined: int
    """How many of the first ids."""


class TasksPut(NamedTuple):
    outcome: Outcome
    new: list[bool]


@frozen
class PutTasks(Request[TasksPut]):
    queue: QueueName
    tasks: Sequence[Annotated[NewTask, tasks.check_new]]
    w: QuorumSize | None

    @property
    def unticketed_writes(self) -> int:
        return len(self.tasks)


@frozen
class TakeTask(AgentRequest[Assigned | None]):
    queue: QueueName
    claim: ClaimId
    ttl: Annotated[float, check_ttl]


@frozen
class AwaitTask(AgentRequest[bool]):
    """True once one may be ready. It takes none, so a worker that dies while it waits costs no task an attempt."""

    weight = 1 / 16
    queue: QueueName
    wait: Annotated[float, check_wait]


@frozen
class RenewTask(AgentRequest[None]):
    queue: QueueName
    id: TaskId
    claim: ClaimId


@frozen
class FinishTask(AgentRequest[None]):
    queue: QueueName
    id: TaskId | None
    """None if the `take` was given up, perhaps before it was answered."""
    claim: ClaimId
    ending: Annotated[Ending, check_ending]


@frozen
class CountTasks(Request[list[Counts]]):
    queue: QueueName | None
    """None for every queue."""
    fresh: bool = True


class TaskPage(NamedTuple):
    tasks: list[TaskInfo]
    rest: str | None
    """The id to go on after."""


@frozen
class ListTasks(Request[TaskPage]):
    """By id, as this replica holds them."""

    weight = 4.0
    queue: QueueName
    after: str | None
    with_done: bool = False
    fresh: bool = False
    """First get what a majority holds, if one answers."""


@frozen
class ChangeTasks(OperatorRequest[Mended]):
    queue: QueueName
    action: Literal["retry", "drop"]
    ids: Sequence[TaskId]
