"""What a client asks of its replica, for queues. What that asks of the proposer is in `queue_commands.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.keys import tasks
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.keys.tasks import ListedState, Named, NewTask, QueueName, TaskId
from swarmctl.model.keys.write import Outcome, check_ttl, check_wait
from swarmctl.model.slots.leases import Ending
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.access import Touches
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.requests import AgentRequest, LeaseId, OperatorRequest, Request

LONGEST_HOLD = 20.0
"""How long a worker waits to be called before it asks again, in case the call was lost."""
MENDED_AT_ONCE = 200

Action = Literal["cancel", "retry", "drop", "release"]


class Assigned(NamedTuple):
    token: int
    waited: float
    """From the request's arrival to the start of the lease."""
    id: str
    value: bytes
    attempts: int
    max_attempts: int
    error: str | None
    after: tuple[Named, ...] = ()


class Mended(NamedTuple):
    changed: list[str]
    left: dict[str, str]
    """By id, why it was left as it is: its state, or a few words more."""
    examined: int
    """How many of the first ids."""


class TasksPut(NamedTuple):
    outcome: Outcome
    new: list[bool]


@frozen
class PutTasks(Request[TasksPut]):
    waits_for = Durability.OWN_WRITES
    queue: QueueName
    tasks: Annotated[Sequence[NewTask], tasks.check_page]
    w: QuorumSize | None
    has_more: bool = False
    """Another page follows, so the answer is "pending" and comes early. The last page's answer stands for them all."""

    @property
    def unticketed_writes(self) -> int:
        return len(self.tasks)

    def touches(self) -> Touches:
        return Touches(tasks.other_queues(each for task in self.tasks for each in task.after), [self.queue])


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
    ending: Annotated[Ending, tasks.check_ending]

    def touches(self) -> Touches:
        return Touches(writes=[self.queue])


@frozen
class GetTask(Request[TaskInfo | None]):
    queue: QueueName
    id: TaskId
    fresh: bool

    def touches(self) -> Touches:
        return Touches(reads=[self.queue])


@frozen
class AwaitEnd(Request[TaskInfo | None]):
    """The task, once it is done, dead or cancelled. None may come early, and only means "ask again"."""

    weight = 1 / 16
    queue: QueueName
    id: TaskId
    wait: Annotated[float, check_wait]

    def touches(self) -> Touches:
        return Touches(reads=[self.queue])


@frozen
class AwaitRevocation(AgentRequest[bool]):
    """True once a renewal may be refused. So a holder learns of a cancellation without renewing all the time."""

    weight = 1 / 16
    queue: QueueName
    id: TaskId
    lease_id: LeaseId
    wait: Annotated[float, check_wait]

    def touches(self) -> Touches:
        return Touches(reads=[self.queue])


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
    prefix: str = ""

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
    state: ListedState
    after: Rank | None
    limit: int
    fresh: bool
    """As the deciders have them, and not as this replica does."""


@frozen
class ChangeTasks(Request[Mended]):
    queue: QueueName
    action: Action
    ids: Sequence[TaskId]

    def touches(self) -> Touches:
        return Touches(reads=[self.queue], writes=[self.queue])


@frozen
class PauseQueue(Request[bool]):
    """Whether that changed it."""

    queue: QueueName
    is_paused: bool

    def touches(self) -> Touches:
        return Touches(writes=[self.queue])
