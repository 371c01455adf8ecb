"""What a replica asks of the proposer, for queues. Taking, renewing and ending a task are in `lease_commands.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.keys.tasks import Counts, UnfinishedState
from swarmctl.protocol.wire.consensus import Command
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.lease_commands import BACKLOG_LOADS_WITHIN
from swarmctl.protocol.wire.queues import Mended, Rank, RankedPage

R = TypeVar("R", covariant=True)


class _OnWholeQueue(Command[R]):
    @property
    def patience(self) -> float:
        return BACKLOG_LOADS_WITHIN


@frozen
class CallWhenReady(Command[None]):
    waits_for = Durability.OWN_WRITES
    queue: str
    wait: float


@frozen
class TallyQueues(_OnWholeQueue[list[Counts]]):
    queue: str | None


@frozen
class RankTasks(_OnWholeQueue[RankedPage]):
    queue: str
    state: UnfinishedState
    after: Rank | None
    limit: int


@frozen
class MendTasks(_OnWholeQueue[Mended]):
    queue: str
    action: Literal["retry", "drop"]
    ids: Sequence[str]

    is_harmless_unseen = False
