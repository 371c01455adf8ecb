"""What a client asks of its replica, for queues. What that asks of the proposer is in `queue_commands.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import Counts, NewTask, QueueName, TaskId, TaskInfo, UnfinishedState
from swarmctl.model.keys.write import Outcome, check_ttl, check_wait
from swarmctl.model.slots.leases import Ending
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.access import Touches
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.requests import AgentRequest, LeaseId, OperatorRequest, Request

LONGEST_HOLD = 20.0
"""How long a worker waits to be called before it asks again, in case the call was lost."""
MENDED_AT_ONCE = 200


class Assigned(NamedTuple):
    token: int
    waited: float
    """From the request's arrival to the start of the lease."""
    id: str
    value: bytes
    attempts: int
    max_attempts: int
    error: str | None


def check_ending(ending: Ending) -> Ending:
    if ending.how == "expired":
        raise InvalidInput("Only the deciders expire a lease. Its holder makes a task done, failed or released.")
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
    waits_for = Durability.OWN_WRITES
    queue: QueueName
    tasks: Sequence[Annotated[NewTask, tasks.check_new]]
    w: QuorumSize | None

    @property
    def unticketed_writes(self) -> int:
        return len(self.tasks)

    def touches(self) -> Touches:
        return Touches(writes=[self.queue])


@frozen
class TakeTask(AgentRequest[Assigned | None]):
    waits_for = Durability.OWN_WRITES
    queue: QueueName
    lease_id: LeaseId
    ttl: Annotated[float, check_ttl]

    def touches(self) -> Touches:
        return Touches(reads=[self.queue], writes=[self.queue])


@frozen
class AwaitTask(AgentRequest[bool]):
    """True once one may be ready. It takes none, so a worker that dies while it waits costs no task an attempt."""

    waits_for = Durability.OWN_WRITES
    weight = 1 / 16
    queue: QueueName
    wait: Annotated[float, check_wait]

    def touches(self) -> Touches:
        return Touches(reads=[self.queue], writes=[self.queue])


@frozen
class FinishTask(AgentRequest[None]):
    waits_for = Durability.OWN_WRITES
    queue: QueueName
    id: TaskId
    lease_id: LeaseId
    ending: Annotated[Ending, check_ending]

    def touches(self) -> Touches:
        return Touches(writes=[self.queue])


@frozen
class CountTasks(Request[list[Counts]]):
    queue: QueueName | None
    """None for every queue."""
    fresh: bool = True

    def touches(self) -> Touches | None:
        return Touches(reads=[self.queue]) if self.queue else None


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

    def touches(self) -> Touches:
        return Touches(reads=[self.queue])


Rank = tuple[float, float, float, int, str]
"""A task's place among those in its state, the least first: when its delay ends on the monotonic clock, or 0; minus its
priority; since when it is ready; its number; and its id."""


class RankedPage(NamedTuple):
    tasks: list[TaskInfo]
    rest: Rank | None
    """Where to go on after, if there may be more."""


@frozen
class ListTasksInOrder(OperatorRequest[RankedPage]):
    """Those in one state, as they will be taken. It reads no others, however many there are."""

    weight = 4.0
    queue: QueueName
    state: UnfinishedState
    after: Rank | None
    limit: int
    fresh: bool
    """As the deciders have them, and not as this replica does."""


@frozen
class ChangeTasks(OperatorRequest[Mended]):
    queue: QueueName
    action: Literal["retry", "drop"]
    ids: Sequence[TaskId]
