"""What a replica asks of the proposer, for queues. Taking, renewing and ending a task are in `lease_commands.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.keys.tasks import ListedState
from swarmctl.protocol.wire.consensus import Command
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.lease_commands import BACKLOG_LOADS_WITHIN
from swarmctl.protocol.wire.queues import Action, Mended, Rank, RankedPage

R = TypeVar("R", covariant=True)


class _OnWholeQueue(Command[R]):
    @property
    def patience(self) -> float:
        return BACKLOG_LOADS_WITHIN


@frozen
class CallWhenReady(Command[None]):
    agent: str
    waits_for = Durability.OWN_WRITES
    queue: str
    wait: float


@frozen
class CallWhenEnded(Command[TaskInfo | None]):
    """Once it is done, dead or cancelled."""

    queue: str
    id: str
    wait: float


@frozen
class CallWhenRevoked(Command[None]):
    """Or once the lease has ended."""

    queue: str
    id: str
    lease_id: bytes
    wait: float


@frozen
class LookUpTask(Command[TaskInfo | None]):
    queue: str
    id: str


@frozen
class SetPaused(Command[bool]):
    agent: str
    queue: str
    is_paused: bool

    is_harmless_unseen = False


@frozen
class TallyQueues(_OnWholeQueue[list[Counts]]):
    queue: str | None


@frozen
class RankTasks(_OnWholeQueue[RankedPage]):
    queue: str
    state: ListedState
    after: Rank | None
    limit: int


@frozen
class MendTasks(_OnWholeQueue[Mended]):
    agent: str
    queue: str
    action: Action
    ids: Sequence[str]

    is_harmless_unseen = False
